"""Export whole documents as Megatron's PREFIX.bin and PREFIX.idx."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.exporting import (
    local_prefix,
    miscounted,
    require_concat,
    token_stream,
    total_of,
    written_together,
)
from shardmill.schemas.other_formats import MEGATRON_HEADER, MEGATRON_MAGIC_AND_VERSION

# It has no uint32. Every id fits int32, so the bytes are the same.
_TYPES = {"uint16": ("uint16", 8), "uint32": ("int32", 4)}


def export_megatron(dataset: Dataset, split: str, prefix: str, overwrite: bool) -> dict[str, Any]:
    """Each document is one sequence, with its BOS and EOS, in the stored order."""
    layout, (dtype, code) = total_of(dataset, split), _TYPES[dataset.manifest.dtype]
    require_concat(dataset)
    paths = [Path(f"{local_prefix(prefix)}.{suffix}") for suffix in ("bin", "idx")]
    with (
        written_together(paths, paths, overwrite) as partials,
        open(partials[0], "wb") as data,
        open(partials[1], "wb") as index,
    ):
        index.write(
            MEGATRON_HEADER.pack(*MEGATRON_MAGIC_AND_VERSION, code, layout.documents, layout.documents + 1)
        )
        writer = _Index(index, layout.documents, np.dtype(dtype).itemsize)
        total = 0
        for shard, tokens in token_stream(dataset, split):
            data.write(tokens.data)
            writer.add_bounds(total + shard.segment_starts()[shard.lists["doc_offsets"] == 0])
            total += len(tokens)
        writer.add_bounds(np.array([total]))
        if writer.bounds - 1 != layout.documents:
            raise miscounted(dataset)
    return {
        "bin": str(paths[0]),
        "idx": str(paths[1]),
        "files": list(map(str, paths)),
        "documents": layout.documents,
        "tokens": total,
        "dtype": dtype,
    }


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
        self._file.seek(MEGATRON_HEADER.size + offset)
        self._file.write(values.tobytes())
