"""Runs: files of rows, sorted by key, of which a task reads one range.

A run starts with the first key and the checksum of each page of rows. Its description is a `Part`, so that
runs are listed and merged as parts are.
"""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.pipelines.parts.part_file import KEYS, DamagedPartError, Part, read_spans
from shardmill.pipelines.storage.base import storage_for

MOST_BYTES = 2**26
"""Of rows, about how many a task holds."""

Rows = NDArray[np.void]
"""They have a field `key`."""

_PAGE_ROWS = 1024
_PAGE = np.dtype([("key", "<u8"), ("checksum", "<u8")])


def join_rows(several: Sequence[Rows], dtype: np.dtype[np.void]) -> Rows:
    """NumPy would copy them field by field."""
    return np.concatenate([np.empty(0, np.uint8), *(rows.view(np.uint8) for rows in several)]).view(dtype)


def write_run(location: str, rows: Rows, low: int = 0, high: int = KEYS) -> list[Part]:
    """The run, or nothing if there are no rows."""
    if not len(rows):
        return []
    rows = rows.take(np.argsort(rows["key"]))
    index = np.empty(-(-len(rows) // _PAGE_ROWS), _PAGE)
    index["key"], index["checksum"] = rows["key"][::_PAGE_ROWS], _checksums(rows)
    header = index.view(np.uint8).data
    checksum = xxhash.xxh3_64_digest(header)
    storage_for(location).write(location, [checksum, header, rows.view(np.uint8).data])
    return [Part(location, len(rows), 0, low, high)]


def read_runs(runs: Sequence[Part], dtype: np.dtype[np.void], low: int, high: int) -> Rows:
    """The rows whose keys are from `low` to before `high`."""
    if not runs:
        return join_rows([], dtype)
    first, last = np.uint64(low), np.uint64(high - 1)
    headers = read_spans([(run.location, 0, _header_bytes(run)) for run in runs])
    spans, expected = [], []
    for run, header in zip(runs, headers, strict=True):
        if xxhash.xxh3_64_digest(header[8:]) != header[:8]:
            raise DamagedPartError(f"{run.location} has changed")
        index = np.frombuffer(header[8:], _PAGE)
        start = max(0, int(index["key"].searchsorted(first)) - 1)
        stop = max(start + 1, int(index["key"].searchsorted(last, "right")))
        bounds = [
            len(header) + min(page * _PAGE_ROWS, run.records) * dtype.itemsize for page in (start, stop)
        ]
        spans.append((run.location, bounds[0], bounds[1]))
        expected.append(index["checksum"][start:stop].tolist())
    found = []
    for run, data, checksums in zip(runs, read_spans(spans), expected, strict=True):
        rows = np.frombuffer(data, dtype)
        if _checksums(rows) != checksums:
            raise DamagedPartError(f"{run.location} has changed")
        found.append(rows[rows["key"].searchsorted(first) : rows["key"].searchsorted(last, "right")])
    return join_rows(found, dtype)


def _header_bytes(run: Part) -> int:
    return 8 + -(-run.records // _PAGE_ROWS) * _PAGE.itemsize


def _checksums(rows: Rows) -> list[int]:
    starts = range(0, len(rows), _PAGE_ROWS)
    return [xxhash.xxh3_64_intdigest(rows[at : at + _PAGE_ROWS].view(np.uint8).data) for at in starts]
