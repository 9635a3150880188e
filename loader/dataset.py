"""`ShardDataset`: rows for anybody's `DataLoader`."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.loader.batch import Batch, Widener
from shardmill.loader.gather import Sources
from shardmill.loader.order.epoch import RankSlice
from shardmill.loader.order.options import BUFFER_SIZE, Options, whole_number
from shardmill.loader.order.plan import order_of
from shardmill.loader.order.state import Identity, State
from shardmill.loader.reader import ShardReader
from shardmill.loader.store.ahead import fetch_ahead, plan_cache, with_files_ahead
from shardmill.schemas.errors import ConfigError, StateError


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
        buffer_size: int = BUFFER_SIZE,
        seed: int = 0,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shift: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if isinstance(data, Mapping):
            raise ConfigError("ShardDataset reads one dataset; a mixture needs ShardLoader")
        self._split = split
        self._options = options = Options.decide(
            split, shuffle, drop_last, buffer_size, seed, rank, world_size
        )
        self.reader = ShardReader(
            data, split, cache_dir=cache_dir, cache_size=cache_size, storage_options=storage_options
        )
        self._sources = Sources([self.reader], isolate_documents=False)
        self._widener = Widener.make(shift, None, False, self.reader.max_seq_len)
        rows = len(self.reader)
        stop = rows - rows % options.world_size if options.drop_last else rows
        if not stop:
            raise ConfigError(
                f"{rows:,} rows are too few for {options.world_size} ranks; pass drop_last=False, or add data"
            )
        self._share = RankSlice(options.rank, options.world_size, 1, 0, stop)
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_second_sharding()  # A spawned worker cannot see who started it.
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._epoch.share_memory_()  # A plain copy's tensor is private. A worker's is shared already.

    def __len__(self) -> int:
        return len(self._share)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(whole_number("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Batch]:
        self._refuse_second_sharding()
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        options = self._options
        state = options.new_state(
            self._split, [self.reader], [], options.lanes(len(self.reader), 1, workers), 1
        )
        state.epoch = int(self._epoch)
        return _WorkerRows(
            self._sources, self._widener, self._share, state, range(number, len(self), workers)
        )

    def _refuse_second_sharding(self) -> None:
        """accelerate shards whatever it prepares without telling it, so only the stack shows that."""
        frame = inspect.currentframe()
        while frame and self._options.world_size > 1:
            if frame.f_globals.get("__name__") == "accelerate.data_loader":
                raise ConfigError(
                    "accelerate, or Trainer, would shard this dataset a second time and lose most rows; "
                    "use ShardLoader (with ShardTrainer), or leave the sharding to it: rank=0, world_size=1"
                )
            frame = frame.f_back


class _WorkerRows(Iterator[Batch]):
    """One worker's pass. torchdata's `StatefulDataLoader` keeps its state, as of the last batch delivered."""

    def __init__(
        self, sources: Sources, widener: Widener, share: RankSlice, state: State, steps: range
    ) -> None:
        self._sources, self._widener, self._share, self._steps = sources, widener, share, steps
        self._start(state)

    def _start(self, state: State) -> None:
        """The position counts this worker's rows alone."""
        self._state = state
        rows_at = order_of(state, state.sources[0]).rows_at
        rows = self._share.batches(rows_at, state.epoch, self._steps[state.position :])
        plan = plan_cache(self._sources, state, self._share, self._steps.step)
        self._coming = with_files_ahead(rows, self._sources, plan and plan._replace(workers=1))

    def __next__(self) -> Batch:
        step = next(self._coming)
        fetch_ahead(self._sources, step)
        batch = self._widener.widen(next(self._sources.gather([step.rows])))
        self._state.position += 1
        return {name: rows[0] for name, rows in batch.items()}

    def state_dict(self) -> dict[str, Any]:
        return self._state.model_dump(mode="json") | {"topology": self._topology}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        old, reader = State.parse(state), self._sources.readers[0]
        old.check(self._state.split, {reader.folder.location: Identity.of(reader)}, False)
        if state.get("topology") != self._topology:
            raise StateError(
                f"the state is of {state.get('topology')} ranks and workers, and this has {self._topology}; "
                "only ShardLoader resumes on others"
            )
        self._start(old)

    @property
    def _topology(self) -> list[int]:
        return [self._share.world_size, self._steps.step]
