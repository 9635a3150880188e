"""The global order of one dataset's epoch. docs/loading.md draws the picture.

Everything here is arithmetic on positions: nothing is buffered, so nothing is lost at a checkpoint.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.permute import permute


def in_turns(
    positions: NDArray[np.int64], lanes: int, run: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The lane of each position, and its index there, while the lanes give a run each in turn."""
    turn, within = np.divmod(positions, run)
    lap, lane = np.divmod(turn, lanes)
    return lane, lap * run + within


def taken_in_turns(position: int, lanes: int, run: int) -> NDArray[np.int64]:
    """How many rows each lane has given before `position`, while they take turns."""
    laps, rest = divmod(position, lanes * run)
    return laps * run + np.clip(rest - run * np.arange(lanes), 0, run)


@dataclass(frozen=True)
class EpochOrder:
    rows: int
    num_shards: int
    rows_per_shard: int
    lanes: int
    run: int
    shuffle: bool
    buffer_size: int
    seed: int

    @property
    def even_rows(self) -> int:
        """The positions before the lanes' odd ends."""
        return self.rows - self.rows % (self.lanes * self.run)

    def rows_at(self, epoch: ArrayLike, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The stored index of the row at each position, of one epoch or each of its own."""
        lane, index = self._lane_and_index(positions)
        if self.shuffle:
            index = self._permute_windows(epoch, lane, index)
        # A lane is a stretch of the shard list, then its share of the tail.
        body = self.num_shards * self.rows_per_shard
        size, longer = divmod(body, self.lanes)
        past_body = index - size - (lane < longer)
        tail_row = past_body * self.lanes + (lane - longer) % self.lanes
        body_row = np.where(past_body < 0, lane * size + np.minimum(lane, longer) + index, 0)
        shard, row = np.divmod(body_row, self.rows_per_shard)
        if self.shuffle:
            key = self._keys("shards", epoch) + np.zeros(len(shard), np.uint64)
            # Many rows share a shard, so each is looked up once.
            _, first, inverse = np.unique(np.asarray(epoch) * self.num_shards + shard, True, True)
            shard = permute(shard[first], self.num_shards, key[first])[inverse]
        return np.where(past_body < 0, shard * self.rows_per_shard + row, body + tail_row)

    def taken(self, position: int) -> NDArray[np.int64]:
        """How many rows each lane has given before `position`."""
        taken = taken_in_turns(min(position, self.even_rows), self.lanes, self.run)
        odd_rows = self._lane_sizes(np.arange(self.lanes)) - self.even_rows // self.lanes
        before = self.even_rows + np.cumsum(odd_rows) - odd_rows
        return np.asarray(taken + np.clip(position - before, 0, odd_rows))

    def _lane_and_index(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        lane, index = in_turns(positions, self.lanes, self.run)
        odd = positions >= self.even_rows
        if odd.any():
            lanes = np.arange(self.lanes)
            odd_rows = self._lane_sizes(lanes) - self.even_rows // self.lanes
            ends = self.even_rows + np.cumsum(odd_rows)
            lane[odd] = ends.searchsorted(positions[odd], "right")
            index[odd] = self._lane_sizes(lane[odd]) - (ends[lane[odd]] - positions[odd])
        return lane, index

    def _keys(self, purpose: str, epoch: ArrayLike) -> NDArray[np.uint64]:
        epochs, inverse = np.unique(np.atleast_1d(epoch), return_inverse=True)
        return np.array([derive_key(purpose, self.seed, each) for each in epochs.tolist()], np.uint64)[
            inverse
        ]

    def _lane_sizes(self, lane: NDArray[np.int64]) -> NDArray[np.int64]:
        size, longer = divmod(self.rows, self.lanes)
        return np.where(lane < longer, size + 1, size)

    def _permute_windows(
        self, epoch: ArrayLike, lane: NDArray[np.int64], index: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        # Windows count from the lane's end, so that the odd end is drawn from a full one.
        width = min(self.buffer_size, self.rows)
        size = self._lane_sizes(lane)
        window = (size - 1 - index) // width
        stop = size - window * width
        start = np.maximum(stop - width, 0)
        key = mix(mix(window * self.lanes + lane) ^ self._keys("windows", epoch))
        return np.asarray(start + permute(index - start, stop - start, key))
