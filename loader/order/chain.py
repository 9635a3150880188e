"""Several sources one after another, for validation: an epoch has every row of each, once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.row_keys import row_key
from shardmill.loader.order.state import State


class Chain:
    """The sources' odd ends all come last, so that a worker stays in its lane until then."""

    def __init__(self, state: State, source_numbers: Sequence[int]) -> None:
        self._orders, self._source_numbers = list(map(state.order_of, state.sources)), source_numbers
        rows = np.array([order.rows for order in self._orders])
        odd = rows % (state.lanes * state.run)
        # Of each stretch: its length, its end here, and its end in its source's own order.
        self._lengths = np.concatenate([rows - odd, odd])
        self._stops, self._own_stops = self._lengths.cumsum(), np.concatenate([rows - odd, rows])
        self.rows = self.even_rows = int(rows.sum())

    def rows_at(self, epoch: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        stretch = self._stops.searchsorted(positions, "right")
        own_positions = self._own_stops[stretch] - (self._stops[stretch] - positions)
        keys = np.empty_like(positions)
        sources = stretch % len(self._orders)
        for source in np.unique(sources).tolist():
            order, at = self._orders[source], np.flatnonzero(sources == source)
            keys[at] = row_key(self._source_numbers[source], order.rows_at(epoch, own_positions[at]))
        return keys

    def rows_given(self, position: int) -> list[int]:
        """By each source, before `position`."""
        given = np.clip(position - (self._stops - self._lengths), 0, self._lengths)
        return list(map(int, given.reshape(2, -1).sum(axis=0)))
