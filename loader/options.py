"""The arguments that `ShardLoader` and `ShardDataset` share, checked and with their defaults decided."""

import numbers
import os
from dataclasses import dataclass
from typing import Self

import torch.distributed

from shardmill.loader.order import Order
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.manifest import Split


def whole_number(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number from {minimum} up, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class Options:
    shuffle: bool
    drop_last: bool
    buffer_size: int
    seed: int
    rank: int
    world_size: int

    @classmethod
    def decide(
        cls,
        split: str,
        shuffle: bool | None,
        drop_last: bool | None,
        buffer_size: int,
        seed: int,
        rank: int | None,
        world_size: int | None,
    ) -> Self:
        return cls(
            split == "train" if shuffle is None else bool(shuffle),
            split == "train" if drop_last is None else bool(drop_last),
            whole_number("buffer_size", buffer_size, 1),
            whole_number("seed", seed, 0),
            *_rank_and_world_size(rank, world_size),
        )

    def order(self, split: Split, run: int, num_workers: int, lanes: int | None = None) -> Order:
        """The order of a new run: a lane for each worker, as far as each lane can hold a run."""
        most = max(1, split.rows // run)
        if lanes is None:
            lanes = min(self.world_size * max(1, num_workers), most)
        elif whole_number("lanes", lanes, 1) > most:
            raise ConfigError(
                f"{split.rows:,} rows are too few for {lanes:,} lanes of batches of {run:,}; "
                f"give at most lanes={most}"
            )
        layout = (split.rows, split.num_shards, split.rows_per_shard)
        return Order(*layout, int(lanes), run, self.shuffle, self.buffer_size, self.seed)


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        world_size = int(os.environ.get("WORLD_SIZE") or 1)
        if world_size > 1 and not os.environ.get("RANK"):
            raise ConfigError(
                f"WORLD_SIZE is {world_size} but RANK is not set, so every process would get the same rows; "
                "initialize torch.distributed first, or pass rank and world_size"
            )
        rank = int(os.environ.get("RANK") or 0)
    elif world_size == 1 and rank is None:
        rank = 0
    elif rank is None or world_size is None:
        raise ConfigError("pass rank and world_size together, both from the data-parallel group")
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise ConfigError(f"rank is {rank}, but must be below world_size, which is {world_size}")
    return rank, world_size
