"""Whether a saved state fits a loader's data, and how it carries over to other sources or weights."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.schedule import Schedule
from shardmill.loader.order.state import Identity, Phase, State, pack_counts
from shardmill.schemas.errors import StateError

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


def carry_over(saved: State, fresh: State) -> State:
    """`saved`, with a new loader's sources and weights. Each source goes on from its next row."""
    return _into_mixture(saved, fresh) if fresh.phases else _into_epochs(saved, fresh)


def _into_epochs(saved: State, fresh: State) -> State:
    known = {source.fingerprint for source in saved.sources}
    if saved.phases and any(source.fingerprint in known for source in fresh.sources):
        raise StateError("the state is a mixture's; to go on with one of its sources, give it as {path: 1}")
    rows = sum(source.rows for source in fresh.sources)
    if known == {source.fingerprint for source in fresh.sources}:
        if saved.position > rows:
            raise StateError(f"the state's position, {saved.position:,}, is past the {rows:,} rows")
        return saved.model_copy(update={"sources": fresh.sources})
    order = saved.model_dump(include={"shuffle", "buffer_size", "seed", "run"})
    return fresh.model_copy(update=order | {"lanes": min(saved.lanes, max(1, rows // saved.run))})


def _into_mixture(saved: State, fresh: State) -> State:
    """A source that is removed stays in the state, since the earlier phases have it."""
    saved = saved if saved.phases else _as_mixture(saved)
    sources = sorted({each.fingerprint: each for each in [*saved.sources, *fresh.sources]}.values())
    past, wanted = _phases_for(sources, saved), _phases_for(sources, fresh)
    phases = [phase for phase in past if phase.start < saved.position] or past[:1]
    for phase in wanted[fresh.phase_at(saved.position) :]:
        last, start = phases[-1], max(phase.start, saved.position)
        if phase.weights != last.weights:
            staggered = last.staggered or Schedule(phase.weights) != Schedule(last.weights)
            phases[len(phases) - (last.start == start) :] = [Phase(start, phase.weights, staggered)]
    taken = {source.fingerprint: pairs for source, pairs in zip(saved.sources, saved.taken, strict=True)}
    update = {
        "sources": sources,
        "phases": phases,
        "taken": [taken.get(each.fingerprint, []) for each in sources],
    }
    return saved.model_copy(update=update)


def _phases_for(sources: Sequence[Identity], state: State) -> list[Phase]:
    """The state's phases, with a weight for each of these sources."""
    fingerprints = [source.fingerprint for source in state.sources]
    by_name = (dict(zip(fingerprints, phase.weights, strict=True)) for phase in state.phases)
    return [
        phase._replace(weights=[weights.get(source.fingerprint) for source in sources])
        for phase, weights in zip(state.phases, by_name, strict=True)
    ]


def _as_mixture(lone: State) -> State:
    if len(lone.sources) > 1:
        raise StateError("the state was saved without endless=True, and so without weights; leave it out")
    order = lone.order_of(lone.sources[0])
    lanes = np.arange(order.lanes)
    next_in_stream = lone.epoch * order.rows + order.taken(lone.position) * order.lanes + lanes
    taken: NDArray[np.int64] = np.empty((1, order.lanes), np.int64)
    taken[0, next_in_stream % order.lanes] = next_in_stream // order.lanes
    # A mixture's position counts every row of the run, since `weight_schedule` goes by it.
    position = lone.epoch * order.even_rows + lone.position
    phases = [Phase(position, [1.0], staggered=True)]
    return lone.model_copy(
        update={"version": 2, "epoch": 0, "position": position, "phases": phases, "taken": pack_counts(taken)}
    )
