"""The global order of an epoch, and each rank's share of it. docs/loading.md draws the picture.

Everything here is arithmetic on positions: nothing is buffered, so nothing is lost at a checkpoint.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.permute import permute
from shardmill.schemas.hashing import derive_key, mix

# NumPy needs this many positions at a time to be quick.
_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class Order:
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

    def rows_at(self, epoch: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The stored index of the row at each position of the epoch."""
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
            shards, inverse = np.unique(shard, return_inverse=True)
            shard = permute(shards, self.num_shards, derive_key("shards", self.seed, epoch))[inverse]
        return np.where(past_body < 0, shard * self.rows_per_shard + row, body + tail_row)

    def _lane_and_index(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        turn, within = np.divmod(positions, self.run)
        lap, lane = np.divmod(turn, self.lanes)
        index = lap * self.run + within
        odd = positions >= self.even_rows
        if odd.any():
            lanes = np.arange(self.lanes)
            odd_rows = self._lane_sizes(lanes) - self.even_rows // self.lanes
            ends = self.even_rows + np.cumsum(odd_rows)
            lane[odd] = ends.searchsorted(positions[odd], "right")
            index[odd] = self._lane_sizes(lane[odd]) - (ends[lane[odd]] - positions[odd])
        return lane, index

    def _lane_sizes(self, lane: NDArray[np.int64]) -> NDArray[np.int64]:
        size, longer = divmod(self.rows, self.lanes)
        return np.where(lane < longer, size + 1, size)

    def _permute_windows(
        self, epoch: int, lane: NDArray[np.int64], index: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        # Windows count from the lane's end, so that the odd end is drawn from a full one.
        width = min(self.buffer_size, self.rows)
        size = self._lane_sizes(lane)
        window = (size - 1 - index) // width
        stop = size - window * width
        start = np.maximum(stop - width, 0)
        key = mix(mix(window * self.lanes + lane) ^ derive_key("windows", self.seed, epoch))
        return np.asarray(start + permute(index - start, stop - start, key))


@dataclass(frozen=True)
class Share:
    """One rank's batches, between two positions of the order."""

    rank: int
    world_size: int
    batch_size: int
    start: int
    stop: int

    def __len__(self) -> int:
        return -(-(self.stop - self.start) // (self.world_size * self.batch_size))

    def positions(self, step: int) -> range:
        first = self.start + step * self.world_size * self.batch_size
        # A short last step is spread evenly, so a rank goes without only if there are fewer rows than ranks.
        size, longer = divmod(min(self.stop - first, self.world_size * self.batch_size), self.world_size)
        first += self.rank * size + min(self.rank, longer)
        return range(first, first + size + (self.rank < longer))

    def batches(self, order: Order, epoch: int, steps: range) -> Iterator[list[int]]:
        """The stored indices of the rows of each of these steps."""
        chunk = max(1, _CHUNK_ROWS // self.batch_size)
        for first in range(0, len(steps), chunk):
            spans = [self.positions(step) for step in steps[first : first + chunk]]
            positions = np.array([position for span in spans for position in span], np.int64)
            rows = order.rows_at(epoch, positions).tolist()
            at = 0
            for span in spans:
                yield rows[at : at + len(span)]
                at += len(span)
