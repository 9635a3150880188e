"""Which source gives each row of a lane, as a pure function of the row's index."""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_BITS = 40


class _Fork(NamedTuple):
    share: int
    """Of the rows that come here, how many in 2**40 go left."""
    left: "_Fork | int"
    right: "_Fork | int"


def _went_left(rows: NDArray[np.int64], share: int) -> NDArray[np.int64]:
    """`rows * share / 2**40`, rounded. It is taken in two halves, so as not to overflow."""
    high, low = rows >> 20, rows & 2**20 - 1
    return np.asarray((high * share + ((low * share + 2**39) >> 20)) >> 20)


class Schedule:
    """A Huffman tree of sources, in which each fork deals its rows left and right as evenly as can be.

    A fork is off by at most half a row, and passes on only its share of the errors above it. So after any
    number of rows a source's count is within 1.7 of its target, however many sources there are.
    """

    def __init__(self, weights: Sequence[float | None]) -> None:
        self._sources = len(weights)
        heap: list[tuple[Fraction, int, _Fork | int]]
        heap = sorted((Fraction(weight), source, source) for source, weight in enumerate(weights) if weight)
        while len(heap) > 1:
            (light, first, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            fork = _Fork(round(light / (light + heavy) * 2**_BITS), left, right)
            heapq.heappush(heap, (light + heavy, first, fork))
        self._root = heap[0][2]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._root == other._root

    def counts(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """`[source, i]` is how many of the first `rows[i]` rows the source gives."""
        counts = np.zeros((self._sources, len(rows)), np.int64)
        pending = [(self._root, rows)]
        while pending:
            node, rows = pending.pop()
            if isinstance(node, int):
                counts[node] = rows
            else:
                left = _went_left(rows, node.share)
                pending += [(node.left, left), (node.right, rows - left)]
        return counts
