"""Packing, worked out on lengths alone."""

import bisect
import collections
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.schemas.hashing import mix


class Segments(NamedTuple):
    """The stretches of documents that fill a block of rows, in the block's order."""

    document: NDArray[np.int64]
    """An index into the lengths that were packed."""
    offset: NDArray[np.int64]
    """The token of its document at which the segment starts."""
    length: NDArray[np.int64]
    start: NDArray[np.int64]
    """The token of the block at which the segment starts."""

    def window(self, origin: int, size: int) -> "Segments":
        """Those in another block of `size` tokens, in which this block starts at `origin`."""
        first, stop = self.start.searchsorted([-origin, size - origin])
        inside = Segments(*(column[first:stop] for column in self))
        return inside._replace(start=inside.start + origin)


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


class Packed(NamedTuple):
    """Whole rows, of which each may end in padding. A segment's `start` counts from the first."""

    segments: Segments
    rows: int


def pack_pad(lengths: NDArray[np.int64], max_seq_len: int) -> Packed:
    """A row for each document, which loses whatever does not fit."""
    document = np.arange(len(lengths))
    segments = Segments(
        document, np.zeros_like(lengths), lengths.clip(max=max_seq_len), document * max_seq_len
    )
    return Packed(segments, len(lengths))


def pack_best_fit(lengths: NDArray[np.int64], max_seq_len: int, key: np.uint64 | None) -> Packed:
    """Best-fit decreasing (Ding et al., 2024), which cuts only documents that are longer than a row.

    `key` shuffles the rows. Without one they follow their first documents.
    """
    pieces = -(-lengths // max_seq_len)
    document = np.repeat(np.arange(len(lengths)), pieces)
    offset = (np.arange(len(document)) - np.repeat(np.cumsum(pieces) - pieces, pieces)) * max_seq_len
    length = (lengths[document] - offset).clip(max=max_seq_len)
    row = _best_fit(length, max_seq_len)

    _, first_segment = np.unique(row, return_index=True)
    rank = first_segment if key is None else mix(np.arange(len(first_segment), dtype=np.uint64) ^ key)
    row = np.argsort(np.argsort(rank))[row]
    order = np.argsort(row, kind="stable")
    row, length = row[order], length[order]
    before = np.cumsum(length) - length
    start = row * max_seq_len + before - before[row.searchsorted(row)]
    return Packed(Segments(document[order], offset[order], length, start), len(first_segment))


def _best_fit(lengths: NDArray[np.int64], max_seq_len: int) -> NDArray[np.int64]:
    """The row of each length: longest first, each into the row with the least room that takes it."""
    order = np.argsort(-lengths, kind="stable")
    sizes, counts = np.unique(lengths[lengths < max_seq_len], return_counts=True)
    opened = len(lengths) - int(counts.sum())
    placed = list(range(opened))  # The full ones.
    rows_with: dict[int, list[int]] = collections.defaultdict(list)  # by room
    rooms: list[int] = []  # those that some row has, sorted
    for size, count in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while count:
            at = bisect.bisect_left(rooms, size)
            if at == len(rooms):
                row, room, opened = opened, max_seq_len, opened + 1
            else:
                row, room = rows_with[rooms[at]].pop(), rooms[at]
                if not rows_with[room]:
                    del rooms[at]
            # The row stays the best for this size until it is too full.
            taken = min(count, room // size)
            placed += [row] * taken
            count, room = count - taken, room - taken * size
            if not rows_with[room]:
                bisect.insort(rooms, room)
            rows_with[room].append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = placed
    return rows
