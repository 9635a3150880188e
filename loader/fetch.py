"""The `DataLoader` inside `ShardLoader`: this process says which rows, and its workers gather them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from shardmill.loader.remote.ahead import Step, fetch_ahead
from shardmill.loader.rows import Rows, Sources
from shardmill.schemas.errors import ConfigError

# As many as stay in a CPU's cache until they are widened.
_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 2**20, 512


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
        self._sources, self._steps = sources, _Steps()
        self._dataloader = DataLoader(
            _Gather(sources),
            None,
            sampler=self._steps,
            num_workers=num_workers,
            collate_fn=_unchanged,
            **options,
        )

    def fetch(self, steps: Iterator[Step]) -> Iterator[Rows]:
        if not self._dataloader.num_workers:  # Its bookkeeping would take longer than the gathering.
            return self._in_process(steps)
        self._steps.coming = steps
        return iter(self._dataloader)

    def _in_process(self, steps: Iterator[Step]) -> Iterator[Rows]:
        """Several steps' rows are gathered at once, which shares the cost of visiting each shard.

        Each `Rows` lasts only until the next is asked for, since fresh memory costs as much as the copying.
        """
        first = self._sources.readers[0]
        length = first.max_seq_len
        at_once = min(_ROWS_AT_ONCE, _TOKENS_AT_ONCE // length)
        buffer = np.empty((0, length), first.manifest.dtype)
        for step in steps:
            fetch_ahead(self._sources, step)
            # A remote source's cache is planned for a step at a time.
            more = 0 if step.plan or not step.rows else at_once // len(step.rows)
            batches = [step.rows, *(later.rows for later in itertools.islice(steps, more))]
            indices = list(itertools.chain(*batches))
            if len(buffer) < max(1, len(indices)):
                buffer = np.empty((max(1, len(indices)), length), first.manifest.dtype)
            rows, start = self._sources.gather(indices, buffer), 0
            for batch in batches:
                yield rows.between(start, start := start + len(batch)) if batch else self._sources.gather([])
