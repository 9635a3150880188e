"""Runs: files of rows, sorted by key, of which a task reads one range.

A run starts with the first key and the checksum of each block of rows. Its description is a `Part`, so that
runs are listed and merged as parts are.
"""

import enum
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.pipelines.stages.parts import KEYS, DamagedPartError, Part, read_spans
from shardmill.pipelines.storage.base import storage_for

MOST_ROWS = 2**21
"""About how many a task holds."""

ROW = np.dtype([("key", "<u8"), ("doc_id", "<u8"), ("other", "<u8"), ("kind", "<u8")])
Rows = NDArray[np.void]

_BLOCK_ROWS = 1024
_BLOCK = np.dtype([("key", "<u8"), ("checksum", "<u8")])


class Kind(enum.IntEnum):
    TEXT = 0
    """`key` and `other` are the hash of the document's text."""
    BAND = 1
    """`key` is the hash of one of its MinHash bands, and `other` that band's number."""
    DUPLICATE = 2
    """An edge to the earlier document `other`. The document's very text has come before."""
    NEAR_DUPLICATE = 3
    """Any other edge."""
    QUESTION = 4
    """The document `other` has an edge to this one, and asks where that leads."""


def make_rows(keys: NDArray[np.uint64], doc_ids: object, others: object, kinds: object) -> Rows:
    rows = np.empty(len(keys), ROW)
    rows["key"], rows["doc_id"], rows["other"], rows["kind"] = keys, doc_ids, others, kinds
    return rows


def join_rows(several: Sequence[Rows]) -> Rows:
    """NumPy would copy them field by field."""
    return np.concatenate([np.empty(0, np.uint8), *(rows.view(np.uint8) for rows in several)]).view(ROW)


def write_run(location: str, rows: Rows, low: int = 0, high: int = KEYS) -> list[Part]:
    """The run, or nothing if there are no rows."""
    if not len(rows):
        return []
    rows = rows.take(np.argsort(rows["key"], kind="stable"))
    index = np.empty(-(-len(rows) // _BLOCK_ROWS), _BLOCK)
    index["key"], index["checksum"] = rows["key"][::_BLOCK_ROWS], _checksums(rows)
    header = index.view(np.uint8).data
    checksum = xxhash.xxh3_64_digest(header)
    storage_for(location).write(location, [checksum, header, rows.view(np.uint8).data])
    return [Part(location, len(rows), 0, low, high)]


def read_runs(runs: Sequence[Part], low: int, high: int) -> Rows:
    """The rows whose keys are from `low` to before `high`."""
    if not runs:
        return join_rows([])
    first, last = np.uint64(low), np.uint64(high - 1)
    headers = read_spans([(run.location, 0, _header_bytes(run)) for run in runs])
    spans, expected = [], []
    for run, header in zip(runs, headers, strict=True):
        if xxhash.xxh3_64_digest(header[8:]) != header[:8]:
            raise DamagedPartError(f"{run.location} has changed")
        index = np.frombuffer(header[8:], _BLOCK)
        start = max(0, int(index["key"].searchsorted(first)) - 1)
        stop = max(start + 1, int(index["key"].searchsorted(last, "right")))
        bounds = [
            len(header) + min(block * _BLOCK_ROWS, run.records) * ROW.itemsize for block in (start, stop)
        ]
        spans.append((run.location, bounds[0], bounds[1]))
        expected.append(index["checksum"][start:stop].tolist())
    found = []
    for run, data, checksums in zip(runs, read_spans(spans), expected, strict=True):
        rows = np.frombuffer(data, ROW)
        if _checksums(rows) != checksums:
            raise DamagedPartError(f"{run.location} has changed")
        found.append(rows[rows["key"].searchsorted(first) : rows["key"].searchsorted(last, "right")])
    return join_rows(found)


def _header_bytes(run: Part) -> int:
    return 8 + -(-run.records // _BLOCK_ROWS) * _BLOCK.itemsize


def _checksums(rows: Rows) -> list[int]:
    starts = range(0, len(rows), _BLOCK_ROWS)
    return [xxhash.xxh3_64_intdigest(rows[at : at + _BLOCK_ROWS].view(np.uint8).data) for at in starts]
