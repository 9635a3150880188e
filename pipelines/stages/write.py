"""Write: gather one stretch of the shuffled token stream from the parts, and store it as shards."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines import events
from shardmill.pipelines.stages.buckets import Bucket
from shardmill.pipelines.stages.pack import Segments, pack_concat
from shardmill.pipelines.stages.parts import Documents, read_tokens
from shardmill.pipelines.stages.plan import Layout, Plan
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.storage.arrow import store_batch
from shardmill.schemas.arrow import shard_schema
from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.manifest import ShardFile

WRITER_TOKENS = 2**25
_FEWEST_WRITERS = 8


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
    documents: int
    """Those that start in these files."""
    digest: int
    """Of the same."""
    tokens: int
    segments: int
    cut_documents: int


def files_per_writer(layout: Layout, max_seq_len: int) -> int:
    """Small shards share a writer, since each writer reads from every part that has its buckets."""
    fitting = WRITER_TOKENS // (layout.rows_per_shard * max_seq_len)
    return max(1, min(fitting, max(layout.num_shards // _FEWEST_WRITERS, fitting // _FEWEST_WRITERS)))


def list_writers(recipe: Recipe, plan: Plan) -> Iterator[WriteTask]:
    """The seed orders the buckets, and prefix sums over their tokens tell each writer which are its own."""
    settings, layouts = recipe.settings, plan.layouts(recipe)
    fingerprint, total_rows = plan.fingerprint(recipe), sum(layout.rows for layout in layouts.values())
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


def write(recipe: Recipe, task: WriteTask) -> Written:
    settings, row_length = recipe.settings, recipe.settings.max_seq_len
    block = np.full(
        sum(rows for _, rows in task.files) * row_length, recipe.tokenizer.identity.pad_id, recipe.dtype
    )
    found, digest, cut = [], 0, 0
    for bucket, origin in task.buckets:
        documents, lengths = bucket.read(recipe)
        if settings.packing == "concat":
            segments = pack_concat(lengths, origin, len(block), row_length)
        else:
            segments = bucket.pack(recipe, lengths).window(origin, len(block))
        _fill(block, recipe, documents, segments)
        digest += bucket.sieve.digest(task.split, documents.entries[segments.document[segments.offset == 0]])
        cut += int(((segments.offset > 0) & (segments.offset <= row_length)).sum())  # second segments
        ids = documents.entries["doc_id"][segments.document]
        found.append((segments.start, segments.length, ids, segments.offset))
    starts, lengths, ids, offsets = map(np.concatenate, zip(*found, strict=True))

    files, start = [], 0
    for path, rows in task.files:
        stop = start + rows * row_length
        bounds = starts.searchsorted(np.arange(start, stop + 1, row_length))
        schema = shard_schema(recipe.dtype.name, row_length, task.fingerprint, path)
        batch = _record_batch(schema, block[start:stop], bounds, (lengths, ids, offsets))
        files.append(ShardFile(**store_batch(recipe.workspace.draft, path, batch).model_dump(), rows=rows))
        events.emit(events.Written(rows, task.total_rows))
        start = stop
    return Written(
        task.split, files, int((offsets == 0).sum()), digest, int(lengths.sum()), len(lengths), cut
    )


def _fill(block: NDArray[Any], recipe: Recipe, documents: Documents, segments: Segments) -> None:
    """Copy each segment from its part to its place in `block`, and add the markers."""
    identity, bos = recipe.tokenizer.identity, int(bool(recipe.settings.bos))
    length = documents.entries["length"][segments.document].astype(np.int64)
    if bos:
        block[segments.start[segments.offset == 0]] = identity.bos_id
    if recipe.settings.eos:
        closes = segments.offset + segments.length == length + recipe.markers
        block[(segments.start + segments.length - 1)[closes]] = identity.eos_id

    first = np.clip(segments.offset - bos, 0, length)
    size = np.clip(segments.offset + segments.length - bos, 0, length) - first
    needed, which = np.unique(segments.document, return_inverse=True)
    tokens = read_tokens(documents.take(needed), recipe.dtype)
    tokens.copy(which, first, size, block, segments.start + bos * (segments.offset == 0))


def _record_batch(
    schema: pa.Schema,
    tokens: NDArray[np.unsignedinteger],
    bounds: NDArray[np.intp],
    columns: tuple[NDArray[Any], ...],
) -> pa.RecordBatch:
    """`bounds` are the rows' first segments. `pa.array` is avoided because it imports pandas."""

    def flat(values: NDArray[Any], kind: pa.DataType) -> pa.Array:
        values = np.ascontiguousarray(values, str(kind))
        return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])

    ids_type, *list_types = schema.types
    rows = len(bounds) - 1
    offsets = pa.py_buffer((bounds - bounds[0]).astype(np.int32))
    arrays = [pa.Array.from_buffers(ids_type, rows, [None], children=[flat(tokens, ids_type.value_type)])]
    for kind, column in zip(list_types, columns, strict=True):
        values = flat(column[bounds[0] : bounds[-1]], kind.value_type)
        arrays.append(pa.Array.from_buffers(kind, rows, [None, offsets], children=[values]))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
