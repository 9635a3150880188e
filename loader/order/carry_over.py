"""Whether a saved state fits a loader's data, and how it carries over to another recipe."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from shardmill.loader.order.epoch import taken_before
from shardmill.loader.order.finite import FiniteMixture
from shardmill.loader.order.schedule import Schedule
from shardmill.loader.order.state import FINITE_VERSION, Identity, Phase, State, pack_counts
from shardmill.schemas.errors import StateError

T = TypeVar("T")

_STARTS_OVER = (
    "A dataset that the state does not know starts over at its first row, so any text that it shares with "
    "the old one is trained on again. To add text, build only that, and mix the two: {old: 0.7, new: 0.3}"
)
_ALLOW_CHANGE = (
    "Give the datasets that it was saved with or, if the change is meant, "
    f"call `load_state_dict(state, allow_source_change=True)`. {_STARTS_OVER}"
)


def check_fit(
    saved: State,
    split: str,
    sources: Mapping[str, Identity],
    allow_source_change: bool,
    remedy: str = _ALLOW_CHANGE,
) -> None:
    """Raise unless the state may be loaded for these sources, given by location."""
    if split != saved.split:
        raise StateError(f"the state is of the split {saved.split!r}, and this is {split!r}")
    for location, source in sources.items():
        if clash := saved.sources[0].clash(source):
            raise StateError(f"the state does not fit {location}: {clash}; start without a state")
    removed = {source.fingerprint: source for source in saved.current_sources()}
    added = {location: each for location, each in sources.items() if not removed.pop(each.fingerprint, None)}
    difference = f"the state is of other data: {_difference(list(removed.values()), added)}"
    if (added or removed) and not allow_source_change:
        raise StateError(f"{difference}. {remedy}")
    if added and removed:
        logging.getLogger("shardmill").warning("%s. %s", difference, _STARTS_OVER)


def _difference(removed: Sequence[Identity], added: Mapping[str, Identity]) -> str:
    if len(removed) == len(added) == 1:
        old, ((location, new),) = removed[0], added.items()
        what = "another corpus" if old.corpus != new.corpus else "a build with other settings or text"
        return (
            f"{location} is {what}, with {new.rows:,} rows in {new.num_shards:,} shard(s) "
            f"where the state has {old.rows:,} in {old.num_shards:,}"
        )
    gone = (f"its source {each.fingerprint} of {each.rows:,} rows is missing" for each in removed)
    return "; ".join([*(f"{location} is not in it" for location in added), *gone])


def carry_over(saved: State, fresh: State, steps_left: Callable[[State], int], has_max_tokens: bool) -> State:
    """`saved`, with a new loader's sources and their amounts. Each source goes on from its next row.

    `steps_left` says how many steps the new loader would take to finish a state's epoch.
    """
    if fresh.is_weighted:
        return _into_mixture(saved, fresh)
    if saved.is_weighted:
        raise StateError("the state is a weighted mixture's; to go on from it, give weights, as in {path: 1}")
    # Only a mixture's state has room for what another dataset has given, which counts towards max_tokens.
    is_replaced = _by_source(saved, saved.sources).keys() != _by_source(fresh, fresh.sources).keys()
    if saved.is_finite_mixture or fresh.is_finite_mixture or (is_replaced and has_max_tokens):
        return _into_finite_mixture(saved, fresh, steps_left)
    return _into_epochs(saved, fresh)


def _by_source(state: State, values: Sequence[T]) -> dict[str, T]:
    return {source.fingerprint: value for source, value in zip(state.sources, values, strict=True)}


def _sources_of_both(saved: State, fresh: State) -> list[Identity]:
    """A source that is removed stays in the state, which knows how far it has been read."""
    return sorted((_by_source(saved, saved.sources) | _by_source(fresh, fresh.sources)).values())


def _into_finite_mixture(saved: State, fresh: State, steps_left: Callable[[State], int]) -> State:
    """An epoch's rows are dealt out as it begins, so its repeats change only between epochs."""
    had, wanted = _by_source(saved, saved.epoch_rows()), _by_source(fresh, fresh.epoch_rows())
    is_same = saved.is_finite_mixture and all(
        had.get(each, 0) == wanted.get(each, 0) for each in had | wanted
    )
    if is_same or saved.first_epoch > saved.epoch:
        first_epoch = saved.first_epoch
    elif not saved.position:
        first_epoch = saved.epoch
    elif steps := steps_left(saved):
        raise StateError(
            f"the sources or their repeats are not those of the state, which has {steps:,} step(s) left in "
            f"epoch {saved.epoch}, and they can change only between epochs. Finish the epoch as it began, or "
            "give data as {path: weight, …}, which goes on from each source's next row at any step"
        )
    else:
        first_epoch = saved.epoch + 1
    sources, before = _sources_of_both(saved, fresh), _by_source(saved, saved.rows_before(first_epoch))
    update = {
        "version": FINITE_VERSION,
        "position": sum(wanted.values()) if first_epoch > saved.epoch else saved.position,
        "sources": sources,
        "phases": [Phase(first_epoch, [wanted.get(each.fingerprint) for each in sources], False)],
        "taken": pack_counts(np.array([[before.get(each.fingerprint, 0)] for each in sources])),
    }
    return saved.model_copy(update=update)


