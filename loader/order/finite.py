"""The order of a finite mixture: an epoch takes a fixed number of rows from each source's stream.

Each source's rows are dealt to the lanes in turn, so a lane gets every `lanes`th, and reads its own files.

Lanes take their rows of a source at slightly different times. That would jumble the passes over a source that
has only a few rows for each lane. So such sources are *pooled*: the lanes are dealt places for the pool, and
the pool fills those in their global order.
"""

import numpy as np

from shardmill.loader.order.deal import Deal
from shardmill.loader.order.epoch import taken_before
from shardmill.loader.order.row_keys import row_key
from shardmill.loader.order.state import State
from shardmill.loader.order.turns import Indices, Turns
from shardmill.schemas.errors import StateError
from shardmill.schemas.hashing import derive_key
from shardmill.schemas.permute import permute

_POOLED_ROWS_PER_LANE = 4
# Counting the pool's places takes a number for each lane and lap. This many are held at once.
_MOST_COUNTS = 2**16


class FiniteMixture:
    def __init__(self, state: State, source_numbers: list[int]) -> None:
        """`source_numbers` are those that the state's sources get in row keys."""
        self._state, self._source_numbers = state, np.array(source_numbers)
        self._streams, counts = state.streams(), state.epoch_rows()
        self.rows = self.even_rows = sum(counts)
        used = sorted(filter(counts.__getitem__, range(len(counts))), key=counts.__getitem__)
        is_pooled = [
            count != source.rows and source.rows < _POOLED_ROWS_PER_LANE * state.lanes
            for count, source in zip(counts, state.sources, strict=True)
        ]
        self.pooled = [source for source in used if is_pooled[source]]
        # The pool is dealt first, as if it were one source.
        self._dealt = [-1] * bool(self.pooled) + [source for source in used if not is_pooled[source]]
        pool_rows = sum(counts[source] for source in self.pooled)
        self._deal = Deal(
            [counts[source] if source >= 0 else pool_rows for source in self._dealt], state.lanes
        )
        self._pool = Deal([counts[source] for source in self.pooled], 1)
        # A step reads neighbouring lanes, and a small source is dealt to neighbouring seats.
        self._seats = permute(np.arange(state.lanes), state.lanes, derive_key("seats"))
        self._turns = Turns(self._deal.sizes(self._seats), state.run)

    def rows_at(self, epoch: int, positions: Indices) -> Indices:
        """The row key at each position."""
        if epoch < self._state.first_epoch:
            raise StateError(
                f"the repeats changed with epoch {self._state.first_epoch}, and the state does not have "
                f"those of epoch {epoch}; use a state from before the change"
            )
        key, pool_key = self._keys(epoch)
        lane, index = self._turns.lane_and_index(positions)
        dealt, before = self._deal.find(key, self._seats[lane], index)
        sources, numbers = np.array(self._dealt)[dealt], self._deal.number(dealt, self._seats[lane], before)
        if len(at := np.flatnonzero(sources < 0)):
            places = before[at] + self._pooled_by_others(key, lane[at], index[at] // self._state.run)
            members, numbers[at] = self._pool.find(pool_key, np.zeros_like(places), places)
            sources[at] = np.array(self.pooled)[members]
        in_stream = np.array(self._state.rows_before(epoch))[sources] + numbers
        return row_key(self._source_numbers[sources], self._streams.stored_rows(sources, in_stream))

    def taken(self, epoch: int, position: int) -> Indices:
        """`[source, l]` is how many have been given of every `lanes`th row of its stream from the `l`th."""
        seats, (key, pool_key) = np.arange(self._state.lanes), self._keys(epoch)
        by_seat = np.zeros_like(seats)
        if epoch >= self._state.first_epoch:
            by_seat[self._seats] = self._turns.taken(position)
        coming = np.array(self._state.rows_before(epoch))[:, None] + seats
        for dealt, given in self._deal.given(key, by_seat, range(len(self._dealt))):
            if (source := self._dealt[dealt]) >= 0:
                coming[source] = coming[source, 0] + self._deal.number(dealt, seats, given)
                continue
            for member, rows in self._pool.given(pool_key, given.sum(keepdims=True), range(len(self.pooled))):
                coming[self.pooled[member]] += rows
        return taken_before(coming)

    def _keys(self, epoch: int) -> tuple[np.uint64, np.uint64]:
        labels = (self._state.seed, epoch) if self._state.shuffle else ()
        return derive_key("deal", *labels), derive_key("pool", *labels)

    def _pooled_by_others(self, key: np.uint64, lane: Indices, lap: Indices) -> Indices:
        """How many places for the pool the other lanes have had, before a lane's turn in a lap."""
        laps, which = np.unique(lap, return_inverse=True)
        sizes, found = self._deal.sizes(np.arange(self._state.lanes)), np.empty_like(lane)
        step = max(1, _MOST_COUNTS // len(sizes))
        for first in range(0, len(laps), step):
            bounds = np.add.outer([0, 1], laps[first : first + step]) * self._state.run
            ((_, given),) = self._deal.given(key, np.minimum(bounds[..., None], sizes), range(1))
            before, after = given[..., self._seats]
            earlier_lanes = after.cumsum(axis=1) - after
            later_lanes = before.sum(axis=1, keepdims=True) - before.cumsum(axis=1)
            at = np.flatnonzero(which // step == first // step)
            found[at] = (earlier_lanes + later_lanes)[which[at] - first, lane[at]]
        return found
