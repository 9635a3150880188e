"""Deal an epoch's rows to the lanes, and say which source gives each row of a lane.

The sources' rows are laid end to end, and dealt to the lanes' *seats* in turn. So each source's count is
exact, and the lanes' sizes differ by at most one.

Within a lane, a binary tree interleaves the sources. Each fork cuts its rows into as many equal stretches as
it has rows for its left branch, and sends left one row of each stretch, at random. The stretches begin at a
random place, and wrap around. Every row of a lane is then of a source with exactly the probability of that
source's share, and lanes are independent, so a global batch is mixed at least as well as by random draws.

Merging evenly spaced rows by their times would be simpler. But with shares of 2 to 1, say, some places in a
lane then favour one source, whatever the phases, and on thousands of ranks whole steps are skewed.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.turns import Indices
from shardmill.schemas.hashing import mix


class Deal:
    def __init__(self, counts: Sequence[int], seats: int) -> None:
        """`counts` are above 0. They mix best in ascending order, which makes left branches the lighter."""
        self.seats, self.starts = seats, np.cumsum([0, *counts])
        # A node covers the sources from its first to its stop. A fork's branches are `left` and `left + 1`.
        nodes, lefts = [(0, len(counts))], []
        for first, stop in nodes:
            lefts.append(len(nodes) if stop - first > 1 else 0)
            if lefts[-1]:
                half = (self.starts[first] + self.starts[stop]) // 2
                middle = max(first + 1, int(self.starts.searchsorted(half, "right")) - 1)
                nodes += [(first, middle), (middle, stop)]
        (self._firsts, self._stops), self._lefts = np.array(nodes).T, np.array(lefts)

    def sizes(self, seat: Indices) -> Indices:
        return self._dealt(0, seat)

    def find(self, key: np.uint64, seat: Indices, index: Indices) -> tuple[Indices, Indices]:
        """The source of each seat's row, and how many rows that source gave the seat before."""
        node, index = np.zeros_like(index), index.copy()
        while len(at := np.flatnonzero(self._lefts[node])):
            went_left, goes_left = self._fork(key, node[at], seat[at], index[at])
            index[at] = np.where(goes_left, went_left, index[at] - went_left)
            node[at] = self._lefts[node[at]] + ~goes_left
        return self._firsts[node], index

    def given(self, key: np.uint64, index: Indices, sources: range) -> Iterator[tuple[int, Indices]]:
        """Each of these sources, with its rows among a seat's first `index`. The last axis is the seats."""
        pending, seat = [(0, index)], np.arange(self.seats)
        while pending:
            node, index = pending.pop()
            if self._firsts[node] >= sources.stop or self._stops[node] <= sources.start:
                continue
            if left := self._lefts[node]:
                went_left, _ = self._fork(key, node, seat, index)
                pending += [(left, went_left), (left + 1, index - went_left)]
            else:
                yield self._firsts[node], index

    def number(self, source: int | Indices, seat: Indices, before: Indices) -> Indices:
        """Among the source's rows of the epoch, that of the one which a seat gets after `before` others."""
        return np.asarray(before * self.seats + (seat - self.starts[source]) % self.seats)

    def _dealt(self, node: int | Indices, seat: Indices) -> Indices:
        first, stop = self.starts[self._firsts[node]], self.starts[self._stops[node]]
        return np.asarray((seat - first) // self.seats - (seat - stop) // self.seats)

    def _fork(
        self, key: np.uint64, node: int | Indices, seat: Indices, index: Indices
    ) -> tuple[Indices, NDArray[np.bool_]]:
        """How many of the fork's rows before `index` go left, and whether that one does."""
        lefts = self._dealt(self._lefts[node], seat)
        rows, stretches = np.maximum(self._dealt(node, seat), 1), np.maximum(lefts, 1)
        own_key = mix(mix(node * self.seats + seat) ^ key)

        def chosen(place: Indices) -> tuple[Indices, Indices]:
            """The stretch that a place is in, and the row of it that goes left."""
            stretch = _scaled(place, stretches, rows)
            start, stop = -_scaled(-stretch, rows, stretches), -_scaled(-stretch - 1, rows, stretches)
            return stretch, start + _below(mix(mix(stretch % stretches) ^ own_key), stop - start)

        start = _below(own_key, rows)
        (first_stretch, first_row), (stretch, row) = chosen(start), chosen(start + index)
        went_left = stretch + (row < start + index) - first_stretch - (first_row < start)
        return went_left * (lefts > 0), (row == start + index) & (lefts > 0)


def _scaled(values: Indices, numerator: Indices, denominator: Indices) -> Indices:
    """Exactly `values * numerator // denominator`. The products may overflow, but not their difference."""
    nearly = (values * (numerator / denominator)).astype(np.int64)
    return np.asarray(nearly + (values * numerator - nearly * denominator) // denominator)


def _below(hashes: NDArray[np.uint64], stop: Indices) -> Indices:
    return np.asarray((hashes >> np.uint64(1)).astype(np.int64) % stop)
