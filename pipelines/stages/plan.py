"""Plan: decide the shards, and which stretch of the shuffled token stream each writer takes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.stages.corpus import files_without_text
from shardmill.pipelines.stages.count import Tally
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import Tokenized
from shardmill.pipelines.storage import fingerprint_of
from shardmill.schemas.config import MAX_SHARD_BYTES, Settings
from shardmill.schemas.errors import ConfigError, ShardmillError, SourceError
from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.manifest import FORMAT_VERSION
from shardmill.schemas.quantities import format_size, plural

TARGET_SHARD_BYTES = 128_000_000
MIN_SHARD_BYTES = 1_000_000
WRITER_TOKENS = 2**24


@dataclass(frozen=True)
class Layout:
    """How a split's rows fall into files."""

    rows: int
    num_shards: int

    @property
    def rows_per_shard(self) -> int:
        return self.rows // self.num_shards

    def files(self, split: str) -> list[tuple[str, int]]:
        """Each file's path and rows."""
        files = [
            (f"{split}/shard-{number:05d}-of-{self.num_shards:05d}.arrow", self.rows_per_shard)
            for number in range(self.num_shards)
        ]
        tail = self.rows % self.num_shards
        return [*files, (f"{split}/tail.arrow", tail)] if tail else files


@dataclass(frozen=True)
class WriteTask:
    """Consecutive files. They hold `tokens` tokens of `buckets`, from the `skip`th on."""

    split: str
    files: tuple[tuple[str, int], ...]
    buckets: tuple[int, ...]
    skip: int
    tokens: int
    fingerprint: str
    total_rows: int


@dataclass(frozen=True)
class Plan:
    tally: Tally
    fingerprint: str
    layouts: dict[str, Layout]
    tasks: list[WriteTask]


def lay_out(rows: int, row_bytes: int, settings: Settings) -> Layout:
    if settings.num_shards:
        if settings.num_shards > rows:
            raise ConfigError(
                f"the corpus fills only {plural(rows, 'row')} of {settings.max_seq_len:,} tokens, "
                f"too few for {settings.num_shards:,} shards; lower --num-shards, or leave it out"
            )
        shards = settings.num_shards
    elif settings.shard_size:
        shards = -(-rows // (settings.shard_size // row_bytes))
        shards = rows // (rows // shards)  # As many as fit, so that the tail is smaller than a shard.
    else:
        # Each loader worker wants files of its own, so a modest corpus gets smaller shards, not fewer.
        most = max(1, rows // -(-MIN_SHARD_BYTES // row_bytes))
        wanted = 64 * max(1, round(rows * row_bytes / TARGET_SHARD_BYTES / 64))
        shards = min(wanted, most // 64 * 64) or 1 << most.bit_length() - 1
    largest = max(rows // shards, rows % shards) * row_bytes
    if largest > MAX_SHARD_BYTES:
        raise ConfigError(
            f"with {plural(shards, 'shard')} a file would hold {format_size(largest)} of ids, "
            f"and the limit is {format_size(MAX_SHARD_BYTES)}; leave out --num-shards, or give --shard-size"
        )
    return Layout(rows, shards)


def make_plan(recipe: Recipe, tally: Tally, tasks: list[Tokenized]) -> Plan:
    settings = recipe.settings
    if not tally.fates[Fate.STORED]:
        raise _nothing_to_train_on(settings, tally, tasks)
    row_bytes = settings.max_seq_len * recipe.dtype.itemsize
    layouts = {
        split: lay_out(
            -(-tokens.total() // settings.max_seq_len),
            row_bytes,
            settings if split == "train" else settings.model_copy(update={"num_shards": None}),
        )
        for split, tokens in tally.bucket_tokens.items()
        if tokens
    }
    # Defaults are left out, so that a setting added later changes no fingerprint.
    shape = settings.model_dump(exclude_defaults=True)
    shards = [layout.num_shards for layout in layouts.values()]
    fingerprint = fingerprint_of(
        [FORMAT_VERSION, shape, recipe.tokenizer.identity.fingerprint, shards, tally.digest]
    )
    total_rows = sum(layout.rows for layout in layouts.values())
    writers = [
        WriteTask(split, *stretch, fingerprint, total_rows)
        for split, layout in layouts.items()
        for stretch in _stretches(settings, tally.bucket_tokens[split], layout.files(split))
    ]
    return Plan(tally, fingerprint, layouts, writers)


def _nothing_to_train_on(settings: Settings, tally: Tally, tasks: list[Tokenized]) -> ShardmillError:
    if held_out := tally.fates[Fate.VALIDATION]:
        return ConfigError(
            f"the corpus has only {plural(held_out, 'distinct document')}, so --val-size {settings.val_size} "
            "leaves none to train on; lower it"
        )
    if settings.max_tokens and any(part.tokens for task in tasks for part in task.parts):
        return ConfigError(f"the first document alone exceeds --max-tokens {settings.max_tokens}; raise it")
    for cause in files_without_text(tasks):
        return SourceError(f"no document has any text.\n{cause}; set --text-column to one of them")
    fates = "".join(f", {count:,} {fate.name.lower()}" for fate, count in tally.fates.items())
    return SourceError(
        f"no document has any text: {plural(tally.fates.total(), 'record')} read{fates}; "
        "check the files and --text-column"
    )


def _stretches(
    settings: Settings, bucket_tokens: Mapping[int, int], files: list[tuple[str, int]]
) -> Iterator[tuple[tuple[tuple[str, int], ...], tuple[int, ...], int, int]]:
    """The `files`, `buckets`, `skip` and `tokens` of each of a split's writers."""
    buckets = np.array(sorted(bucket_tokens), np.uint64)
    if settings.shuffle:
        buckets = buckets[np.argsort(mix(buckets ^ derive_key("buckets", settings.seed)))]
    bounds = np.cumsum([0, *(bucket_tokens[bucket] for bucket in buckets.tolist())])
    files_per_task = max(1, WRITER_TOKENS // (files[0][1] * settings.max_seq_len))
    start = 0
    for number in range(0, len(files), files_per_task):
        group = tuple(files[number : number + files_per_task])
        stop = min(start + sum(rows for _, rows in group) * settings.max_seq_len, int(bounds[-1]))
        first, last = bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)
        mine = tuple(buckets[first:last].tolist())
        yield group, mine, start - int(bounds[first]), stop - start
        start = stop
