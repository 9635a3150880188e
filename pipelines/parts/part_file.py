"""The layout of a part, and how to read one.

A part holds records sorted by key, so that any range of keys is one stretch of the file. It has an `ENTRY`
for each record, and then their tokens, without BOS or EOS. Skipped records have an entry too, with no
tokens, so every count can be taken from the parts alone. Where the keys are not evenly spread, an *index* of
some of them follows.
"""

import enum
import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.pipelines.storage.base import Chunk, storage_for
from shardmill.schemas.columns import COLUMNS
from shardmill.schemas.errors import BuildError
from shardmill.schemas.io.urls import is_object_url

PART_BYTES = 2**27
KEYS = 2**64

ENTRY = np.dtype(
    [
        ("key", "<u8"),  # a hash of the file's name and the record's position
        ("text_hash", "<u8"),  # of the text, or of the kind's validation key
        # Of a document, a second hash of all its text. Of a duplicate, the id of the document that is kept,
        # which is negative for one of an earlier dataset.
        # Of a contaminated record, the first word of the benchmarks that it shares. Or `LOST`.
        ("detail", "<u8"),
        ("token_hash", "<u8"),
        ("partition", "<u8"),  # a hash of its name, or 0
        # Among these, `doc_id` is less the part's `first_doc_id`.
        *((column.field, column.dtype) for column in COLUMNS if column.per == "document"),
        ("start", "<u8"),  # among the part's tokens
        ("first_trained", "<u4"),  # under a loss mask, the first such token, which truncating must leave
        ("whole_length", "<u4"),  # its length, if it must lie in one row
        ("length", "<u4"),
        ("status", "<u2"),
        ("repaired", "u1"),
        ("held_out", "u1"),  # a `HeldOut`
    ]
)
Entries = NDArray[np.void]
LOST = 2**64 - 1
"""The `detail` of a record that lacks a column which is needed."""

RECORD_WEIGHT = 32
"""Unshuffled, a record's key is its place: the tokens before it, plus this much for each record."""

# Reading past a shorter gap costs less than another request.
_DISK_GAP_BYTES, _OBJECT_GAP_BYTES = 2**16, 2**20
_RECORDS_PER_INDEX_KEY = 32


def document_hashes(entries: Entries) -> NDArray[np.uint64]:
    """Documents with the same validation key have one `text_hash`, and there may be millions."""
    return np.asarray(entries["text_hash"] ^ entries["detail"])


class HeldOut(enum.IntEnum):
    """Whether a document is kept out of training. A kind's encoder gives the first two, as a bool."""

    IF_CHOSEN = 0
    BY_SOURCE = 1
    """It comes from the validation split of a dataset."""
    EARLIER = 2
    """A dataset of --dedup-against holds out its validation key. Unless it is chosen, it is dropped."""
    NEVER = 3
    """Such a dataset trains on its validation key."""


class Part(NamedTuple):
    location: str
    records: int
    tokens: int
    low: int = 0
    high: int = KEYS
    """Its keys are from `low` to before `high`."""
    first_doc_id: int = 0
    by_place: bool = False
    """Whether its records' places stand in for the keys that it stores."""
    entries_at: str | None = None
    """A copy of its entries in which the duplicates are marked, to be read in their place."""
    index_at: int = 0
    """The byte at which its index starts, if it has one."""

    def size(self, itemsize: int) -> int:
        return self.records * ENTRY.itemsize + self.tokens * itemsize

    def placed_after(self, earlier: Sequence["Part"]) -> "Part":
        """With its records' places in the corpus for keys."""
        low = earlier[-1].high if earlier else 0
        return self._replace(low=low, high=low + self.tokens + self.records * RECORD_WEIGHT, by_place=True)


class DamagedPartError(BuildError):
    """Its argument says what happened to which file."""

    def __str__(self) -> str:
        return f"{self.args[0]} during the build; the same command will make it again and go on"


class Documents(NamedTuple):
    """Records of several parts, with their ids in the whole corpus."""

    parts: Sequence[Part]
    entries: Entries
    part: NDArray[np.intp]
    """Which of `parts` each is in."""

    def take(self, chosen: Any) -> "Documents":
        return Documents(self.parts, self.entries[chosen], self.part[chosen])

    @classmethod
    def join(cls, several: Sequence["Documents"]) -> "Documents":
        firsts = itertools.accumulate((len(each.parts) for each in several), initial=0)
        return cls(
            [part for each in several for part in each.parts],
            np.concatenate([each.entries.view(np.uint8) for each in several]).view(ENTRY),
            np.concatenate([each.part + first for each, first in zip(several, firsts, strict=False)]),
        )


