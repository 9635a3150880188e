"""--dry-run: what a build would make and cost, from a small sample of the corpus."""

import collections
import functools
import itertools
import math
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.partition_names import MAX_PARTITIONS, PartitionNames, partition_id
from shardmill.pipelines.curation.steps import StepStats
from shardmill.pipelines.parts import part_file
from shardmill.pipelines.parts.cache import ReadStats
from shardmill.pipelines.parts.merging import count_rounds
from shardmill.pipelines.parts.part_file import ENTRY, Part
from shardmill.pipelines.sources.base import Listing, ReadTask
from shardmill.pipelines.stages.plan.layout import lay_out
from shardmill.pipelines.stages.tokenize.batch import TextBatch
from shardmill.pipelines.stages.tokenize.budget import Budget
from shardmill.pipelines.stages.tokenize.reading import TaskReader
from shardmill.schemas.columns import columns_for, part_dtype
from shardmill.schemas.errors import SourceError
from shardmill.schemas.io.urls import is_object_url
from shardmill.schemas.records import FILE_COLUMN, Fields, RecordStatus
from shardmill.schemas.settings import Settings

_SAMPLED_TASKS = 8
_SAMPLED_BYTES = 2**21
_MOST_SAMPLED_CHARACTERS = 2**25
_ENCODED_CHARACTERS, _ENCODED_FOR_PARTITIONS = 2**19, 2**22


@dataclass(frozen=True)
class Estimate:
    documents: int
    tokens: int
    shards: int
    merge_rounds: int
    dataset_bytes: int
    cache_bytes: int
    peak_bytes: int
    """Of the dataset, the cache and unfinished work together."""


