"""Export whole documents as Megatron's PREFIX.bin and PREFIX.idx."""

import contextlib
import os
import struct
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.schemas.errors import ConfigError, DatasetError

# The magic, the version, the code of the ids' type, the sequences, and the documents' bounds. Then come
# each sequence's int32 length, its int64 byte in the .bin, and the int64 sequence at each bound.
_HEADER = struct.Struct("<9sQBQQ")
# It has no uint32. Every id fits int32, so the bytes are the same.
_TYPES = {"uint16": ("uint16", 8), "uint32": ("int32", 4)}


def export_megatron(dataset: Dataset, split: str, prefix: str, overwrite: bool) -> dict[str, Any]:
    """Each document is one sequence, with its BOS and EOS, in the stored order."""
    layout, (dtype, code) = dataset.split(split), _TYPES[dataset.manifest.dtype]
    _require_concat(dataset)
    if "://" in prefix or os.path.basename(prefix) in ("", ".", ".."):
        raise ConfigError("--out is the start of two local files' names, such as data/arxiv")
    paths = [Path(os.path.expanduser(f"{prefix}.{suffix}")) for suffix in ("bin", "idx")]
    for path in paths:
        if os.path.lexists(path) and not overwrite:
            raise ConfigError(f"{path} exists; pass --overwrite to replace it, or choose another --out")

    with _written_together(paths) as (tokens, index):
        index.write(_HEADER.pack(b"MMIDIDX\0\0", 1, code, layout.documents, layout.documents + 1))
        writer = _Index(index, layout.documents, np.dtype(dtype).itemsize)
        total = 0
        for file in layout.files:
            shard = dataset.shard(file)
            filled = int(shard.filled.sum())  # Only the split's last row has padding.
            tokens.write(shard.input_ids.reshape(-1)[:filled].data)
            _, _, offsets = shard.columns
            writer.add_bounds(total + shard.segment_starts()[offsets == 0])
            total += filled
        writer.add_bounds(np.array([total]))
        if (writer.bounds - 1, total) != (layout.documents, layout.tokens):
            raise DatasetError(
                f"{dataset.location} does not hold what its manifest counts; run `shardmill verify`"
            )
    return {
        "bin": str(paths[0]),
        "idx": str(paths[1]),
        "documents": layout.documents,
        "tokens": total,
        "dtype": dtype,
    }


def _require_concat(dataset: Dataset) -> None:
    if dataset.manifest.has_masks:
        raise ConfigError(
            f"{dataset.location} has loss masks, which this format cannot hold, so the prompts would be "
            "trained on; read it with shardmill.loader, or with `datasets`"
        )
    packing = dataset.manifest.settings.packing
    if packing != "concat":
        cache = dataset.build_info().get("cache", "that build's cache")
        raise ConfigError(
            f"{dataset.location} is packed by {packing}, and only concat keeps whole documents in order. "
            f"Run its build again with `--packing concat`, another --out, and --cache-dir set to {cache}; "
            "the tokens come from there, so nothing is tokenized again"
        )


class _Index:
    """Fills the three arrays side by side, so that none is held in memory."""

    def __init__(self, file: BinaryIO, documents: int, itemsize: int) -> None:
        self._file, self._documents, self._itemsize = file, documents, itemsize
        self._last: NDArray[np.int64] = np.empty(0, np.int64)
        self.bounds = 0

    def add_bounds(self, positions: NDArray[np.int64]) -> None:
        """The tokens at which the next documents start, and at last where the last one ends."""
        known = np.concatenate([self._last, positions])
        first = self.bounds - len(self._last)
        self._put(4 * first, np.diff(known).astype("<i4"))
        self._put(4 * self._documents + 8 * first, (known[:-1] * self._itemsize).astype("<i8"))
        self._put(
            12 * self._documents + 8 * self.bounds, self.bounds + np.arange(len(positions), dtype="<i8")
        )
        self._last, self.bounds = known[-1:], self.bounds + len(positions)

    def _put(self, offset: int, values: NDArray[Any]) -> None:
        self._file.seek(_HEADER.size + offset)
        self._file.write(values.tobytes())


@contextlib.contextmanager
def _written_together(paths: list[Path]) -> Iterator[list[BinaryIO]]:
    """The old index goes first and the new one comes last, so that none lies beside other tokens."""
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    partials = [path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial") for path in paths]
    with contextlib.ExitStack() as stack:
        for partial in partials:
            stack.callback(partial.unlink, missing_ok=True)
        files: list[BinaryIO] = [stack.enter_context(open(partial, "wb")) for partial in partials]
        yield files
        for file in files:
            file.flush()
            os.fsync(file.fileno())
        paths[-1].unlink(missing_ok=True)
        for partial, path in zip(partials, paths, strict=True):
            partial.replace(path)