class Tokens(NamedTuple):
    """Documents' tokens, wherever they lie: document `i` begins at `buffers[buffer[i]][start[i]]`."""

    buffers: list[memoryview]
    buffer: NDArray[np.int64]
    start: NDArray[np.int64]

    def copy(self, documents: Any, offsets: Any, lengths: Any, output: NDArray[Any], targets: Any) -> None:
        """For each of `documents`, put `length` tokens from its `offset` at its `target` in `output`."""
        buffers, view = self.buffers, output.data
        columns = (self.buffer[documents], self.start[documents] + offsets, lengths, targets)
        for buffer, start, length, target in zip(*map(_numbers, columns), strict=True):
            view[target : target + length] = buffers[buffer][start : start + length]

    def views(self, documents: Any, lengths: Any) -> Iterator[memoryview]:
        columns = (self.buffer[documents], self.start[documents], lengths)
        for buffer, start, length in zip(*map(_numbers, columns), strict=True):
            yield self.buffers[buffer][start : start + length]

    def hashes(self, lengths: NDArray[Any]) -> NDArray[np.uint64]:
        buffers, digest = self.buffers, xxhash.xxh3_64_intdigest
        spans = zip(*map(_numbers, (self.buffer, self.start, lengths)), strict=True)
        return np.fromiter((digest(buffers[at][a : a + n]) for at, a, n in spans), np.uint64, len(lengths))


def _numbers(values: NDArray[Any]) -> memoryview:
    """Iterating this gives Python's ints without a list of them."""
    return np.ascontiguousarray(values, np.int64).data


def lay_out_part(entries: Entries, tokens: Tokens, dtype: np.dtype[Any]) -> list[Chunk]:
    """The bytes of the part that holds these records."""
    order = np.argsort(entries["key"], kind="stable")
    entries = entries[order]
    lengths = entries["length"].astype(np.int64)
    entries["start"] = starts = np.cumsum(lengths) - lengths
    output = np.empty(lengths.sum(), dtype)
    tokens.copy(order, 0, lengths, output, starts)
    return [entries.view(np.uint8).data, output.view(np.uint8).data]


def lay_out_copy(
    location: str, documents: Documents, dtype: np.dtype[Any], low: int, high: int, with_index: bool = False
) -> tuple[Part, list[Chunk]]:
    """A new part with these documents, and the bytes to store at `location`."""
    part = Part(location, len(documents.entries), int(documents.entries["length"].sum()), low, high)
    chunks = lay_out_part(documents.entries, read_tokens(documents, dtype), dtype)
    if not with_index:
        return part, chunks
    index = np.sort(documents.entries["key"])[::_RECORDS_PER_INDEX_KEY]
    return part._replace(index_at=part.size(dtype.itemsize)), [*chunks, index.tobytes()]


def in_batches(parts: list[Part], low: int, high: int, itemsize: int) -> Iterator[list[Part]]:
    """Such that each batch has up to about twice `PART_BYTES` in this range of keys, by their indexes."""
    first = size = 0
    for at, (part, (start, stop)) in enumerate(zip(parts, _search_indexes(parts, low, high), strict=True)):
        more = part.size(itemsize) * (stop - start) // part.records
        if size and size + more > 2 * PART_BYTES:
            yield parts[first:at]
            first, size = at, 0
        size += more
    yield parts[first:]


