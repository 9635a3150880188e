"""Plan: decide the shards, and which stretch of the shuffled token stream each writer takes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.pipelines.stages.corpus import files_without_text
from shardmill.pipelines.stages.count import Tally
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import Tokenized
from shardmill.pipelines.storage import fingerprint_of
from shardmill.schemas.config import MAX_SHARD_BYTES, Settings
from shardmill.schemas.errors import ConfigError, SourceError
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
    layout: Layout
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
    tokens = tally.bucket_tokens.total()
    if not tokens:
        for cause in files_without_text(tasks):
            raise SourceError(f"no document has any text.\n{cause}; set --text-column to one of them")
        raise SourceError(
            f"no document has any text: {plural(tally.fates.total(), 'record')} read, all empty; "
            "check the files and --text-column"
        )
    layout = lay_out(
        -(-tokens // settings.max_seq_len), settings.max_seq_len * recipe.dtype.itemsize, settings
    )
    # Defaults are left out, so that a setting added later changes no fingerprint.
    shape = settings.model_dump(exclude_defaults=True)
    fingerprint = fingerprint_of(
        [FORMAT_VERSION, shape, recipe.tokenizer.identity.fingerprint, layout.num_shards, tally.digest]
    )
    writers = list(_write_tasks(settings, tally, layout, fingerprint))
    return Plan(tally, fingerprint, layout, writers)


def _write_tasks(settings: Settings, tally: Tally, layout: Layout, fingerprint: str) -> Iterator[WriteTask]:
    buckets = np.array(sorted(tally.bucket_tokens), np.uint64)
    if settings.shuffle:
        buckets = buckets[np.argsort(mix(buckets ^ derive_key("buckets", settings.seed)))]
    bounds = np.cumsum([0, *(tally.bucket_tokens[bucket] for bucket in buckets.tolist())])
    files = layout.files("train")
    files_per_task = max(1, WRITER_TOKENS // (layout.rows_per_shard * settings.max_seq_len))
    start = 0
    for number in range(0, len(files), files_per_task):
        group = tuple(files[number : number + files_per_task])
        stop = min(start + sum(rows for _, rows in group) * settings.max_seq_len, int(bounds[-1]))
        first, last = bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)
        mine = tuple(buckets[first:last].tolist())
        yield WriteTask(group, mine, start - int(bounds[first]), stop - start, fingerprint, layout.rows)
        start = stop
