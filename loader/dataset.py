"""`ShardDataset`: rows for anybody's `DataLoader`."""

import inspect
import multiprocessing
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.loader.batch import Batch, Collator
from shardmill.loader.device import Device
from shardmill.loader.gather import Gatherer
from shardmill.loader.options import DatasetOptions
from shardmill.loader.order.carry_over import check_fit
from shardmill.loader.order.options import whole_number
from shardmill.loader.order.plan import RankPlan, RankSlice
from shardmill.loader.order.state import State
from shardmill.loader.ranks import ALONE, LazyRanks, Ranks, require_one_order
from shardmill.loader.recipe.recipe import Recipe
from shardmill.loader.recipe.sources import Sources
from shardmill.loader.store.ahead import Prefetcher
from shardmill.schemas.errors import ConfigError, StateError
from shardmill.schemas.signature import takes


def _shared_number() -> torch.Tensor:
    return torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # type: ignore[no-untyped-call,no-any-return]


class ShardDataset(IterableDataset[Batch]):
    """This rank's rows. Each `DataLoader` worker reads its own files, and every rank makes equal steps.

    `drop_last` leaves out the fewer than `world_size` rows that do not divide among the ranks. Without
    it, the ranks that lack a last row get a fully masked one. A new order needs `set_epoch`.
    """

    @takes(DatasetOptions)
    def __init__(self, options: DatasetOptions, /) -> None:
        recipe = Recipe.of(options.data)
        if recipe.weights or recipe.file:
            raise ConfigError("ShardDataset reads every row once; weights and recipes need ShardLoader")
        self._options = options.for_order()
        self._ranks = LazyRanks(options.rank, options.world_size)
        self._sources = Sources(recipe, options.split, options.split == "train", **options.for_files())
        self._sources.check_sizes(self._ranks)
        self.reader = self._sources.readers[0]
        if options.isolate_documents is None and self._sources.isolates(None):
            raise ConfigError(
                f"conversations share the rows of {self.reader.folder.location}, and single rows cannot make "
                "a model keep them apart. Use ShardLoader (with ShardTrainer), or build with --packing pad. "
                "Or pass isolate_documents=True, and give the model use_cache=False and no attention_mask"
            )
        self._collator = Collator(
            self.reader.max_seq_len, bool(options.isolate_documents), options.shift, options.ignore_index
        )
        ranks = self._ranks.known() or ALONE
        self._slice(ranks)
        require_one_order(self._sources.new_state(self._options, 1, 1), ranks)
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = _shared_number()
        self._lone_worker = _shared_number()  # The pid of one that found no ranks, and so reads every row.

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_second_sharding()  # A spawned worker cannot see who started it.
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for number in (self._epoch, self._lone_worker):
            # A plain copy's tensor is private. A worker's is shared already.
            number.share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        self._refuse_early_workers()
        return len(self._slice(self._ranks.settle()))

    def set_epoch(self, epoch: int) -> None:
        self._refuse_early_workers()
        self._epoch.fill_(whole_number("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Batch]:
        self._refuse_second_sharding()
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        if worker and not self._ranks.known():
            self._lone_worker.fill_(os.getpid())
        share = self._slice(self._ranks.settle())
        state = self._sources.new_state(self._options, 1, share.world_size * workers)
        state.epoch = int(self._epoch)
        return _WorkerRows(self._sources, self._collator, share, state, range(number, len(share), workers))

    def _slice(self, ranks: Ranks) -> RankSlice:
        rows = sum(self._sources.epoch_rows)
        stop = rows - rows % ranks.world_size if self._options.drop_last else rows
        if not stop:
            raise ConfigError(
                f"{rows:,} rows are too few for {ranks.world_size} ranks; pass drop_last=False, or add data"
            )
        return RankSlice(*ranks, 1, 0, stop)

    def _refuse_early_workers(self) -> None:
        """A worker never learns of a process group that starts after it has."""
        is_running = int(self._lone_worker) in (child.pid for child in multiprocessing.active_children())
        if is_running and (self._ranks.known() or ALONE).world_size > 1:
            raise ConfigError(
                "this dataset's workers started before the process group, so every rank would get every "
                "row; start the group first, or pass rank= and world_size="
            )

    def _refuse_second_sharding(self) -> None:
        """accelerate shards whatever it prepares without telling it, so only the stack shows that."""
        frame = inspect.currentframe()
        while frame and (self._ranks.known() or ALONE).world_size > 1:
            if frame.f_globals.get("__name__") == "accelerate.data_loader":
                raise ConfigError(
                    "accelerate, or Trainer, would shard this dataset a second time and lose most rows; "
                    "use ShardLoader (with ShardTrainer), or leave the sharding to it: rank=0, world_size=1"
                )
            frame = frame.f_back


class _WorkerRows(Iterator[Batch]):
    """One worker's pass. torchdata's `StatefulDataLoader` keeps its state, as of the last batch delivered."""

    def __init__(
        self, sources: Sources, collator: Collator, share: RankSlice, state: State, steps: range
    ) -> None:
        self._sources, self._collator, self._share, self._steps = sources, collator, share, steps
        self._start(state)

    def _start(self, state: State) -> None:
        """The position counts this worker's rows alone."""
        self._state, sources, share = state, self._sources, self._share
        plan = RankPlan(state, sources.fingerprints, share.rank, share.world_size, 1, drop_last=False)
        keys = share.batches(plan.order.rows_at, state.epoch, self._steps[state.position :])
        batches = Prefetcher(sources.readers, plan, 0, self._steps.step).batch_keys(keys, for_one_worker=True)
        gathered = Gatherer(sources.readers, self._collator.isolate_documents).gather(batches)
        self._batches = Device().deliver(map(self._collator.collate, gathered))

    def __next__(self) -> Batch:
        batch = next(self._batches)
        self._state.position += 1
        # The lengths of an isolated row's segments would not stack with another row's.
        return {name: rows[0] for name, rows in batch.items() if getattr(rows, "ndim", 0) == 2}

    def state_dict(self) -> dict[str, Any]:
        return self._state.to_dict() | {"topology": self._topology}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        old = State.parse(state)
        check_fit(
            old, self._state.split, self._sources.by_location(), False, "Give the dataset that it is of"
        )
        if state.get("topology") != self._topology:
            raise StateError(
                f"the state is of {state.get('topology')} ranks and workers, and this has {self._topology}; "
                "only ShardLoader resumes on others"
            )
        self._start(old)

    @property
    def _topology(self) -> list[int]:
        return [self._share.world_size, self._steps.step]
