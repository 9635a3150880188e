"""Divide the shards among the writers, and store each one."""

import collections
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.runtime import events
from shardmill.pipelines.stages.plan.buckets import Bucket, buckets_of
from shardmill.pipelines.stages.plan.layout import ShardLayout
from shardmill.pipelines.stages.plan.planning import Plan
from shardmill.pipelines.stages.write.fill import Filled, fill_shards
from shardmill.pipelines.storage.arrow import numbers_array, store_batch
from shardmill.pipelines.tokenizer import unload
from shardmill.schemas.columns import INPUT_IDS, count_values, shard_schema
from shardmill.schemas.files import StoredFile
from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.settings import Settings
from shardmill.schemas.shard import dtype_of
from shardmill.schemas.splits import fingerprint_of_partition

WRITER_TOKENS = 2**25
_FEWEST_WRITERS = 8
_WRITERS_PER_WORKER, _MOST_SHARDS_IN_LONG_STRETCH = 8, 8
# Smaller shards wait for Commit, since each flush holds up the making of new files.
_FLUSHED_BYTES = 2**19


class Stretch(NamedTuple):
    """Shards of one split of one partition."""

    partition: str
    split: str
    files: list[tuple[str, int]]
    """Consecutive ones: each one's path in the whole dataset, and its rows."""
    buckets: list[tuple[Bucket, int]]
    """Each with where it starts among these files' tokens. The first may have begun in an earlier file."""
    fingerprint: str
    total_rows: int
    finished: FinishedWork

    def between(self, start: int, stop: int, max_seq_len: int) -> "Stretch":
        """For only some of its files."""
        first, end = (sum(rows for _, rows in self.files[:at]) * max_seq_len for at in (start, stop))
        buckets = [(each, at - first) for each, at in self.buckets if at < end and at + each.size > first]
        return self._replace(files=self.files[start:stop], buckets=buckets)


WriteTask = list[Stretch]


class WrittenShard(NamedTuple):
    size: int
    checksum: str
    counts: dict[str, int]
    digest: int
    """Of the documents that start in it."""


@dataclass
class Written:
    files: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By path, each one's size and checksum."""
    counts: dict[str, collections.Counter[str]] = field(default_factory=dict)
    """By the shards' folder."""
    digest: int = 0
    reused: int = 0
    """How many of the files an earlier build had finished."""

    @classmethod
    def of(cls, path: str, shard: WrittenShard, is_reused: bool = False) -> "Written":
        counts = {posixpath.dirname(path): collections.Counter(shard.counts)}
        return cls({path: (shard.size, shard.checksum)}, counts, shard.digest, int(is_reused))

    def add(self, other: "Written") -> None:
        self.files |= other.files
        for folder, counts in other.counts.items():
            self.counts.setdefault(folder, collections.Counter()).update(counts)
        self.digest = (self.digest + other.digest) % 2**64
        self.reused += other.reused


class Built(NamedTuple):
    plan: Plan
    written: Written


