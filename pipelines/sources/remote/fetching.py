"""The settings for reading remote files. It imports no HTTP library, so local builds need not either."""

from dataclasses import dataclass
from typing import Self

from shardmill.schemas.config import DataConfig


@dataclass(frozen=True)
class Fetching:
    """How remote files are read. None of it changes the result."""

    block_size: int
    prefetch_blocks: int
    read_timeout: float
    retries: int

    @classmethod
    def of(cls, config: DataConfig) -> Self:
        return cls(config.block_size, config.prefetch_blocks, config.read_timeout, config.retries)


DEFAULT_FETCHING = Fetching.of(DataConfig())
