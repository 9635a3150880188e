"""Write: gather one stretch of the shuffled token stream from the parts, and store it as shards."""

import collections
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines.runtime import events
from shardmill.pipelines.stages.buckets import Bucket
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.fill import Filled, fill_shards
from shardmill.pipelines.stages.plan import Layout, Plan
from shardmill.pipelines.storage.arrow import store_batch
from shardmill.pipelines.tokenizer import unload
from shardmill.schemas.arrow import count_segments, shard_schema
from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.manifest import ShardFile

WRITER_TOKENS = 2**25
_FEWEST_WRITERS = 8
# Smaller shards wait for Commit, since each flush holds up the making of new files.
_FLUSHED_BYTES = 2**19


class WriteTask(NamedTuple):
    split: str
    files: list[tuple[str, int]]
    """Consecutive ones: each one's path and rows."""
    buckets: list[tuple[Bucket, int]]
    """Each with where it starts among these files' tokens. The first may have begun in an earlier file."""
    fingerprint: str
    total_rows: int


class Written(NamedTuple):
    split: str
    files: list[ShardFile]
    counts: collections.Counter[str]
    digest: int
    """Of the documents that start in these files."""


def files_per_writer(layout: Layout, max_seq_len: int) -> int:
    """Small shards share a writer, since each writer reads from every part that has its buckets."""
    fitting = WRITER_TOKENS // (layout.rows_per_shard * max_seq_len)
    return max(1, min(fitting, max(layout.num_shards // _FEWEST_WRITERS, fitting // _FEWEST_WRITERS)))


def list_writers(context: BuildContext, plan: Plan) -> Iterator[WriteTask]:
    """The seed orders the buckets, and prefix sums over their tokens tell each writer which are its own."""
    settings, layouts = context.settings, plan.layouts(context)
    fingerprint, total_rows = plan.fingerprint(context), sum(layout.rows for layout in layouts.values())
    for split, layout in layouts.items():
        sizes, files = plan.sizes[split], layout.files(split)
        order = np.flatnonzero(sizes)
        if settings.shuffle:
            order = order[np.argsort(mix(order.astype(np.uint64) ^ derive_key("buckets", settings.seed)))]
        bounds = np.append(0, np.cumsum(sizes[order]))
        files_per_task = files_per_writer(layout, settings.max_seq_len)
        start = 0
        for number in range(0, len(files), files_per_task):
            group = files[number : number + files_per_task]
            stop = min(start + sum(rows for _, rows in group) * settings.max_seq_len, int(bounds[-1]))
            buckets = [
                (Bucket.of(plan, split, int(order[at])), int(bounds[at]) - start)
                for at in range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop))
            ]
            yield WriteTask(split, group, buckets, fingerprint, total_rows)
            start = stop


def write(context: BuildContext, task: WriteTask) -> Written:
    unload()  # Tokenizing is over, and a shard takes the place of the engine's words.
    row_length, workspace = context.settings.max_seq_len, context.workspace
    shards = fill_shards(context, task.buckets, [rows for _, rows in task.files])
    selection = task.buckets[0][0].selection
    files, flushes, counts, digest = [], [], collections.Counter[str](), 0
    # A shard goes out to the disk while the next is filled, which leaves Commit nothing to wait for.
    with ThreadPoolExecutor(1) as behind:
        for (path, rows), shard in zip(task.files, shards, strict=True):
            schema = shard_schema(context.dtype.name, row_length, task.fingerprint, path)
            stored = store_batch(workspace.draft, path, _record_batch(schema, shard, row_length))
            if stored.size >= _FLUSHED_BYTES:
                flushes.append(behind.submit(workspace.storage.flush, [f"{workspace.draft}/{path}"]))
            files.append(ShardFile(**stored.model_dump(), rows=rows))
            counts.update(count_segments(shard.lengths, shard.offsets, row_length))
            counts.update(shard.special)
            digest += selection.digest(task.split, shard.begun)
            events.emit(events.Wrote(rows, task.total_rows))
    for flush in flushes:
        flush.result()  # The kernel reports a failed write only once, so Commit would not see it.
    return Written(task.split, files, counts, digest)


def _record_batch(schema: pa.Schema, shard: Filled, row_length: int) -> pa.RecordBatch:
    """`pa.array` is avoided because it imports pandas."""

    def flat(values: NDArray[Any], kind: pa.DataType) -> pa.Array:
        values = np.ascontiguousarray(values, str(kind))
        return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])

    ids_type, *list_types = schema.types
    rows = len(shard.tokens) // row_length
    bounds = pa.py_buffer(shard.starts.searchsorted(np.arange(rows + 1) * row_length).astype(np.int32))
    arrays = [
        pa.Array.from_buffers(ids_type, rows, [None], children=[flat(shard.tokens, ids_type.value_type)])
    ]
    for kind, column in zip(list_types, (shard.lengths, shard.doc_ids, shard.offsets), strict=True):
        arrays.append(
            pa.Array.from_buffers(kind, rows, [None, bounds], children=[flat(column, kind.value_type)])
        )
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
