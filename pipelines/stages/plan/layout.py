"""How many shards a split gets."""

from dataclasses import dataclass

from shardmill.schemas.errors import ConfigError
from shardmill.schemas.quantities import format_size, plural
from shardmill.schemas.settings import MAX_SHARD_BYTES, Settings

TARGET_SHARD_BYTES = 128_000_000
MIN_SHARD_BYTES = 1_000_000


@dataclass(frozen=True)
class ShardLayout:
    """How a split's rows fall into files."""

    rows: int
    num_shards: int

    @property
    def rows_per_shard(self) -> int:
        return self.rows // self.num_shards

    def files(self, folder: str) -> list[tuple[str, int]]:
        """Each file's path and rows."""
        width = max(5, len(str(self.num_shards - 1)))  # So that the names sort in order.
        files = [
            (f"{folder}/shard-{number:0{width}d}-of-{self.num_shards:05d}.arrow", self.rows_per_shard)
            for number in range(self.num_shards)
        ]
        tail = self.rows % self.num_shards
        return [*files, (f"{folder}/tail.arrow", tail)] if tail else files


def lay_out(rows: int, row_bytes: int, settings: Settings) -> ShardLayout:
    if settings.num_shards:
        if settings.num_shards > rows and not settings.partition_by:  # A small partition is ordinary.
            raise ConfigError(
                f"the corpus fills only {plural(rows, 'row')} of {settings.max_seq_len:,} tokens, "
                f"too few for {settings.num_shards:,} shards; lower --num-shards, or leave it out"
            )
        shards = min(settings.num_shards, rows)
    elif settings.shard_size:
        shards = -(-rows // (settings.shard_size // row_bytes))
        shards = rows // (rows // shards)  # As many as fit, so that the tail is smaller than a shard.
    else:
        # Each loader worker wants files of its own, so a modest corpus gets smaller shards, not fewer.
        most = max(1, rows // -(-MIN_SHARD_BYTES // row_bytes))
        wanted = 64 * max(1, round(rows * row_bytes / TARGET_SHARD_BYTES / 64))
        shards = min(wanted, most // 64 * 64) or 1 << most.bit_length() - 1
        shards = _with_small_tail(rows, shards, TARGET_SHARD_BYTES // row_bytes)
    largest = max(rows // shards, rows % shards) * row_bytes
    if largest > MAX_SHARD_BYTES:
        raise ConfigError(
            f"with {plural(shards, 'shard')} a file would hold {format_size(largest)} of ids, "
            f"and the limit is {format_size(MAX_SHARD_BYTES)}; leave out --num-shards, or give --shard-size"
        )
    return ShardLayout(rows, shards)


def _with_small_tail(rows: int, shards: int, most_rows: int) -> int:
    """A count near `shards` that leaves at most `most_rows` over, or no more than a shard has.

    The tail can have a row for each shard, and every machine reads it.
    """
    nearby = (shards + sign * step for step in range(0, shards // 4 + 1, 64) for sign in (1, -1))
    fitting = (count for count in nearby if rows % count <= max(most_rows, rows // count) and count <= rows)
    return next(fitting, rows // (rows // shards))
