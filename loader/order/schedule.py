"""Which source gives each row of a lane, as a pure function of the row's index."""

import heapq
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shardmill.loader.order.turns import Indices

_BITS = 40


def _went_left(rows: Indices, share: Indices) -> Indices:
    """`rows * share / 2**40`, rounded. It is taken in two halves, so as not to overflow."""
    high, low = rows >> 20, rows & 2**20 - 1
    return np.asarray((high * share + ((low * share + 2**39) >> 20)) >> 20)


class Schedule:
    """A Huffman tree of sources, in which each fork deals its rows left and right as evenly as can be.

    A fork is off by at most half a row, and passes on only its share of the errors above it. So after any
    number of rows a source's count is within 1.7 of its target, however many sources there are.
    """

    def __init__(self, weights: Sequence[float | None]) -> None:
        # The nodes are the sources, and then the forks. Of 2**40 rows that come to a fork, its share go left.
        self._sources, nodes = len(weights), [(0, 0, 0)] * len(weights)
        heap = sorted((Fraction(weight), source, source) for source, weight in enumerate(weights) if weight)
        while len(heap) > 1:
            (light, first, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, first, len(nodes)))
            nodes.append((round(light / (light + heavy) * 2**_BITS), left, right))
        self._root, self._nodes = heap[0][2], np.array(nodes, np.int64)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._shape() == other._shape()

    def choose(self, entries: Indices) -> tuple[Indices, Indices]:
        """The source of each entry, and how many earlier entries that source has."""
        node, rows = np.full_like(entries, self._root), entries.copy()
        while len(at := np.flatnonzero(node >= self._sources)):
            (share, left, right), here = self._nodes[node[at]].T, rows[at]
            went_left = _went_left(here, share)
            goes_left = _went_left(here + 1, share) > went_left
            node[at], rows[at] = np.where(goes_left, (left, went_left), (right, here - went_left))
        return node, rows

    def counts(self, rows: Indices) -> Indices:
        """`[source, i]` is how many of the first `rows[i]` rows the source gives."""
        counts = np.zeros((self._sources, len(rows)), np.int64)
        pending = [(self._root, rows)]
        while pending:
            node, rows = pending.pop()
            if node < self._sources:
                counts[node] = rows
            else:
                share, left, right = self._nodes[node]
                went_left = _went_left(rows, share)
                pending += [(left, went_left), (right, rows - went_left)]
        return counts

    def _shape(self) -> list[int]:
        """The tree from its root down, whatever the order in which its forks were made."""
        nodes, shape = [self._root], []
        for node in nodes:
            share, *branches = self._nodes[node].tolist()
            shape.append(~node if node < self._sources else share)
            nodes += branches if node >= self._sources else []
        return shape
