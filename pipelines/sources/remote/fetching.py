"""URLs, and the settings for reading them. It imports no HTTP library, so local builds need not either."""

import os
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote, urlsplit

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


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def path_of(url: str) -> str:
    return unquote(urlsplit(url).path)


def without_secrets(location: str) -> str:
    """A URL without its password and its query, which may be a signature. A path stays as it is."""
    if "://" not in location:
        return location
    parts = urlsplit(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def absolute(location: str) -> str:
    """A path or URL as it may be recorded."""
    return without_secrets(location) if "://" in location else os.path.abspath(os.path.expanduser(location))
