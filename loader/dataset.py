"""`ShardDataset`: rows for anybody's `DataLoader`."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.loader.batch import Batch, widen
from shardmill.loader.options import Options, whole_number
from shardmill.loader.order import Share
from shardmill.loader.reader import ShardReader
from shardmill.schemas.errors import ConfigError


class ShardDataset(IterableDataset[Batch]):
    """This rank's rows. Each `DataLoader` worker reads its own files, and every rank makes equal steps.

    `drop_last` leaves out the fewer than `world_size` rows that do not divide among the ranks. Without
    it, the ranks that lack a last row get a fully masked one. A new order needs `set_epoch`.
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        *,
        split: str = "train",
        shuffle: bool | None = None,
        buffer_size: int = 16_384,
        seed: int = 0,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._options = options = Options.decide(
            split, shuffle, drop_last, buffer_size, seed, rank, world_size
        )
        self.reader = ShardReader(data, split)
        rows = len(self.reader)
        stop = rows - rows % options.world_size if options.drop_last else rows
        if not stop:
            raise ConfigError(
                f"{rows:,} rows are too few for {options.world_size} ranks; "
                "pass drop_last=False, or use more data"
            )
        self._share = Share(options.rank, options.world_size, 1, 0, stop)
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._epoch.share_memory_()  # A plain copy's tensor is private. A worker's is shared already.

    def __len__(self) -> int:
        return len(self._share)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(whole_number("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        order = self._options.order(self.reader.split, 1, workers)
        batches = self._share.batches(order, int(self._epoch), range(number, len(self), workers))
        return ({name: rows[0] for name, rows in widen(self.reader.gather(row)).items()} for row in batches)
