"""Random access to a dataset's rows, in NumPy."""

import operator
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.shard import Shard
from shardmill.schemas.arrow import shard_schema
from shardmill.schemas.errors import DatasetError
from shardmill.schemas.manifest import Manifest

MAX_OPEN_SHARDS = 256


class Rows(NamedTuple):
    """Rows as they are stored, and so as they cross between processes."""

    input_ids: NDArray[np.unsignedinteger]
    filled: NDArray[np.int64]
    """Each row's tokens, padding aside."""


class ShardReader:
    """The rows of one split, in their stored order: the shards by number, then the tail.

    `reader[i]` is a dict of the row's four columns, as read-only arrays that stay valid for good.
    """

    def __init__(self, data: str | os.PathLike[str], split: str = "train") -> None:
        self.folder = Path(data).expanduser().absolute()
        self.manifest = Manifest.read(self.folder)
        if split not in self.manifest.splits:
            raise DatasetError(f"{data} has no split {split!r}; it has {', '.join(self.manifest.splits)}")
        self.split = self.manifest.splits[split]
        self.max_seq_len = self.manifest.settings.max_seq_len
        # Better now than days into the epoch.
        for file in self.split.files:
            file.check_size(self.folder)
        self._open: dict[int, Shard] = {}

    def __len__(self) -> int:
        return self.split.rows

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no row {index:,}; the split has {len(self):,}")
        shard, row = self._locate(operator.index(index) % len(self))
        columns = [shard.input_ids[row], *shard.segments(row)]
        return dict(zip(("input_ids", "doc_lengths", "doc_ids", "doc_offsets"), columns, strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}}  # Pickling a map would copy the file.

    def gather(self, indices: list[int]) -> Rows:
        """A copy of these rows. No indices give one row of padding, so that a rank always has a batch."""
        if not indices:
            padding = np.full((1, self.max_seq_len), self.manifest.tokenizer.pad_id, self.manifest.dtype)
            return Rows(padding, np.zeros(1, np.int64))
        input_ids = np.empty((len(indices), self.max_seq_len), self.manifest.dtype)
        filled = np.empty(len(indices), np.int64)
        for at, index in enumerate(indices):
            shard, row = self._locate(index)
            input_ids[at], filled[at] = shard.input_ids[row], shard.filled[row]
        return Rows(input_ids, filled)

    def _locate(self, index: int) -> tuple[Shard, int]:
        number = min(index // self.split.rows_per_shard, self.split.num_shards)
        return self._open.get(number) or self._map(number), index - number * self.split.rows_per_shard

    def _map(self, number: int) -> Shard:
        file = self.split.files[number]
        schema = shard_schema(self.manifest.dtype, self.max_seq_len, self.manifest.fingerprint, file.path)
        shard = self._open[number] = Shard(self.folder, file, schema)
        for oldest in list(self._open)[:-MAX_OPEN_SHARDS]:
            self._open.pop(oldest, None)
        return shard
