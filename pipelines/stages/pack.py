"""Packing, worked out on lengths alone."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Segments(NamedTuple):
    """The stretches of documents that fill a block of rows, in the block's order."""

    document: NDArray[np.int64]
    """An index into the lengths that were packed."""
    offset: NDArray[np.int64]
    """The token of its document at which the segment starts."""
    length: NDArray[np.int64]
    start: NDArray[np.int64]
    """The token of the block at which the segment starts."""


def pack_concat(lengths: NDArray[np.int64], origin: int, size: int, max_seq_len: int) -> Segments:
    """Lay documents end to end from `origin`, and keep what is in the rows of a block of `size` tokens."""
    ends = origin + np.cumsum(lengths)
    first, stop = max(0, origin), min(size, int(ends[-1]))
    row_starts = np.arange(first - first % max_seq_len, stop, max_seq_len).clip(first)
    inner_ends = ends[(ends > first) & (ends < stop) & (ends % max_seq_len != 0)]
    start = np.sort(np.concatenate([row_starts, inner_ends]), kind="stable")
    document = ends.searchsorted(start, "right")
    offset = start - (ends - lengths)[document]
    return Segments(document, offset, np.diff(start, append=stop), start)
