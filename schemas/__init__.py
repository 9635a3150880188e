"""What the builder and the loader agree on: settings, presets, the manifest and errors."""

from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import (
    BuildError,
    ConfigError,
    DatasetError,
    JobLeftRunningError,
    ShardmillError,
    SourceError,
    StateError,
    TokenizerError,
)
from shardmill.schemas.manifest import Manifest
from shardmill.schemas.presets import (
    C4_PRESET,
    REDPAJAMA_PRESETS,
    THEPILE_PRESET,
    DatasetPreset,
    apply_to_config,
    list_presets,
    resolve_preset,
)

__all__ = [
    "C4_PRESET",
    "REDPAJAMA_PRESETS",
    "THEPILE_PRESET",
    "BuildError",
    "ConfigError",
    "DataConfig",
    "DatasetError",
    "DatasetPreset",
    "JobLeftRunningError",
    "Manifest",
    "ShardmillError",
    "SourceError",
    "StateError",
    "TokenizerError",
    "apply_to_config",
    "list_presets",
    "resolve_preset",
]
