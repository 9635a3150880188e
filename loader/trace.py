"""From a training step to its rows, by the loader's own arithmetic, so that no earlier step is replayed."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardmill.loader.batch import stored_rows_per_batch
from shardmill.loader.order.carry_over import check_fit
from shardmill.loader.order.options import BUFFER_SIZE, OrderOptions, whole_number
from shardmill.loader.order.plan import RankPlan
from shardmill.loader.order.row_keys import source_and_row
from shardmill.loader.order.state import State
from shardmill.loader.recipe.recipe import Data, Recipe
from shardmill.loader.recipe.sources import Sources
from shardmill.loader.store.folder import Folder
from shardmill.schemas.errors import ConfigError, StateError

_MOST_ROWS = 2**17


class TracedRow(NamedTuple):
    rank: int
    place: int
    """In the rank's batch. With `seq_len`, that of the first of its short rows."""
    source_id: int
    row_id: int


class TracedStep(NamedTuple):
    rows: list[TracedRow]
    split: str
    epoch: int | None
    """A weighted mixture has none."""
    batch_size: int
    lanes: int
    drop_last: bool
    folders: list[Folder]
    """By `source_id`."""


def trace_step(
    data: Data,
    step: int,
    *,
    state: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    world_size: int = 1,
    rank: int | None = None,
    num_workers: int = 0,
    seq_len: int | None = None,
    drop_last: bool | None = None,
    split: str = "train",
    shuffle: bool | None = None,
    buffer_size: int = BUFFER_SIZE,
    seed: int = 0,
    lanes: int | None = None,
    **recipe_options: Any,
) -> TracedStep:
    """The rows that a loader with these arguments delivers at `step`, on every rank or on `rank`.

    Step 0 is its first, or else the first after `state`. A state brings its own weights or repeats, its
    `batch_size` unless one is given, and the arguments from `split` on. `recipe_options` are `repeats`,
    `weight_schedule`, `max_tokens` and `max_repeats`.
    """
    saved = None if state is None else State.parse(state)
    split = saved.split if saved else split
    sources = Sources(Recipe.of(data, **recipe_options), split, split == "train")
    seq_len = seq_len or sources.max_seq_len
    pieces = sources.max_seq_len // seq_len
    if saved:
        _check_sources(saved, sources)
        batch_size = batch_size or saved.run * pieces
    batch_rows = stored_rows_per_batch(
        whole_number("batch_size", batch_size, 1), seq_len, sources.max_seq_len
    )
    if not saved:
        options = OrderOptions.decide(split, shuffle, drop_last, buffer_size, seed, lanes)
        saved = sources.new_state(options, batch_rows, world_size * max(1, num_workers))
    ranks = (
        range(whole_number("world_size", world_size, 1)) if rank is None else [whole_number("rank", rank, 0)]
    )
    if batch_rows * len(ranks) > _MOST_ROWS:
        raise ConfigError(f"a trace shows at most {_MOST_ROWS:,} rows; choose one rank")
    if ranks[-1] >= world_size:
        raise ConfigError(f"rank is {rank}, but must be below world_size, which is {world_size}")

    drop_last = saved.split == "train" if drop_last is None else drop_last
    limits = sources.max_rows, sources.recipe.max_repeats
    plan = RankPlan(saved, sources.fingerprints, 0, world_size, batch_rows, drop_last, *limits)
    rows: list[TracedRow] = []
    for each in ranks:
        epoch, keys = plan.rows_of_step(step, each)
        rows += [TracedRow(each, place * pieces, *source_and_row(key)) for place, key in enumerate(keys)]
    for source_id in {row.source_id for row in rows} - set(range(len(sources.numbers))):
        gone = saved.sources[plan.source_numbers.index(source_id)]
        raise StateError(
            f"that step has rows of a dataset that has since left the mixture ({gone.fingerprint}, of "
            f"{gone.rows:,} rows); name it too"
        )
    rows = [row._replace(source_id=sources.numbers[row.source_id]) for row in rows]
    if epoch < saved.epoch:
        logging.getLogger("shardmill").warning(
            f"That step is in epoch {epoch}, and the state does not record that epoch's batch size. "
            "These rows are right unless it was resumed with another world_size * batch_size; in that case, "
            "trace from a state that was saved in it"
        )
    folders = [source.folder for source in sources.all]
    return TracedStep(
        rows,
        split,
        None if saved.is_weighted else epoch,
        batch_rows * pieces,
        saved.lanes,
        drop_last,
        folders,
    )


def _check_sources(state: State, sources: Sources) -> None:
    """Those that have left the mixture may be given too."""
    removed = {each.fingerprint for each in set(state.sources) - set(state.current_sources())}
    current = {name: each for name, each in sources.by_location().items() if each.fingerprint not in removed}
    check_fit(state, state.split, current, False, "Give every dataset that it was saved with")