def _into_epochs(saved: State, fresh: State) -> State:
    known = {source.fingerprint for source in saved.sources}
    rows = sum(fresh.epoch_rows())
    if known == {source.fingerprint for source in fresh.sources}:
        if saved.position > rows:
            raise StateError(f"the state's position, {saved.position:,}, is past the {rows:,} rows")
        return saved.model_copy(update={"sources": fresh.sources})
    order = saved.model_dump(include={"shuffle", "buffer_size", "seed", "run"})
    return fresh.model_copy(update=order | {"lanes": min(saved.lanes, max(1, rows // saved.run))})


def _into_mixture(saved: State, fresh: State) -> State:
    saved = saved if saved.is_weighted else _as_mixture(saved)
    sources = _sources_of_both(saved, fresh)
    past, wanted = _phases_for(sources, saved), _phases_for(sources, fresh)
    phases = [phase for phase in past if phase.start < saved.position] or past[:1]
    for phase in wanted[fresh.phase_at(saved.position) :]:
        last, start = phases[-1], max(phase.start, saved.position)
        if phase.weights != last.weights:
            staggered = last.staggered or Schedule(phase.weights) != Schedule(last.weights)
            phases[len(phases) - (last.start == start) :] = [Phase(start, phase.weights, staggered)]
    taken = _by_source(saved, saved.taken)
    update = {
        "sources": sources,
        "phases": phases,
        "delivered": None,
        "taken": [taken.get(each.fingerprint, []) for each in sources],
    }
    return saved.model_copy(update=update)


def _phases_for(sources: Sequence[Identity], state: State) -> list[Phase]:
    """The state's phases, with a weight for each of these sources."""
    by_name = (_by_source(state, phase.weights) for phase in state.phases)
    return [
        phase._replace(weights=[weights.get(source.fingerprint) for source in sources])
        for phase, weights in zip(state.phases, by_name, strict=True)
    ]


def _as_mixture(finite: State) -> State:
    """A mixture's position counts every row of the run, since `weight_schedule` and `max_tokens` go by it."""
    if finite.is_finite_mixture:
        taken = FiniteMixture(finite, [0] * len(finite.sources)).taken(finite.epoch, finite.position)
        position, weights = int(taken.sum()) // finite.run * finite.run, finite.phases[0].weights
    elif len(finite.sources) > 1:
        raise StateError("the state was saved without endless=True, and so without weights; leave it out")
    else:
        order = finite.order_of(finite.sources[0])
        in_lanes = order.turns.taken(finite.position) * order.lanes + np.arange(order.lanes)
        taken = taken_before(finite.epoch * order.rows + in_lanes[None])
        position, weights = finite.epoch * order.even_rows + finite.position, [1.0]
    if finite.delivered is not None:
        # In whole runs, so that each batch is of one lane; and rounded up, so that max_tokens holds.
        position = -(-finite.delivered // finite.run) * finite.run
    phases = [Phase(position, weights, staggered=True)]
    return finite.model_copy(
        update={"version": 2, "epoch": 0, "position": position, "phases": phases, "taken": pack_counts(taken)}
    )
