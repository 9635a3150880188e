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


def pack_concat(lengths: NDArray[np.int64], skip: int, tokens: int, max_seq_len: int) -> Segments:
    """Lay documents end to end, leave out `skip` tokens, and cut the next `tokens` into rows."""
    ends = np.cumsum(lengths) - skip
    assert ends[-1] >= tokens, "the documents must fill the stretch"
    inner_ends = ends[(ends > 0) & (ends < tokens) & (ends % max_seq_len != 0)]
    start = np.sort(np.concatenate([np.arange(0, tokens, max_seq_len), inner_ends]), kind="stable")
    document = ends.searchsorted(start, "right")
    offset = start - (ends - lengths)[document]
    return Segments(document, offset, np.diff(start, append=tokens), start)
