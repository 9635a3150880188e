"""Gather rows from one dataset or several, as they are stored."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.reader import ShardReader
from shardmill.loader.store.unmapped import UnmappedShard

Indices = NDArray[np.int64]


class Rows(NamedTuple):
    """Narrow, and so cheap to send between processes and over the bus."""

    input_ids: NDArray[np.unsignedinteger]
    filled: list[int]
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

    def gather(self, batches: Sequence[list[int]]) -> Iterator[Rows]:
        """A copy of each batch's rows. Finding them all at once shares the cost of visiting each shard.

        An empty batch gives one row of padding, so that a rank always has a batch.
        """
        manifest, length = self.readers[0].manifest, self.readers[0].max_seq_len
        views, filled, ends = self._locate(np.fromiter(itertools.chain(*batches), np.int64))
        for start, stop in itertools.pairwise(itertools.accumulate(map(len, batches), initial=0)):
            if start == stop:
                padding = np.full((1, length), manifest.tokenizer.pad_id, manifest.dtype)
                yield Rows(padding, [0], None if ends is None else np.array([length]))
                continue
            input_ids = np.ndarray(
                (stop - start, length), manifest.dtype, bytearray().join(views[start:stop])
            )
            if ends is None:
                yield Rows(input_ids, filled[start:stop], None)
            else:
                first, last = ends.searchsorted((start * length, stop * length), "right")
                yield Rows(input_ids, filled[start:stop], ends[first:last] - start * length)

    def _locate(self, indices: Indices) -> tuple[list[Any], list[int], Indices | None]:
        """The fields of these rows' `Rows`, but with a view of each row in place of a copy."""
        length = self.readers[0].max_seq_len
        views: list[Any] = [None] * len(indices)
        filled, ends = np.zeros(len(indices), np.int64), [np.arange(1, len(indices) + 1) * length]
        groups = self._by_shard(indices)
        # A view would keep a shard mapped after its reader has let go of it.
        copies = len(groups) > min(reader.folder.most_open for reader in self.readers)
        for reader, number, rows, targets in groups:
            shard = reader.shard(number)
            if copies or isinstance(shard, UnmappedShard):
                source, places = shard.copy_ids(rows), np.arange(len(rows))
            else:
                source, places = shard.input_ids, rows
            tokens = source.reshape(-1).data
            for start, target in zip((places * length).tolist(), targets.tolist(), strict=True):
                views[target] = tokens[start : start + length]
            filled[targets] = shard.index.filled[rows]
            if self._isolate_documents:
                ends.append(shard.index.segment_ends(rows, targets * length))
        if not self._isolate_documents:
            return views, filled.tolist(), None
        ordered = np.sort(np.concatenate(ends))
        return views, filled.tolist(), ordered[np.diff(ordered, prepend=0) > 0]

    def _by_shard(self, indices: Indices) -> list[tuple[ShardReader, int, Indices, Indices]]:
        """Of each shard with some of these rows: its reader, its number, their places in it and here."""
        targets = indices.argsort()
        indices = indices[targets]
        start, groups = 0, []
        while start < len(indices):
            source, index = self.find(indices.item(start))
            reader = self.readers[source]
            number, place = reader.split.find_row(index)
            first_row = indices.item(start) - place
            stop = int(indices.searchsorted(first_row + reader.split.files[number].rows))
            groups.append((reader, number, indices[start:stop] - first_row, targets[start:stop]))
            start = stop
        # In the order of use, since a reader lets go of the shard that it has not been asked for longest.
        return sorted(groups, key=lambda group: group[3].max())
