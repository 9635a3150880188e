"""The `DataLoader` inside `ShardLoader`: this process says which rows, and its workers gather them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from shardmill.loader.remote.ahead import Step, fetch_ahead
from shardmill.loader.rows import Rows, Sources
from shardmill.schemas.errors import ConfigError


class _Steps:
    """The sampler. A `DataLoader` deals its steps to the workers in turn, which keeps each in its lane."""

    def __init__(self) -> None:
        self.coming: Iterator[Step] = iter(())

    def __iter__(self) -> Iterator[Step]:
        return self.coming


class _Gather(Dataset[Rows]):
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def __getitem__(self, step: Step) -> Rows:
        fetch_ahead(self._sources, step)
        return self._sources.gather(step.rows)


def _unchanged(rows: Any) -> Any:
    return rows


class Fetcher:
    def __init__(self, sources: Sources, num_workers: int, options: dict[str, Any]) -> None:
        for name in ("sampler", "batch_sampler", "collate_fn"):
            if options.pop(name, None) is not None:
                raise ConfigError(
                    f"ShardLoader makes its own batches and takes no {name}; ShardDataset gives rows"
                )
        if not options.get("in_order", True):
            raise ConfigError("in_order=False would break the order, and with it the position; leave it out")
        # Without a generator of its own, starting an iteration would draw from the trainer's.
        options.setdefault("generator", torch.Generator())
        self._steps = _Steps()
        self._dataloader = DataLoader(
            _Gather(sources),
            None,
            sampler=self._steps,
            num_workers=num_workers,
            collate_fn=_unchanged,
            **options,
        )

    def fetch(self, steps: Iterator[Step]) -> Iterator[Rows]:
        self._steps.coming = steps
        return iter(self._dataloader)
