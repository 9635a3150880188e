"""`ShardLoader`: a `ShardStream` with worker processes, tensors and a device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from shardmill.loader.batch import Batch
from shardmill.loader.device import Device
from shardmill.loader.gather import BatchKeys
from shardmill.loader.options import StreamOptions
from shardmill.loader.order.options import whole_number
from shardmill.loader.stream import ShardStream
from shardmill.loader.workers import DataLoaderOptions, Workers
from shardmill.schemas.signature import takes

_NO_DATASET = (
    "In place of transformers' Trainer use shardmill.loader.ShardTrainer; in a DataLoader, use ShardDataset"
)


@dataclass(kw_only=True, repr=False)
class LoaderOptions(DataLoaderOptions, StreamOptions):
    num_workers: int = 0
    device: torch.device | str | int | None = None
    pin_memory: bool = False


class ShardLoader(ShardStream):
    """`ShardStream`'s batches as torch tensors. It takes all of that class's options, and loads its states.

    Further options go to the `DataLoader` inside. This is no `DataLoader` itself, because accelerate
    rebuilds and re-shards those.
    """

    @takes(LoaderOptions)
    def __init__(self, options: LoaderOptions, /, **dataloader_options: Any) -> None:
        self.num_workers = whole_number("num_workers", options.num_workers, 0)
        self._open(options)
        self._device = Device(options.device, options.pin_memory)
        self._workers = Workers(
            self._gatherer, self.num_workers, options.for_dataloader() | dataloader_options
        )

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
