"""The arguments that `ShardLoader` and `ShardDataset` share, checked and with their defaults decided."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from shardmill.loader.order.state import Identity, State
from shardmill.loader.reader import ShardReader
from shardmill.schemas.errors import ConfigError

BUFFER_SIZE = 16_384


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

    def lanes(self, rows: int | None, run: int, num_workers: int, asked: int | None = None) -> int:
        """The lanes of a new run: one for each worker, as far as each can hold a run of the `rows`."""
        lanes = self.world_size * max(1, num_workers) if asked is None else whole_number("lanes", asked, 1)
        most = lanes if rows is None else max(1, rows // run)
        if asked is not None and lanes > most:
            raise ConfigError(
                f"{rows:,} rows are too few for {lanes:,} lanes of batches of {run:,}; "
                f"give at most lanes={most}"
            )
        return min(lanes, most)

    def new_state(
        self, split: str, readers: Sequence[ShardReader], weights: list[float], lanes: int, run: int
    ) -> State:
        return State(
            version=1,
            split=split,
            shuffle=self.shuffle,
            buffer_size=self.buffer_size,
            seed=self.seed,
            lanes=lanes,
            run=run,
            epoch=0,
            position=0,
            sources=[Identity.of(reader) for reader in readers],
            weights=weights,
            offsets=[[] for _ in weights],
        )


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        import torch.distributed  # Only here, since `shardmill trace` does without torch.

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
