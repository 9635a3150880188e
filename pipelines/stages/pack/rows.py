"""Store the rows of a bucket, and read some of them back.

The file has each row's first segment, and then the segments. So a writer reads only its own rows.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.part_file import DamagedPartError, read_spans
from shardmill.pipelines.stages.pack.packing import Segments, pack_best_fit, pack_pad
from shardmill.pipelines.stages.plan.buckets import Bucket, buckets_of
from shardmill.pipelines.stages.plan.planning import Plan
from shardmill.schemas.hashing import derive_key, mix

_INDEX = np.dtype("<i8")
_SEGMENT = np.dtype(
    [("document", "<u4"), ("offset", "<u4"), ("length", "<u4"), ("start", "<u8"), ("check", "<u4")]
)


class PackedBucket(NamedTuple):
    split: str
    number: int
    rows: int


def list_buckets(context: BuildContext, plan: Plan) -> Iterator[Bucket]:
    for split in plan.parts:
        yield from map(buckets_of(plan, split), np.flatnonzero(plan.sizes[split]).tolist())


def pack(context: BuildContext, bucket: Bucket) -> PackedBucket:
    settings, (_, lengths) = context.settings, bucket.read(context)
    if settings.packing == "pad":
        segments, rows = pack_pad(lengths, settings.max_seq_len)
    else:
        key = derive_key("rows", settings.seed, bucket.number) if settings.shuffle else None
        lengths = lengths.clip(max=settings.max_seq_len) if context.kind.truncates else lengths
        segments, rows = pack_best_fit(lengths, settings.max_seq_len, key)
    stored = np.empty(len(segments.start), _SEGMENT)
    for name, column in segments._asdict().items():
        stored[name] = column
    stored["check"] = _check(segments)
    index = segments.start.searchsorted(np.arange(rows + 1) * settings.max_seq_len).astype(_INDEX)
    chunks = [index.view(np.uint8).data, stored.view(np.uint8).data]
    context.workspace.storage.write(_location(context, bucket), chunks)
    return PackedBucket(bucket.split, bucket.number, rows)


def resize_buckets(context: BuildContext, plan: Plan, packed: Iterable[PackedBucket]) -> Plan:
    sizes = {split: np.zeros_like(each) for split, each in plan.sizes.items()}
    for split, number, rows in packed:
        sizes[split][number] = rows * context.settings.max_seq_len
    return dataclasses.replace(plan, sizes=sizes)


def read_segments(context: BuildContext, bucket: Bucket, origin: int, size: int) -> Segments:
    """Those in a block of `size` tokens, in which the bucket starts at `origin`."""
    location, row_length = _location(context, bucket), context.settings.max_seq_len
    rows = bucket.size // row_length
    edges = [min(max(0, token // row_length), rows) * _INDEX.itemsize for token in (-origin, size - origin)]
    bounds = read_spans([(location, edge, edge + _INDEX.itemsize) for edge in edges])
    start, stop = (
        (rows + 1) * _INDEX.itemsize + np.frombuffer(data, _INDEX).item() * _SEGMENT.itemsize
        for data in bounds
    )
    stored = np.frombuffer(read_spans([(location, start, stop)])[0], _SEGMENT)
    segments = Segments(*(stored[name].astype(np.int64) for name in Segments._fields))
    if (stored["check"] != _check(segments)).any():
        raise DamagedPartError(f"{location} has changed")
    return segments._replace(start=segments.start + origin)


def _location(context: BuildContext, bucket: Bucket) -> str:
    return f"{context.workspace.scratch}/{mix(bucket.number).item():016x}-{bucket.split}.rows"


def _check(segments: Segments) -> NDArray[np.uint32]:
    document, offset, length, start = (column.view(np.uint64) for column in segments)
    return mix(mix(document << np.uint64(32) | offset) ^ (length << np.uint64(39)) ^ start).astype(np.uint32)
