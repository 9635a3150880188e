"""How lanes make one global order: they give a run of rows each, in turn. One such round is a *lap*."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def in_turns(positions: Indices, lanes: int, run: int) -> tuple[Indices, Indices]:
    """The lane of each position, and its index there, while the lanes give a run each in turn."""
    turn, within = np.divmod(positions, run)
    lap, lane = np.divmod(turn, lanes)
    return lane, lap * run + within


def taken_in_turns(position: int, lanes: int, run: int) -> Indices:
    """How many rows each lane has given before `position`, while they take turns."""
    laps, rest = divmod(position, lanes * run)
    return laps * run + np.clip(rest - run * np.arange(lanes), 0, run)


class Turns:
    """Of lanes that end, and whose sizes differ by at most one. In the last lap each gives its *odd end*."""

    def __init__(self, sizes: Indices, run: int) -> None:
        self.sizes, self._run = sizes, run
        even_size = int(sizes.min()) // run * run
        self._even_rows, self._odd_sizes = even_size * len(sizes), sizes - even_size
        self._odd_stops = self._even_rows + self._odd_sizes.cumsum()

    def lane_and_index(self, positions: Indices) -> tuple[Indices, Indices]:
        lane, index = in_turns(positions, len(self.sizes), self._run)
        odd = positions >= self._even_rows
        lane[odd] = self._odd_stops.searchsorted(positions[odd], "right")
        index[odd] = self.sizes[lane[odd]] - (self._odd_stops[lane[odd]] - positions[odd])
        return lane, index

    def taken(self, position: int) -> Indices:
        """How many rows each lane has given before `position`."""
        taken = taken_in_turns(min(position, self._even_rows), len(self.sizes), self._run)
        return np.asarray(taken + np.clip(position - (self._odd_stops - self._odd_sizes), 0, self._odd_sizes))
