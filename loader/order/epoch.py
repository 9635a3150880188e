"""The global order of one dataset's epoch. docs/loading.md draws the picture.

Everything here is arithmetic on positions: nothing is buffered, so nothing is lost at a checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.turns import Indices, Turns
from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.permute import permute


class Layout(NamedTuple):
    """Of one dataset, or of each position's own."""

    rows: int | Indices
    num_shards: int | Indices
    rows_per_shard: int | Indices
    lanes: int | Indices


@dataclass(frozen=True)
class Shuffle:
    is_on: bool
    buffer_size: int
    seed: int

    def stored_rows(self, layout: Layout, epoch: int | Indices, lane: Indices, index: Indices) -> Indices:
        """The stored index of each row, from its lane and its index there."""
        _, num_shards, rows_per_shard, lanes = layout
        epochs, which = np.unique(np.atleast_1d(epoch), return_inverse=True)
        if self.is_on:
            index = self._permute_windows(layout, self._keys("windows", epochs)[which], lane, index)
        # A lane is a stretch of the shard list, then its share of the tail.
        body = num_shards * rows_per_shard
        size, longer = np.divmod(body, lanes)
        past_body = index - size - (lane < longer)
        tail_row = past_body * lanes + (lane - longer) % lanes
        body_row = np.where(past_body < 0, lane * size + np.minimum(lane, longer) + index, 0)
        shard, row = np.divmod(body_row, rows_per_shard)
        if self.is_on:
            # Many rows share a shard, so each is looked up once.
            shard, num_shards, which = np.broadcast_arrays(shard, num_shards, which)
            base = num_shards.max(initial=0) + 1
            _, first, inverse = np.unique((which * base + num_shards) * base + shard, True, True)
            keys = self._keys("shards", epochs)[which[first]]
            shard = permute(shard[first], num_shards[first], keys)[inverse]
        return np.where(past_body < 0, shard * rows_per_shard + row, body + tail_row)

    def _keys(self, purpose: str, epochs: Indices) -> NDArray[np.uint64]:
        return np.array([derive_key(purpose, self.seed, each) for each in epochs.tolist()], np.uint64)

    def _permute_windows(
        self, layout: Layout, keys: NDArray[np.uint64], lane: Indices, index: Indices
    ) -> Indices:
        # Windows count from the lane's end, so that the odd end is drawn from a full one.
        width = np.minimum(min(self.buffer_size, 2**62), layout.rows)
        size = layout.rows // layout.lanes + (lane < layout.rows % layout.lanes)
        window = (size - 1 - index) // width
        stop = size - window * width
        start = np.maximum(stop - width, 0)
        key = mix(mix(window * layout.lanes + lane) ^ keys)
        return np.asarray(start + permute(index - start, stop - start, key))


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

    @property
    def turns(self) -> Turns:
        return Turns((self.rows - 1 - np.arange(self.lanes)) // self.lanes + 1, self.run)

    def rows_at(self, epoch: int | Indices, positions: Indices) -> Indices:
        """The stored index of the row at each position, of one epoch or each of its own."""
        layout = Layout(self.rows, self.num_shards, self.rows_per_shard, self.lanes)
        shuffle = Shuffle(self.shuffle, self.buffer_size, self.seed)
        return shuffle.stored_rows(layout, epoch, *self.turns.lane_and_index(positions))


class Streams:
    """The sources of a mixture. Each is a *stream*: its passes, end to end, each in an order of its own.

    Every `lanes`th row of a pass is in one lane of that order. So a worker that takes every `lanes`th row of
    a stream reads files of its own.
    """

    def __init__(self, layouts: Sequence[Layout], shuffle: Shuffle) -> None:
        self._layouts, self._shuffle = np.array(layouts, np.int64).T, shuffle

    def stored_rows(self, sources: Indices, in_stream: Indices) -> Indices:
        layout = Layout(*self._layouts[:, sources])
        passes, in_pass = np.divmod(in_stream, layout.rows)
        index, lane = np.divmod(in_pass, layout.lanes)
        return self._shuffle.stored_rows(layout, passes, lane, index)


def taken_before(coming: Indices) -> Indices:
    """`coming[source]` has each lane's next place in the stream.

    `[source, l]` is how many have been given of every `lanes`th row from the `l`th.
    """
    taken, (count, lane) = np.empty_like(coming), np.divmod(coming, coming.shape[1])
    np.put_along_axis(taken, lane, count, axis=1)
    return taken
