"""Gather rows from one dataset or several, as they are stored."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.reader import ShardReader
from shardmill.loader.shard import Shard

Indices = NDArray[np.int64]


class Rows(NamedTuple):
    """Narrow, and so cheap to send between processes and over the bus."""

    input_ids: NDArray[np.unsignedinteger]
    filled: NDArray[np.int64]
    """Each row's tokens, padding aside."""
    segment_ends: NDArray[np.int64] | None
    """Counted through the whole batch. A row's padding is a segment too."""

    def between(self, start: int, stop: int) -> "Rows":
        ends, length = self.segment_ends, self.input_ids.shape[1]
        if ends is not None:
            first, last = ends.searchsorted((start * length, stop * length), "right")
            ends = ends[first:last] - start * length
        return Rows(self.input_ids[start:stop], self.filled[start:stop], ends)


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

    def gather(self, indices: list[int], into: NDArray[Any] | None = None) -> Rows:
        """A copy of these rows. No indices give one row of padding, so that a rank always has a batch."""
        first = self.readers[0]
        count, length = len(indices) or 1, first.max_seq_len
        input_ids = np.empty((count, length), first.manifest.dtype) if into is None else into[:count]
        filled = np.zeros(count, np.int64)
        if not indices:
            input_ids[:] = first.manifest.tokenizer.pad_id
        output = input_ids.reshape(-1).data
        ends = [np.arange(1, count + 1) * length]
        for shard, rows, targets in self._by_shard(np.array(indices, np.int64)):
            # Indexing with arrays on both sides would copy twice.
            source = shard.input_ids.reshape(-1).data
            for row, target in zip((rows * length).tolist(), (targets * length).tolist(), strict=True):
                output[target : target + length] = source[row : row + length]
            filled[targets] = shard.filled[rows]
            if self._isolate_documents:
                ends.append(shard.segment_ends(rows, targets * length))
        if not self._isolate_documents:
            return Rows(input_ids, filled, None)
        ordered = np.sort(np.concatenate(ends))
        return Rows(input_ids, filled, ordered[np.diff(ordered, prepend=0) > 0])

    def _by_shard(self, indices: Indices) -> Iterator[tuple[Shard, Indices, Indices]]:
        """Each shard that has some of these rows, their places in it, and their places in `indices`."""
        targets = indices.argsort()
        indices = indices[targets]
        start, groups = 0, []
        while start < len(indices):
            source, index = self.find(indices.item(start))
            reader = self.readers[source]
            number = reader.file_number(index)
            first_row = self.starts[source] + number * reader.split.rows_per_shard
            stop = int(indices.searchsorted(first_row + reader.split.files[number].rows))
            groups.append((reader, number, indices[start:stop] - first_row, targets[start:stop]))
            start = stop
        # In the order of use, since a reader lets go of the shard that it has not been asked for longest.
        for reader, number, rows, places in sorted(groups, key=lambda group: max(group[3].data)):
            yield reader.shard(number), rows, places
