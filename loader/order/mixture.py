"""The endless order of a weighted mixture.

Each source is a stream of epochs, end to end, of which lane `l` owns every `lanes`th row from the `l`th.
Within an epoch those rows are one lane of the source's own order, so a worker still reads files of its own.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.epoch import Order, in_turns, taken_in_turns
from shardmill.loader.order.schedule import Schedule


class Mixture:
    """`orders` have runs of one row. `offsets[source, lane]` is added to the schedule's count."""

    def __init__(
        self,
        orders: Sequence[Order],
        weights: Sequence[float],
        lanes: int,
        run: int,
        offsets: NDArray[np.int64],
    ) -> None:
        self._orders, self._schedule = orders, Schedule(weights)
        self._lanes, self._run, self.offsets = lanes, run, offsets
        self._starts = list(itertools.accumulate((order.rows for order in orders), initial=0))

    def rows_at(self, epoch: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The row at each position, with the sources' rows numbered end to end. There is only epoch 0."""
        lane, index = in_turns(positions, self._lanes, self._run)
        before = self._schedule.counts(index)
        chosen = self._schedule.counts(index + 1) > before
        rows = np.empty_like(positions)
        for source, order in enumerate(self._orders):
            at = np.flatnonzero(chosen[source])
            in_stream = (before[source, at] + self.offsets[source, lane[at]]) * self._lanes + lane[at]
            epochs, in_epoch = np.divmod(in_stream, order.rows)
            rows[at] = self._starts[source] + order.rows_at(epochs, in_epoch)
        return rows

    def taken(self, position: int) -> NDArray[np.int64]:
        """`[source, lane]` is how many of the source's rows the lane has given before `position`."""
        return self._schedule.counts(taken_in_turns(position, self._lanes, self._run)) + self.offsets

    def go_on_from(self, position: int, taken: NDArray[np.int64]) -> None:
        """Let each lane take, from `position` on, each source's next row after `taken`."""
        self.offsets = self.offsets + taken - self.taken(position)


def taken_as_stream(order: Order, epoch: int, position: int) -> NDArray[np.int64]:
    """A lone dataset's progress, as a row of `Mixture.taken`."""
    next_in_stream = epoch * order.rows + order.taken(position) * order.lanes + np.arange(order.lanes)
    taken = np.empty(order.lanes, np.int64)
    taken[next_in_stream % order.lanes] = next_in_stream // order.lanes
    return taken
