"""`ShardLoader`: a `ShardStream` with worker processes, tensors and a device."""

import inspect
import os
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from shardmill.loader.batch import IGNORE_INDEX, Batch, Shift
from shardmill.loader.device import Device
from shardmill.loader.gather import BatchKeys
from shardmill.loader.order.options import BUFFER_SIZE, whole_number
from shardmill.loader.order.weights import WeightSchedule
from shardmill.loader.sources import Data
from shardmill.loader.stream import ShardStream
from shardmill.loader.workers import Workers

_NO_DATASET = (
    "In place of transformers' Trainer use shardmill.loader.ShardTrainer; in a DataLoader, use ShardDataset"
)


class ShardLoader(ShardStream):
    """`ShardStream`'s batches as torch tensors. It takes all of that class's options, and loads its states.

    Further options go to the `DataLoader` inside. This is no `DataLoader` itself, because accelerate
    rebuilds and re-shards those.
    """

    def __init__(
        self,
        data: Data,
        batch_size: int,
        *,
        num_workers: int = 0,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        split: str = "train",
        shuffle: bool | None = None,
        buffer_size: int = BUFFER_SIZE,
        seed: int = 0,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        endless: bool = False,
        weight_schedule: WeightSchedule | None = None,
        seq_len: int | None = None,
        isolate_documents: bool | None = None,
        shift: Shift = False,
        ignore_index: int = IGNORE_INDEX,
        flatten: bool = False,
        with_ids: bool = False,
        verify_checksums: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        storage_options: dict[str, Any] | None = None,
        **dataloader_options: Any,
    ) -> None:
        arguments = locals()
        self.num_workers = whole_number("num_workers", num_workers, 0)
        super().__init__(**{name: arguments[name] for name in inspect.signature(ShardStream).parameters})
        self._device = Device(device, pin_memory)
        self._workers = Workers(self._gatherer, self.num_workers, dataloader_options)

    def __len__(self) -> int:
        try:
            return super().__len__()
        except TypeError as error:  # All that a plain Trainer asks of an endless loader.
            raise TypeError(f"{error}. {_NO_DATASET}") from None

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"a ShardLoader gives batches, and has no rows to index. {_NO_DATASET}")

    def _batches(self, keys: Iterator[BatchKeys]) -> Iterator[Batch]:
        # Without workers, the DataLoader's bookkeeping would take as long as the gathering.
        gathered = self._workers.gather(keys) if self.num_workers else self._gatherer.gather(keys)
        return self._device.deliver(map(self.collator.collate, gathered))