@dataclass(frozen=True)
class Forecast:
    files: int
    source_bytes: int | None
    tasks: int
    estimate: Estimate | None
    """None where the source does not tell its size."""
    sampled_records: int = 0
    dropped_by_step: dict[str, int] = field(default_factory=dict)
    """Of those records. Duplicates are not looked for."""
    partitions: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Of those in the sample, the estimated documents and tokens."""


def make_forecast(context: BuildContext, listing: Listing, tokenizer_home: str) -> Forecast:
    """`tokenizer_home` is the folder into which the tokenizer was frozen."""
    tasks = list(listing.tasks)
    names = list(dict.fromkeys(piece.name for task in tasks for piece in task))
    files, size = len(names), listing.size
    if size is None:
        return Forecast(files, None, len(tasks), None)
    sampler = _Sampler(context, tokenizer_home)
    sizes = sampler.sizes(tasks)
    documents, tokens = np.sum(list(sizes.values()), axis=0).tolist()
    context.check_special_tokens(sampler.encoder.sample, names)
    limits = Budget.of(context.settings)
    share = min(1, limits.documents / documents, limits.tokens / tokens)
    work = (round(documents * share), round(tokens * share), math.ceil(len(tasks) * share))
    is_remote = is_object_url(context.output.location)
    partitions = {
        name: (math.ceil(a * share), math.ceil(b * share)) for name, (a, b) in sorted(sizes.items()) if name
    }
    return Forecast(
        files,
        size,
        len(tasks),
        estimate(*work, context.settings, context.dtype.name, context.fan_in, is_remote, partitions),
        sampler.records,
        dict(sorted(sampler.stats.dropped.items(), key=lambda each: _place_of(each[0]))),
        partitions,
    )


def estimate(
    documents: int,
    tokens: int,
    tasks: int,
    settings: Settings,
    dtype: str,
    fan_in: int,
    copies: bool,
    partitions: Mapping[str, tuple[int, int]] | None = None,
) -> Estimate:
    """`dtype` is the tokenizer's. `copies` is whether publishing does, or renames."""
    columns, row_bytes = columns_for(settings), settings.max_seq_len * np.dtype(dtype).itemsize
    rows = max(1, documents if settings.packing == "pad" else -(-tokens // settings.max_seq_len))
    dataset_bytes = rows * row_bytes
    for column in columns:
        if column.bit:
            dataset_bytes += rows * settings.max_seq_len // 8
        elif column.per != "token":
            dataset_bytes += (rows + documents) * np.dtype(column.dtype).itemsize
    cache_bytes = Part("", documents, tokens).size(part_dtype(columns, dtype).itemsize)
    parts = tasks * -(-cache_bytes // (tasks * part_file.PART_BYTES))
    rounds = count_rounds(parts, fan_in) if settings.shuffle or partitions else 0
    passes = rounds + bool(partitions)  # Each copies all the tokens.
    merging = min(passes, 2) * cache_bytes
    writing = min(passes, 1) * cache_bytes + (2 if copies else 1) * dataset_bytes
    own_rows = [max(1, rows * each // max(1, tokens)) for _, each in (partitions or {}).values()] or [rows]
    shards = sum(lay_out(each, row_bytes, settings).num_shards for each in own_rows)
    peak = cache_bytes + max(merging, writing)
    return Estimate(documents, tokens, shards, rounds, dataset_bytes, cache_bytes, peak)


class _Sampler:
    """It reads and encodes as Tokenize does, but counts a bad record as dropped."""

    def __init__(self, context: BuildContext, tokenizer_home: str) -> None:
        self._context, self.stats, self.records = context, StepStats(), 0
        self.encoder = context.kind.encoder(context.tokenizer, tokenizer_home)
        self._name_partition = None
        if partition_by := context.steps.partition_by:
            self._name_partition = functools.partial(partition_by.name_of, met=PartitionNames())

    def sizes(self, tasks: list[ReadTask]) -> dict[str, NDArray[np.float64]]:
        """By partition, the corpus's documents and tokens, from the starts of tasks all through it."""
        sizes: dict[str, NDArray[np.float64]] = collections.defaultdict(lambda: np.zeros(2))
        for stretch in self._stretches(tasks):
            # The largest of a stretch of tasks stands for it.
            weights = [sum(piece.size for piece in task) for task in stretch]
            size, texts, labels = self._read(stretch[weights.index(max(weights))])
            for name, measured in self._measure(texts, labels) if size and texts else ():
                sizes[name] += measured * sum(weights) / size
        tokens = sum(each[1] for each in sizes.values())
        if causes := self.stats.unknown_columns():
            raise SourceError(
                f"an expression or a template names a column that no record of a sample has: {causes[0]}"
            )
        if not tokens and self.stats.dropped:
            raise SourceError(
                f"nothing is left of a sample of {self.records:,} records:{self.stats.describe_drops()}"
            )
        if not tokens:
            raise SourceError("a sample of the corpus has no text; check the files and --text-column")
        return sizes

    def _stretches(self, tasks: list[ReadTask]) -> Iterator[list[ReadTask]]:
        """A file cannot stand for one whose path puts it in another partition."""
        steps = self._context.steps
        alike: dict[object, list[ReadTask]] = collections.defaultdict(list)
        if partition_by := steps.partition_by:
            for piece in itertools.chain.from_iterable(tasks):
                from_path = {
                    name: value
                    for name, value in steps.from_path(piece).items()
                    if name in partition_by.columns
                }
                if partition_by.is_decided_by(from_path):
                    alike[partition_by.name_of(from_path, 0)].append((piece,))
                else:
                    folder = posixpath.dirname(str(from_path.pop(FILE_COLUMN, "")))
                    alike[f"{folder} {from_path}"].append((piece,))
        groups = list(alike.values()) if 1 < len(alike) <= MAX_PARTITIONS else [tasks]
        for group in groups:
            step = -(-len(group) // -(-_SAMPLED_TASKS // len(groups)))
            yield from (group[first : first + step] for first in range(0, len(group), step))

    def _read(self, task: ReadTask) -> tuple[int, list[str], list[Fields]]:
        """Some bytes from the task's start, and the documents in them, with their labels."""
        context, batches, size, characters = self._context, list[TextBatch](), 0, 0
        settings = context.settings.model_copy(update={"on_error": "skip", "dedup": "none"})
        reader = TaskReader(task, context.steps, context.kind, settings, may_stop_early=True)
        while (
            not reader.is_at_end
            and reader.in_step[1] < _SAMPLED_BYTES
            and characters <= _MOST_SAMPLED_CHARACTERS
        ):
            batches.append(batch := reader.read())
            if reader.failure:
                raise reader.failure
            self.stats.add(batch.stats.steps)
            size, characters = (
                size + batch.source_bytes,
                characters + len(batch.entries) + sum(map(len, batch.texts)),
            )
        texts = [text for batch in batches for text in batch.texts]
        loss = reader.lost_file or (None if texts else reader.watch.loss())
        if loss and context.settings.on_error == "fail":
            raise loss
        self.records += reader.position
        records, size = reader.in_step if reader.in_step[1] >= _SAMPLED_BYTES else (reader.position, size)
        statuses = np.concatenate([batch.entries["status"] for batch in batches])[:records]
        count, labels = (
            np.count_nonzero(statuses == RecordStatus.STORED),
            [each for batch in batches for each in batch.labels],
        )
        return size, texts[:count], labels[:count]

    def _measure(self, texts: list[str], labels: list[Fields]) -> Iterator[tuple[str, NDArray[np.float64]]]:
        """By partition, the documents that would be stored and their tokens, by encoding a share of them."""
        context, characters = self._context, sum(map(len, texts))
        step = -(-characters // (_ENCODED_FOR_PARTITIONS if self._name_partition else _ENCODED_CHARACTERS))
        share = texts[::step]
        if not context.kind.keeps_whole:
            share = [text[:_ENCODED_CHARACTERS] for text in share]
        batch = TextBatch(np.zeros(len(share), ENTRY), np.empty(0, np.uint64), share, ReadStats(), 0)
        batch.labels = labels[::step]
        batch.encode(self.encoder, context.columns, self._name_partition)
        entries, drops = batch.entries[batch.entries["status"] == RecordStatus.STORED], batch.stats.steps
        if context.kind.fitting:
            (name, most), row = context.kind.fitting, context.settings.max_seq_len
            if too_long := int(np.count_nonzero(entries[name] > most)):
                drops.dropped[f"--max-seq-len {row}"] = too_long
            entries = entries[entries[name] <= most]
            entries["length"] = entries["length"].clip(max=row if context.kind.truncates else 2**32 - 1)
        drops.dropped = {step: count * len(texts) // len(share) for step, count in drops.dropped.items()}
        self.stats.add(drops)
        for name in batch.partitions if self._name_partition else [""]:
            own = entries[entries["partition"] == partition_id(name)] if name else entries
            documents = len(own) * len(texts) / len(share)
            tokens = int(own["length"].sum()) * characters / sum(map(len, share))
            yield name, np.array([documents, tokens + documents * context.markers])


def _place_of(step: str) -> int:
    flags = ("--transform", "--where", "--template", "--chat", "--fraction")
    return next((place for place, flag in enumerate(flags) if step.startswith(flag)), len(flags))
