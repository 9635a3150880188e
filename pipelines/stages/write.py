"""Write: gather one stretch of the shuffled token stream from the parts, and store it as shards."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines import events
from shardmill.pipelines.stages.corpus import SPLITS, Corpus
from shardmill.pipelines.stages.pack import Segments, pack_concat
from shardmill.pipelines.stages.parts import Index
from shardmill.pipelines.stages.plan import WriteTask
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.storage import write_arrow
from shardmill.schemas.arrow import shard_schema
from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.manifest import ShardFile

_DOCUMENT = np.dtype([("id", "u8"), ("part", "u4"), ("start", "u4"), ("length", "u4")])


class Written(NamedTuple):
    split: str
    files: list[ShardFile]
    documents: int
    """Those that start in these files."""
    tokens: int


def write(recipe: Recipe, task: WriteTask, corpus: Corpus) -> Written:
    row_length = recipe.settings.max_seq_len
    documents = np.concatenate(
        [_bucket(corpus, task.split, bucket, recipe.settings.seed) for bucket in task.buckets]
    )
    lengths = documents["length"].astype(np.int64) + recipe.markers
    segments = pack_concat(lengths, task.skip, task.tokens, row_length)
    documents = documents[segments.document]
    block = np.empty(sum(rows for _, rows in task.files) * row_length, recipe.dtype)
    block[task.tokens :] = recipe.tokenizer.identity.pad_id
    _fill(block, recipe, corpus, documents, segments)

    files, start = [], 0
    for path, rows in task.files:
        stop = start + rows * row_length
        bounds = segments.start.searchsorted(np.arange(start, stop + 1, row_length))
        schema = shard_schema(recipe.dtype.name, row_length, task.fingerprint, path)
        columns = (segments.length, documents["id"], segments.offset)
        stored = write_arrow(
            recipe.dataset_folder, path, _record_batch(schema, block[start:stop], bounds, columns)
        )
        files.append(ShardFile(**stored.model_dump(), rows=rows))
        events.emit(events.Written(rows, task.total_rows))
        start = stop
    return Written(task.split, files, int((segments.offset == 0).sum()), int(segments.length.sum()))


def _bucket(corpus: Corpus, split: str, bucket: int, seed: int) -> NDArray[np.void]:
    """Where each of the bucket's documents is, in their final order."""
    found = []
    for number in corpus.parts_of(bucket):
        index, _ = corpus.parts[number].open()
        entries = corpus.entries_of(split, bucket, index)
        index = Index(*(column[entries] for column in index))
        documents = np.empty(len(index.key), _DOCUMENT)
        documents["id"], fate = corpus.ids_and_fates(number, index)
        documents["part"], documents["start"], documents["length"] = number, index.start, index.length
        found.append(documents[fate == SPLITS[split]])
    documents = np.concatenate(found)
    ids = documents["id"]
    return documents[np.argsort(mix(ids ^ derive_key("documents", seed)) if corpus.shuffle else ids)]


def _fill(
    block: NDArray[Any],
    recipe: Recipe,
    corpus: Corpus,
    documents: NDArray[np.void],
    segments: Segments,
) -> None:
    """Copy each segment from its part to its place in `block`, and add the markers."""
    identity, bos = recipe.tokenizer.identity, int(bool(recipe.settings.bos))
    length = documents["length"].astype(np.int64)
    if bos:
        block[segments.start[segments.offset == 0]] = identity.bos_id
    if recipe.settings.eos:
        closes = segments.offset + segments.length == length + recipe.markers
        block[(segments.start + segments.length - 1)[closes]] = identity.eos_id

    first = np.clip(segments.offset - bos, 0, length)
    size = np.clip(segments.offset + segments.length - bos, 0, length) - first
    target = segments.start + bos * (segments.offset == 0)
    moves = np.stack([documents["start"] + first, target, size], axis=1) * block.itemsize
    by_part = np.lexsort((documents["start"], documents["part"]))
    numbers, firsts = np.unique(documents["part"][by_part], return_index=True)
    output = block.data.cast("B")
    for number, group in zip(numbers.tolist(), np.split(moves[by_part], firsts[1:]), strict=True):
        _, tokens = corpus.parts[number].open()
        for source, to, count in zip(*group.T.tolist(), strict=True):
            output[to : to + count] = tokens[source : source + count]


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
