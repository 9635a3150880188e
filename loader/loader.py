"""`ShardLoader`: batches in one global order."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from shardmill.loader.batch import Batch, widen
from shardmill.loader.options import Options, whole_number
from shardmill.loader.order import Share
from shardmill.loader.reader import Rows, ShardReader
from shardmill.schemas.errors import ConfigError

_REFUSED_OPTIONS = ("sampler", "batch_sampler", "collate_fn")


class ShardLoader:
    """This rank's batches: int64 `input_ids`, `attention_mask` and `labels`.

    On `train`, iterating goes on from the current position, and only reaching the end or `set_epoch`
    changes the epoch. On other splits `shuffle` and `drop_last` default to False, and each iteration
    starts over. `rank` and `world_size` are the data-parallel ones. Further options go to the `DataLoader`
    inside; this is no subclass of it, because accelerate rebuilds those and shards them again.
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        batch_size: int,
        *,
        split: str = "train",
        num_workers: int = 0,
        shuffle: bool | None = None,
        buffer_size: int = 16_384,
        seed: int = 0,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        pin_memory: bool = False,
        **dataloader_options: Any,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.num_workers = whole_number("num_workers", num_workers, 0)
        self._options = Options.decide(split, shuffle, drop_last, buffer_size, seed, rank, world_size)
        self.reader = ShardReader(data, split)
        self._order = self._options.order(self.reader.split, self.batch_size, self.num_workers, lanes)
        self._starts_over = split != "train"
        self._pin_memory = pin_memory and torch.accelerator.is_available()
        self._epoch = self._position = 0
        self._iteration = object()
        if not len(self):
            raise ConfigError(
                f"an epoch would have no steps: {self._order.even_rows:,} usable rows of "
                f"{len(self.reader):,}, for batches of {self.batch_size:,} on {self._options.world_size} "
                "rank(s); lower batch_size, or pass drop_last=False"
            )
        self._steps = _Steps()
        self._dataloader = _make_dataloader(self.reader, self._steps, self.num_workers, dataloader_options)

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        return len(self._share(0))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. If that is the current one, the position is kept."""
        if whole_number("epoch", epoch, 0) != self._epoch:
            self._epoch, self._position = int(epoch), 0
            self._iteration = object()

    def __iter__(self) -> Iterator[Batch]:
        self._iteration = iteration = object()
        share = self._share(0 if self._starts_over else self._position)
        self._steps.batches = share.batches(self._order, self._epoch, range(len(share)))
        return self._deliver(iter(self._dataloader), share, iteration)

    def _deliver(self, fetched: Iterator[Rows], share: Share, iteration: object) -> Iterator[Batch]:
        for step in range(1, len(share) + 1):
            if self._iteration is not iteration:
                raise RuntimeError("the loader has moved since this iterator was made; call iter() again")
            batch = widen(next(fetched), self._pin_memory)
            # The position counts what the trainer received, and not what workers have fetched ahead.
            self._position = share.start + step * share.world_size * share.batch_size
            if step == len(share) and not self._starts_over:
                self._epoch, self._position = self._epoch + 1, 0
            yield batch

    def _share(self, start: int) -> Share:
        rank, world_size = self._options.rank, self._options.world_size
        stop = self._order.rows
        if self._options.drop_last:
            stop = self._order.even_rows
            stop -= (stop - start) % (world_size * self.batch_size)
        return Share(rank, world_size, self.batch_size, start, stop)


class _Steps:
    """The `DataLoader`'s sampler. It deals steps to the workers in turn, which keeps each in its lane."""

    def __init__(self) -> None:
        self.batches: Iterator[list[int]] = iter(())

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


class _Gather(Dataset[Rows]):
    def __init__(self, reader: ShardReader) -> None:
        self.reader = reader

    def __getitem__(self, indices: list[int]) -> Rows:
        return self.reader.gather(indices)


def _unchanged(rows: Any) -> Any:
    return rows


def _make_dataloader(
    reader: ShardReader, steps: _Steps, num_workers: int, options: dict[str, Any]
) -> DataLoader[Rows]:
    for name in _REFUSED_OPTIONS:
        if options.pop(name, None) is not None:
            raise ConfigError(
                f"ShardLoader makes its own batches and takes no {name}; ShardDataset gives rows"
            )
    if not options.get("in_order", True):
        raise ConfigError("in_order=False would break the order, and with it the position; leave it out")
    # Without a generator of its own, starting an iteration would draw from the trainer's.
    options.setdefault("generator", torch.Generator())
    return DataLoader(
        _Gather(reader),
        batch_size=None,
        sampler=steps,
        num_workers=num_workers,
        collate_fn=_unchanged,
        **options,
    )