def plan_writers(
    layout: ShardLayout, sizes: NDArray[np.int64], settings: Settings, workers: int | None
) -> Iterator[tuple[slice, list[tuple[int, int]]]]:
    """Each writer's files, and its buckets' numbers with where they start among those files' tokens.

    The seed orders the buckets, and prefix sums over their `sizes` tell each writer which are its own.
    """
    order = np.flatnonzero(sizes)
    if settings.shuffle:
        order = order[np.argsort(mix(order.astype(np.uint64) ^ derive_key("buckets", settings.seed)))]
    bounds, shard_tokens = np.append(0, np.cumsum(sizes[order])), layout.rows_per_shard * settings.max_seq_len
    # Small shards share a writer, since each writer reads from every part that has its buckets.
    fitting = WRITER_TOKENS // shard_tokens
    step = max(1, min(fitting, max(layout.num_shards // _FEWEST_WRITERS, fitting // _FEWEST_WRITERS)))
    if workers:
        # Two writers read the bucket in which one stretch ends and the next begins, so long ones save work.
        step = max(
            step, min(layout.num_shards // (workers * _WRITERS_PER_WORKER), _MOST_SHARDS_IN_LONG_STRETCH)
        )
    files = layout.num_shards + bool(layout.rows % layout.num_shards)
    for first in range(0, files, step):
        start = first * shard_tokens
        stop = bounds.item(-1) if first + step >= files else min(start + step * shard_tokens, bounds.item(-1))
        places = range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop))
        yield slice(first, first + step), [(order.item(at), bounds.item(at) - start) for at in places]


def list_writers(context: BuildContext, plan: Plan) -> Iterator[WriteTask]:
    """Small partitions share a writer."""
    task: WriteTask = []
    tokens = 0
    for stretch in _stretches(context, plan):
        more = sum(rows for _, rows in stretch.files) * context.settings.max_seq_len
        if task and (not stretch.partition or tokens + more > WRITER_TOKENS // 4):
            yield task
            task, tokens = [], 0
        task.append(stretch)
        tokens += more
    yield task


def _stretches(context: BuildContext, plan: Plan) -> Iterator[Stretch]:
    sections, bucket_at = plan.sections(context), {split: buckets_of(plan, split) for split in plan.parts}
    whole, total_rows = plan.fingerprint(context), sum(section.layout.rows for section in sections)
    for section in sections:
        _, name, split, own_buckets, layout = section
        files, fingerprint = layout.files(section.folder), fingerprint_of_partition(whole, name)
        sizes = plan.sizes[split][own_buckets]
        for own, origins in plan_writers(layout, sizes, context.settings, context.workers):
            buckets = [(bucket_at[split]((own_buckets.start or 0) + at), origin) for at, origin in origins]
            yield Stretch(name, split, files[own], buckets, fingerprint, total_rows, plan.finished)


def write(context: BuildContext, task: WriteTask) -> Written:
    unload()  # Tokenizing is over, and a shard takes the place of the engine's words.
    written, keeping, finished = Written(), [], task[0].finished

    def keep(stored: StoredFile, shard: WrittenShard) -> None:
        if stored.size >= _FLUSHED_BYTES:
            # The page cache is better spent on the parts, which are still to be read.
            context.workspace.storage.flush([f"{finished.location}/{stored.path}"], evict=True)
        finished.keep(stored, shard)

    # A shard goes out to the disk while the next is filled, which leaves Commit nothing to wait for.
    with ThreadPoolExecutor(1) as behind:
        for stretch in task:
            for missing in _unfinished(context, stretch, written):
                for stored, shard in _write_shards(context, missing):
                    keeping.append(behind.submit(keep, stored, shard))
                    written.add(Written.of(stored.path, shard))
    for each in keeping:
        each.result()  # The kernel reports a failed write only once, so Commit would not see it.
    return written


def with_written(context: BuildContext, plan: Plan, written: Written) -> Built:
    return Built(plan, written)


def _unfinished(context: BuildContext, stretch: Stretch, written: Written) -> list[Stretch]:
    """The shards that an earlier build finished are added to `written` instead."""
    missing = []
    for number, (path, rows) in enumerate(stretch.files):
        if found := stretch.finished.find(path):
            written.add(Written.of(path, WrittenShard(*found), is_reused=True))
            events.emit(events.Wrote(rows, stretch.total_rows))
        else:
            missing.append(number)
    runs = np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1) if missing else []
    return [stretch.between(run[0], run[-1] + 1, context.settings.max_seq_len) for run in runs]


def _write_shards(context: BuildContext, stretch: Stretch) -> Iterator[tuple[StoredFile, WrittenShard]]:
    row_length, placement = context.settings.max_seq_len, stretch.buckets[0][0].placement
    shards = fill_shards(context, stretch.buckets, [rows for _, rows in stretch.files])
    for (path, rows), shard in zip(stretch.files, shards, strict=True):
        own_path = path.removeprefix(f"{stretch.partition}/")
        schema = shard_schema(context.settings, context.dtype.name, stretch.fingerprint, own_path)
        stored = store_batch(stretch.finished.location, path, _record_batch(schema, shard, row_length))
        counts = count_values(shard.values, row_length)
        counts["with_special_tokens"] = shard.with_special_tokens
        digest = placement.digest(stretch.split, shard.begun, context.columns)
        yield stored, WrittenShard(stored.size, stored.checksum, counts, digest)
        events.emit(events.Wrote(rows, stretch.total_rows))


def _record_batch(schema: pa.Schema, shard: Filled, row_length: int) -> pa.RecordBatch:
    rows = len(shard.values[INPUT_IDS.name]) // row_length
    bounds = pa.py_buffer(shard.starts.searchsorted(np.arange(rows + 1) * row_length).astype(np.int32))
    arrays = []
    for name, list_type in zip(schema.names, schema.types, strict=True):
        values = shard.values[name]
        if values.dtype == bool:
            bits = pa.py_buffer(np.packbits(values, bitorder="little"))
            flat = pa.Array.from_buffers(pa.bool_(), len(values), [None, bits])
        else:
            flat = numbers_array(np.asarray(values, dtype_of(list_type.value_type)))
        buffers = [None] if pa.types.is_fixed_size_list(list_type) else [None, bounds]
        arrays.append(pa.Array.from_buffers(list_type, rows, buffers, children=[flat]))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
