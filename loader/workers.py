"""The `DataLoader` inside `ShardLoader`: this process says which rows, and its workers gather them."""

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from shardmill.loader import gather
from shardmill.loader.gather import BatchKeys, Gatherer, Rows
from shardmill.schemas.errors import ConfigError

# What waits in the DataLoader's queue is a copy, and not a view.
_MESSAGE_TOKENS = 2**20

Bundle = list[BatchKeys]


@dataclass(kw_only=True, repr=False)
class DataLoaderOptions:
    """The usual ones, for type checkers. Any other is passed on too."""

    persistent_workers: bool = False
    prefetch_factor: int | None = None
    timeout: float = 0
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    generator: torch.Generator | None = None

    def for_dataloader(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(DataLoaderOptions)}
        return {name: value for name, value in values.items() if value is not None}


class _Bundles:
    """The sampler. A `DataLoader` deals its bundles to the workers in turn, which keeps each in its lane."""

    def __init__(self) -> None:
        self.coming: Iterator[Bundle] = iter(())

    def __iter__(self) -> Iterator[Bundle]:
        return self.coming


class _Gather(Dataset[torch.Tensor]):
    def __init__(self, gatherer: Gatherer) -> None:
        self._gatherer = gatherer

    def __getitem__(self, bundle: Bundle) -> torch.Tensor:
        """In shared memory: a worker that died halfway through a long message would hang its reader."""
        pickled = bytearray(pickle.dumps(list(self._gatherer.gather_bundle(bundle)), protocol=5))
        # Moved here, where a lack of room is raised to the trainer, and not by the queue's thread.
        return torch.frombuffer(pickled, dtype=torch.uint8).share_memory_()  # type: ignore[no-any-return,no-untyped-call]


def _unchanged(rows: Any) -> Any:
    return rows


class Workers:
    def __init__(self, gatherer: Gatherer, count: int, options: dict[str, Any]) -> None:
        """`options` are `DataLoader`'s."""
        for name in ("sampler", "batch_sampler", "collate_fn"):
            if options.pop(name, None) is not None:
                raise ConfigError(
                    f"ShardLoader makes its own batches and takes no {name}; ShardDataset gives rows"
                )
        if not options.get("in_order", True):
            raise ConfigError("in_order=False would break the order, and with it the position; leave it out")
        self._gatherer, self._count, self._options, self._bundles = gatherer, count, options, _Bundles()
        # Without a generator of its own, starting an iteration would draw from the trainer's.
        options = {"generator": torch.Generator(), **options}
        self._dataloader = DataLoader(
            _Gather(gatherer),
            None,
            sampler=self._bundles,
            num_workers=count,
            collate_fn=_unchanged,
            **options,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets a `DataLoader` of its own. Neither running workers nor a generator survive mp.spawn."""
        options = {name: value for name, value in self._options.items() if name != "generator"}
        return Workers, (self._gatherer, self._count, options)

    def gather(self, batches: Iterator[BatchKeys]) -> Iterator[Rows]:
        most_rows = min(gather.BUNDLE_ROWS, _MESSAGE_TOKENS // self._gatherer.row_length)
        self._bundles.coming = gather.in_bundles(batches, most_rows, self._count)
        return _in_batch_order((pickle.loads(each.numpy()) for each in self._dataloader), self._count)


def _in_batch_order(gathered: Iterator[list[Rows]], workers: int) -> Iterator[Rows]:
    """Undoes `in_bundles`, and waits for a bundle only when its first batch is due.

    A last round that has fewer bundles than workers has only one batch in each.
    """
    later = []
    for number, (first, *rest) in enumerate(gathered, 1):
        yield first
        later.append(rest)
        if number % workers == 0:
            yield from filter(None, itertools.chain(*itertools.zip_longest(*later)))
            later.clear()
