"""From a configuration to its source."""

from collections.abc import Callable

from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.local import LocalLineTextSource, demo_source
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import ConfigError


def _local(config: DataConfig) -> FileSource:
    if not config.data_files:
        raise ConfigError("there is nothing to read; give files, folders or globs (data_files), or `demo`")
    return LocalLineTextSource(config.data_files, config.text_column, config.text_unit)


SOURCE_REGISTRY: dict[str, Callable[[DataConfig], FileSource]] = {
    "local": _local,
    "demo": lambda config: demo_source(),
}


def source_kind(config: DataConfig) -> str:
    return config.data_source or "local"


def build_text_source(config: DataConfig) -> FileSource:
    """The corpus that `config` names."""
    kind = source_kind(config)
    if kind not in SOURCE_REGISTRY:
        raise ConfigError(f"there is no data_source {kind!r}; there are {', '.join(SOURCE_REGISTRY)}")
    return SOURCE_REGISTRY[kind](config)
