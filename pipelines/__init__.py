"""Build shards from a corpus. Names load on first use, so that the base install can run the command line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardmill.pipelines.beam_transforms import BuildShards, WriteShards
    from shardmill.pipelines.build import BuildResult, build_shards
    from shardmill.pipelines.sources.base import TextSource
    from shardmill.pipelines.sources.hub.source import HFStreamTextSource
    from shardmill.pipelines.sources.paths import LocalLineTextSource
    from shardmill.pipelines.sources.registry import (
        SOURCE_REGISTRY,
        build_text_source,
        source_fingerprint_from_config,
    )

__all__ = [
    "SOURCE_REGISTRY",
    "BuildResult",
    "BuildShards",
    "HFStreamTextSource",
    "LocalLineTextSource",
    "TextSource",
    "WriteShards",
    "build_shards",
    "build_text_source",
    "source_fingerprint_from_config",
]

_MODULES = {
    "BuildResult": "build",
    "BuildShards": "beam_transforms",
    "WriteShards": "beam_transforms",
    "HFStreamTextSource": "sources.hub.source",
    "source_fingerprint_from_config": "sources.registry",
    "build_shards": "build",
    "TextSource": "sources.base",
    "LocalLineTextSource": "sources.paths",
    "SOURCE_REGISTRY": "sources.registry",
    "build_text_source": "sources.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
