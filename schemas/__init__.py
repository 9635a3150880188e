"""What the builder and the loader agree on: settings, the manifest and errors."""

from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import (
    BuildError,
    ConfigError,
    DatasetError,
    ShardmillError,
    SourceError,
    TokenizerError,
)
from shardmill.schemas.manifest import Manifest

__all__ = [
    "BuildError",
    "ConfigError",
    "DataConfig",
    "DatasetError",
    "Manifest",
    "ShardmillError",
    "SourceError",
    "TokenizerError",
]
