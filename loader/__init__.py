"""Read shards. Names load on first use, so that `ShardReader` works without torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardmill.loader.dataset import ShardDataset
    from shardmill.loader.loader import ShardLoader
    from shardmill.loader.reader import ShardReader

__all__ = ["ShardDataset", "ShardLoader", "ShardReader"]

_MODULES = {"ShardDataset": "dataset", "ShardLoader": "loader", "ShardReader": "reader"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(f"{name} needs PyTorch: pip install torch", name="torch") from None
