"""What the export formats share: a split as one stream of tokens, and files that appear together."""

import contextlib
import os
import shlex
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.overview import totals
from shardmill.schemas.errors import ConfigError, DatasetError
from shardmill.schemas.shard import Shard
from shardmill.schemas.splits import Split


def token_stream(dataset: Dataset, split: str) -> Iterator[tuple[Shard, NDArray[Any]]]:
    """Each shard, and its tokens without padding, one partition after another."""
    for layout in dataset.splits_named(split).values():
        total = 0
        for file in layout.files:
            shard = dataset.shard(file)
            filled = int(shard.filled.sum())  # Only the split's last row has padding.
            if (total := total + filled) > layout.tokens:
                break
            yield shard, shard.input_ids.reshape(-1)[:filled]
        if total != layout.tokens:
            raise miscounted(dataset)


def total_of(dataset: Dataset, split: str) -> Split:
    dataset.splits_named(split)  # It raises if there is none.
    return totals(dataset.manifest)[split]


def miscounted(dataset: Dataset) -> DatasetError:
    return DatasetError(f"{dataset.location} does not hold what its manifest counts; run `shardmill verify`")


def require_concat(dataset: Dataset) -> None:
    if dataset.manifest.settings.has_masks:
        raise ConfigError(
            f"{dataset.location} has loss masks, which this format cannot hold, so the prompts would be "
            "trained on; use --format datasets"
        )
    packing = dataset.manifest.settings.packing
    if packing != "concat":
        raise ConfigError(
            f"{dataset.location} is packed by {packing}, and only concat keeps whole documents in order. "
            f"Repack it first: shardmill build {shlex.quote(dataset.location)} --packing concat --out NEW"
        )


def local_prefix(prefix: str) -> str:
    if "://" in prefix or os.path.basename(prefix) in ("", ".", ".."):
        raise ConfigError("--out is the start of local files' names, such as data/train")
    return os.path.expanduser(prefix)


@contextlib.contextmanager
def written_together(
    paths: Sequence[Path], replaced: Sequence[Path], overwrite: bool
) -> Iterator[list[Path]]:
    """Gives a temporary file for each of `paths`. The `replaced` files go before any new one appears."""
    for path in replaced:
        if os.path.lexists(path) and not overwrite:
            raise ConfigError(f"{path} exists; pass --overwrite to replace it, or choose another --out")
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    partials = [path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial") for path in paths]
    try:
        yield partials
        for partial in partials:
            with open(partial, "rb") as file:
                os.fsync(file.fileno())
        for path in reversed(replaced):
            path.unlink(missing_ok=True)
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
    finally:
        for partial in partials:
            partial.unlink(missing_ok=True)
