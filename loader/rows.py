"""Gather rows from one dataset or several, as they are stored."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.reader import ShardReader


class Rows(NamedTuple):
    """Narrow, and so cheap to send between processes and over the bus."""

    input_ids: NDArray[np.unsignedinteger]
    filled: NDArray[np.int64]
    """Each row's tokens, padding aside."""
    segment_ends: NDArray[np.int64] | None
    """Counted through the whole batch. A row's padding is a segment too."""


class Sources:
    """Readers of one tokenizer and row length, with their rows numbered end to end."""

    def __init__(self, readers: Sequence[ShardReader], isolate_documents: bool) -> None:
        self.readers = readers
        self.starts = list(itertools.accumulate(map(len, readers), initial=0))
        self._isolate_documents = isolate_documents

    def find(self, index: int) -> tuple[int, int]:
        """The source of a row, and its index there."""
        source = bisect.bisect_right(self.starts, index) - 1
        return source, index - self.starts[source]

    def gather(self, indices: list[int]) -> Rows:
        """A copy of these rows. No indices give one row of padding, so that a rank always has a batch."""
        first = self.readers[0]
        input_ids = np.empty((len(indices) or 1, first.max_seq_len), first.manifest.dtype)
        filled = np.zeros(len(input_ids), np.int64)
        lengths: list[int] = []
        for at, (source, index) in enumerate(map(self.find, indices)):
            shard, row = self.readers[source].locate(index)
            input_ids[at], filled[at] = shard.input_ids[row], shard.filled[row]
            if self._isolate_documents:
                lengths += [*shard.lengths(row).tolist(), first.max_seq_len - filled[at]]
        if not indices:
            input_ids[:], lengths = first.manifest.tokenizer.pad_id, [first.max_seq_len]
        ends = np.cumsum([length for length in lengths if length]) if self._isolate_documents else None
        return Rows(input_ids, filled, ends)
