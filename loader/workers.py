"""The `DataLoader` inside `ShardLoader`: this process says which rows, and its workers gather them.

Steps are fetched in *bundles*, which share the cost of visiting each shard and of each message.
"""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from shardmill.loader.gather import Rows, Sources
from shardmill.loader.store.ahead import Step, fetch_ahead
from shardmill.schemas.errors import ConfigError

_BUNDLE_ROWS = 1024
# What waits in the DataLoader's queue is a copy, and not a view.
_MESSAGE_TOKENS = 2**20

Bundle = list[Step]


class _Bundles:
    """The sampler. A `DataLoader` deals its bundles to the workers in turn, which keeps each in its lane."""

    def __init__(self) -> None:
        self.coming: Iterator[Bundle] = iter(())

    def __iter__(self) -> Iterator[Bundle]:
        return self.coming


class _Gather(Dataset[torch.Tensor]):
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def __getitem__(self, bundle: Bundle) -> torch.Tensor:
        """In shared memory: a worker that died halfway through a long message would hang its reader."""
        pickled = bytearray(pickle.dumps(list(_gather(self._sources, bundle)), protocol=5))
        # Moved here, where a lack of room is raised to the trainer, and not by the queue's thread.
        return torch.frombuffer(pickled, dtype=torch.uint8).share_memory_()  # type: ignore[no-any-return,no-untyped-call]


def _gather(sources: Sources, bundle: Bundle) -> Iterator[Rows]:
    for step in bundle:
        fetch_ahead(sources, step)
    return sources.gather([step.rows for step in bundle])


def _unchanged(rows: Any) -> Any:
    return rows


class Fetcher:
    def __init__(self, sources: Sources, batch_size: int, num_workers: int, options: dict[str, Any]) -> None:
        for name in ("sampler", "batch_sampler", "collate_fn"):
            if options.pop(name, None) is not None:
                raise ConfigError(
                    f"ShardLoader makes its own batches and takes no {name}; ShardDataset gives rows"
                )
        if not options.get("in_order", True):
            raise ConfigError("in_order=False would break the order, and with it the position; leave it out")
        # Without a generator of its own, starting an iteration would draw from the trainer's.
        options.setdefault("generator", torch.Generator())
        self._sources, self._batch_size, self._bundles = sources, batch_size, _Bundles()
        self._dataloader = DataLoader(
            _Gather(sources),
            None,
            sampler=self._bundles,
            num_workers=num_workers,
            collate_fn=_unchanged,
            **options,
        )

    def fetch(self, steps: Iterator[Step], is_remote: bool) -> Iterator[Rows]:
        length, workers = self._sources.readers[0].max_seq_len, self._dataloader.num_workers
        rows = min(_BUNDLE_ROWS, _MESSAGE_TOKENS // length) if workers else _BUNDLE_ROWS
        # A remote source's cache is planned for a step at a time.
        size = 1 if is_remote else max(1, rows // self._batch_size)
        bundles = _deal(steps, size, max(1, workers))
        if workers:
            self._bundles.coming = bundles
            return _in_step_order((pickle.loads(each.numpy()) for each in self._dataloader), workers)
        # The DataLoader's bookkeeping would take as long as the gathering.
        return itertools.chain.from_iterable(_gather(self._sources, bundle) for bundle in bundles)


def _deal(steps: Iterator[Step], size: int, workers: int) -> Iterator[Bundle]:
    """Rounds of a bundle for each worker, in which the workers take the steps in turn."""
    while taken := list(itertools.islice(steps, size * workers)):
        yield from filter(None, (taken[worker::workers] for worker in range(workers)))


def _in_step_order(gathered: Iterator[list[Rows]], workers: int) -> Iterator[Rows]:
    """Undoes `_deal`, and waits for a bundle only when its first step is due.

    A last round that has fewer bundles than workers has only one step in each.
    """
    later = []
    for number, (first, *rest) in enumerate(gathered, 1):
        yield first
        later.append(rest)
        if number % workers == 0:
            yield from filter(None, itertools.chain(*itertools.zip_longest(*later)))
            later.clear()
