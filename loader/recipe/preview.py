"""What a recipe gives, worked out from manifests by the loader's own arithmetic."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.carry_over import carry_over, check_fit
from shardmill.loader.order.options import BUFFER_SIZE, OrderOptions
from shardmill.loader.order.state import State
from shardmill.loader.recipe.recipe import Data, Recipe
from shardmill.loader.recipe.sources import Sources
from shardmill.loader.store.folder import Folder
from shardmill.schemas.errors import ConfigError

_ROWS_AT_ONCE = 2**16


class PlannedSource(NamedTuple):
    name: str
    rows: int
    """That it has in `train`."""
    tokens: int
    """That are taken of it, padding included."""
    share: float
    passes: float


class Stage(NamedTuple):
    """The stretch of a run in which one set of weights holds."""

    start_tokens: int
    stop_tokens: int | None
    """None if it never ends. Its sources are then those of one epoch."""
    sources: list[PlannedSource]


class RecipePlan(NamedTuple):
    max_seq_len: int
    max_tokens: int | None
    is_weighted: bool
    epoch_tokens: int
    """A weighted mixture's epoch is as many rows as its sources have together."""
    sources: list[PlannedSource]
    """In the run if there is a `max_tokens`, and otherwise in the first epoch."""
    stages: list[Stage]
    """Of a `weight_schedule`. One that begins after `max_tokens` has no sources."""
    refusal: str | None
    """Why a loader would refuse it, for `max_repeats`."""


def plan_recipe(data: Data, state: Mapping[str, Any] | None = None, **options: Any) -> RecipePlan:
    """`options` are a loader's `repeats`, `weight_schedule`, `max_tokens` and `max_repeats`.

    With a loader's `state`, it is of the run that resumes from there, with all that it has had already.
    """
    sources = Sources(Recipe.of(data, **options), "train", is_trained=True)
    run = _lone_process(sources)
    if state is not None:
        saved = State.parse(state)
        check_fit(saved, "train", sources.by_location(), allow_source_change=True)
        if sources.max_rows is None:
            raise ConfigError("a plan from a state is of the whole run, so it needs max_tokens")
        run = carry_over(
            saved,
            run,
            lambda old: (sum(old.epoch_rows()) - old.position) // (old.lanes * old.run),
            has_max_tokens=True,
        )
    length, epoch_rows, max_rows = sources.max_seq_len, sum(sources.epoch_rows), sources.max_rows
    if max_rows == 0:
        raise ConfigError(f"max_tokens is less than one row, which has {length:,}")

    def between(start: int, stop: int) -> list[PlannedSource]:
        planned = [PlannedSource(source.name, 0, 0, 0.0, 0.0) for source in sources.all]
        after = sources.planned_rows(run, stop)
        before = sources.planned_rows(run, start) if start else [0] * len(after)
        # The passes of a state include the rows that drop_last dropped, and the run's tokens do not.
        total = sum(run.planned_rows(stop)) - (sum(run.planned_rows(start)) if start else 0)
        for number, each, first, last in zip(sources.numbers, sources.identities, before, after, strict=True):
            rows = last - first
            share = rows / (total or 1)
            figures = (each.rows, round(share * (stop - start) * length), share, rows / each.rows)
            planned[number] = PlannedSource(planned[number].name, *figures)
        return planned

    stages, starts = [], [phase.start for phase in run.phases if run.is_weighted]
    for start, end in zip(starts, [*starts[1:], None], strict=True) if len(starts) > 1 else ():
        stop = min((each for each in (end, max_rows) if each is not None), default=None)
        if stop is None:
            stages.append(Stage(start * length, None, between(start, start + epoch_rows)))
        else:
            stages.append(
                Stage(start * length, max(start, stop) * length, between(start, stop) if start < stop else [])
            )
    refusal = None
    try:
        sources.require_max_repeats(run, sources.is_weighted)
    except ConfigError as error:
        refusal = str(error)
    whole = between(0, max_rows or epoch_rows)
    max_tokens = sources.recipe.max_tokens
    return RecipePlan(length, max_tokens, sources.is_weighted, epoch_rows * length, whole, stages, refusal)


class SourceEpoch(NamedTuple):
    """What an epoch takes of one source."""

    folder: Folder
    passes: int
    """Over all its rows."""
    further_rows: NDArray[np.bool_]
    """Which rows come once more."""


def first_epoch(data: Data, split: str) -> list[SourceEpoch]:
    """Of a finite mixture, as one process with the default seed reads it."""
    sources = Sources(Recipe.of(data), split, is_trained=split == "train")
    if sources.is_weighted or sources.max_rows is not None:
        raise ConfigError(
            "only a recipe with repeats, and without weights or max_tokens, has an epoch to export"
        )
    state, epoch = _lone_process(sources), []
    sources.require_max_repeats(state, endless=False)
    for folder, source, rows in zip(sources.folders, sources.identities, sources.epoch_rows, strict=True):
        (passes, rest), further_rows = divmod(rows, source.rows), np.zeros(source.rows, bool)
        for start in range(0, rest, _ROWS_AT_ONCE):
            positions = np.arange(start, min(start + _ROWS_AT_ONCE, rest))
            further_rows[state.order_of(source).rows_at(passes, positions)] = True
        epoch.append(SourceEpoch(folder, passes, further_rows))
    return epoch


def _lone_process(sources: Sources) -> State:
    return sources.new_state(OrderOptions.decide(sources.split, None, None, BUFFER_SIZE, 0), 1, 1)
