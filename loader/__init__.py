"""Read shards. Names load on first use, so that `ShardReader` and `ShardStream` work without torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardmill.loader.dataset import ShardDataset
    from shardmill.loader.loader import ShardLoader
    from shardmill.loader.reader import ShardReader
    from shardmill.loader.recipe.preview import (
        PlannedSource,
        RecipePlan,
        SourceEpoch,
        first_epoch,
        plan_recipe,
    )
    from shardmill.loader.store.folder import Folder, open_folder
    from shardmill.loader.stream import ShardStream
    from shardmill.loader.trace import trace_step
    from shardmill.loader.trainers.huggingface import ShardTrainer as ShardTrainer
    from shardmill.loader.trainers.lightning import StreamingTextDataModule as StreamingTextDataModule

# The trainers' classes are left out, so that `import *` needs none of their frameworks.
__all__ = [
    "Folder",
    "PlannedSource",
    "RecipePlan",
    "ShardDataset",
    "ShardLoader",
    "ShardReader",
    "ShardStream",
    "SourceEpoch",
    "first_epoch",
    "open_folder",
    "plan_recipe",
    "trace_step",
]

_MODULES = {
    "Folder": "store.folder",
    "open_folder": "store.folder",
    "PlannedSource": "recipe.preview",
    "RecipePlan": "recipe.preview",
    "SourceEpoch": "recipe.preview",
    "first_epoch": "recipe.preview",
    "plan_recipe": "recipe.preview",
    "trace_step": "trace",
    "ShardDataset": "dataset",
    "ShardLoader": "loader",
    "ShardReader": "reader",
    "ShardStream": "stream",
    "ShardTrainer": "trainers.huggingface",
    "StreamingTextDataModule": "trainers.lightning",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "lightning"):
            raise
        raise ModuleNotFoundError(
            f"{name} needs {error.name}: pip install {error.name}", name=error.name
        ) from None
