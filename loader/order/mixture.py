"""The endless order of a weighted mixture.

Lane `l` owns every `lanes`th row of each source's stream from the `l`th, and so reads files of its own.

One schedule says which source gives each row of a lane. Lane `l` is `l` runs further on in it than lane 0,
so the ranks' batches of one step are an unbroken stretch of the schedule, and as well mixed as that is.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.row_keys import row_key
from shardmill.loader.order.schedule import Schedule
from shardmill.loader.order.state import State, pack_counts, unpack_counts
from shardmill.loader.order.turns import in_turns, taken_in_turns

KEPT_PHASES = 64
"""A state holds this many changes of weights before its position, and as many after it."""
# Reading ahead, delivering and saving are each in a phase of their own.
_CACHED_PHASES = 8


class Mixture:
    def __init__(self, state: State, source_numbers: Sequence[int]) -> None:
        """`source_numbers` are those that the state's sources get in row keys."""
        self._state, self._source_numbers, self._streams = state, np.array(source_numbers), state.streams()
        self._starts = np.array([phase.start for phase in state.phases])
        self._schedules = [Schedule(phase.weights) for phase in state.phases]
        self._first_taken = unpack_counts(state.taken, state.lanes)
        self._offsets_cache: dict[int, NDArray[np.int64]] = {}

    def rows_at(self, epoch: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The row key at each position. There is only epoch 0."""
        phases, keys = self._starts.searchsorted(positions, "right") - 1, np.empty_like(positions)
        for phase in np.unique(phases).tolist():
            keys[phases == phase] = self._rows_in_phase(phase, positions[phases == phase])
        return keys

    def taken(self, position: int) -> NDArray[np.int64]:
        """`[source, lane]` is how many of the source's rows the lane has given before `position`."""
        phase = self._state.phase_at(position)
        return self._offsets(phase) + self._scheduled(phase, position)

    def state_at(self, position: int) -> State:
        """Phases that are long past are summed up in `taken`, which keeps the state bounded."""
        state, now = self._state, self._state.phase_at(position)
        first = max(0, now - KEPT_PHASES)
        phases = state.phases[first : now + 1 + KEPT_PHASES]
        taken = pack_counts(self.taken(phases[0].start)) if first else state.taken
        return state.model_copy(update={"position": position, "phases": phases, "taken": taken})

    def _rows_in_phase(self, phase: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        lane, index = in_turns(positions, self._state.lanes, self._state.run)
        sources, before = self._schedules[phase].choose(self._entry(phase, lane, index))
        in_stream = (before + self._offsets(phase)[sources, lane]) * self._state.lanes + lane
        return row_key(self._source_numbers[sources], self._streams.stored_rows(sources, in_stream))

    def _entry(self, phase: int, lane: NDArray[np.int64], index: NDArray[np.int64]) -> NDArray[np.int64]:
        """The place in the schedule of each lane's row."""
        return index + lane * self._state.run if self._state.phases[phase].staggered else index

    def _scheduled(self, phase: int, position: int) -> NDArray[np.int64]:
        """`[source, lane]` is the schedule's count, where the lane is at `position`."""
        lanes, run = self._state.lanes, self._state.run
        entries = self._entry(phase, np.arange(lanes), taken_in_turns(position, lanes, run))
        return self._schedules[phase].counts(entries)

    def _offsets(self, phase: int) -> NDArray[np.int64]:
        """What `taken` exceeds `_scheduled` by. At each change, every lane goes on from its next rows."""
        starts, cache = self._starts, self._offsets_cache
        known = max((each for each in cache if each <= phase), default=0)
        if known in cache:
            offsets = cache.pop(known)
        else:
            offsets = self._first_taken - self._scheduled(0, starts.item(0))
        cache[known] = offsets
        for later in range(known + 1, phase + 1):
            start = starts.item(later)
            offsets = offsets + self._scheduled(later - 1, start) - self._scheduled(later, start)
        cache[phase] = offsets
        if len(cache) > _CACHED_PHASES:
            del cache[next(iter(cache))]
        return offsets