def _search_indexes(parts: Sequence[Part], low: int, high: int) -> Iterator[tuple[int, int]]:
    """In each part, the first indexed entry from `low` on, and from `high` on. Either may be past its end."""
    step = _RECORDS_PER_INDEX_KEY
    spans = [(part.location, part.index_at, part.index_at + -(-part.records // step) * 8) for part in parts]
    for data in read_spans(spans):
        keys = np.frombuffer(data, np.uint64)
        start, stop = keys.searchsorted(np.uint64(low)), keys.searchsorted(np.uint64(high - 1), "right")
        yield int(start) * step, int(stop) * step


def read_entries(parts: Sequence[Part], low: int = 0, high: int = KEYS) -> Documents:
    """The records of `parts` whose keys are from `low` to before `high`. All have an index, or none has."""
    if parts[0].index_at:
        windows = [
            range(max(0, start - _RECORDS_PER_INDEX_KEY), min(part.records, stop + 1))
            for part, (start, stop) in zip(parts, _search_indexes(parts, low, high), strict=True)
        ]
    else:
        windows = [_window(part, low, high) for part in parts]
    # A writer does this for each part and bucket, so the steps for one part are few.
    found = _read_windows(parts, windows)
    for at, (part, window) in enumerate(zip(parts, windows, strict=True)):
        data, keys = found[at], _keys_in(found[at])
        if (window.start and keys.item(0) >= low) or (window.stop < part.records and keys.item(-1) < high):
            data = stored_entries(part).view(np.uint8).data
            keys = _keys_in(data)
        if part.by_place:
            data = _keyed_by_place(np.frombuffer(data, ENTRY), part).view(np.uint8).data
            keys = _keys_in(data)
        start = bisect_left(range(len(keys)), low, key=keys.item)
        stop = bisect_left(range(len(keys)), high, start, key=keys.item)
        found[at] = data[start * ENTRY.itemsize : stop * ENTRY.itemsize]
    number = np.repeat(np.arange(len(parts)), [len(each) // ENTRY.itemsize for each in found])
    entries = np.frombuffer(bytearray().join(found), ENTRY)
    entries["doc_id"] += np.array([part.first_doc_id for part in parts], np.uint64)[number]
    return Documents(parts, entries, number)


def stored_entries(part: Part) -> Entries:
    """All of them, just as they are in the file."""
    return np.frombuffer(_read_windows([part], [range(part.records)])[0], ENTRY)


def _keys_in(entries: memoryview) -> NDArray[np.uint64]:
    return np.ndarray(len(entries) // ENTRY.itemsize, np.uint64, entries, strides=ENTRY.itemsize)


def _window(part: Part, low: int, high: int) -> range:
    """The entries that almost surely include these keys. Keys are hashes, so they are evenly spread."""
    if part.by_place:
        return range(part.records)
    keys = part.high - part.low
    first, last = part.records * (low - part.low) // keys, part.records * (high - part.low) // keys
    slack = 3 * math.isqrt(part.records) + 1  # six standard deviations
    return range(max(0, first - slack), min(part.records, last + slack))


def _read_windows(parts: Sequence[Part], windows: Sequence[range]) -> list[memoryview]:
    spans = [
        (part.entries_at or part.location, window.start * ENTRY.itemsize, window.stop * ENTRY.itemsize)
        for part, window in zip(parts, windows, strict=True)
    ]
    return read_spans(spans)


def weights_of(entries: Entries) -> NDArray[np.int64]:
    return np.asarray(entries["length"].astype(np.int64) + RECORD_WEIGHT)


def _keyed_by_place(entries: Entries, part: Part) -> Entries:
    entries = entries[np.argsort(entries["doc_id"])]
    weights = weights_of(entries)
    entries["key"] = part.low + np.cumsum(weights) - weights
    return entries


def read_tokens(documents: Documents, dtype: np.dtype[Any]) -> Tokens:
    """The tokens of one or more documents, each checked against its hash."""
    entries = documents.entries
    order = np.lexsort((entries["length"], entries["start"], documents.part))
    number, start = documents.part[order], entries["start"][order].astype(np.int64)
    stop = start + entries["length"][order]
    gap = _OBJECT_GAP_BYTES if is_object_url(documents.parts[0].location) else _DISK_GAP_BYTES
    is_apart = (number[1:] != number[:-1]) | ((start[1:] - stop[:-1]) * dtype.itemsize > gap)
    firsts = np.flatnonzero(np.append(True, is_apart))
    lasts = np.append(firsts[1:], len(order)) - 1
    parts = [documents.parts[at] for at in number[firsts].tolist()]
    tokens_at = np.array([part.records for part in parts]) * ENTRY.itemsize
    bounds = ((tokens_at + each * dtype.itemsize).tolist() for each in (start[firsts], stop[lasts]))
    spans = list(zip([part.location for part in parts], *bounds, strict=True))

    buffer, offset = np.empty((2, len(order)), np.int64)
    buffer[order] = np.cumsum(np.append(False, is_apart))
    offset[order] = start - start[firsts][buffer[order]]
    tokens = Tokens([np.frombuffer(data, dtype).data for data in read_spans(spans)], buffer, offset)
    if len(wrong := np.flatnonzero(tokens.hashes(entries["length"]) != entries["token_hash"])):
        raise DamagedPartError(f"{documents.parts[documents.part[wrong[0]]].location} has changed")
    return tokens


def read_spans(spans: list[tuple[str, int, int]]) -> list[memoryview]:
    try:
        found = storage_for(spans[0][0]).read_spans(spans)
    except FileNotFoundError as error:
        raise DamagedPartError(f"a part was removed ({error})") from None
    for (location, start, stop), data in zip(spans, found, strict=True):
        if len(data) != stop - start:
            raise DamagedPartError(f"{location} was cut short")
    return found
