"""`ShardLoader`: batches in one global order, which resumes exactly on any hardware."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardmill.loader.batch import Batch, Widener
from shardmill.loader.gather import Sources
from shardmill.loader.opening import Data, open_sources
from shardmill.loader.order.carry_over import carry_over
from shardmill.loader.order.cursor import Cursor
from shardmill.loader.order.epoch import Order, RankSlice
from shardmill.loader.order.options import BUFFER_SIZE, Options, whole_number
from shardmill.loader.order.plan import NEVER, RankPlan
from shardmill.loader.order.state import State
from shardmill.loader.store.ahead import plan_cache, with_files_ahead
from shardmill.loader.workers import Fetcher
from shardmill.schemas.errors import StateError


class ShardLoader:
    """This rank's batches: int64 `input_ids`, `attention_mask` and `labels`.

    `data` is a path, a URL or `{path: weight}`. On `train`, iterating goes on from the current position, and
    only reaching the end or `set_epoch` changes the epoch. On other splits `shuffle` and `drop_last` default
    to False, and each iteration starts over. `rank` and `world_size` are the data-parallel ones. Further
    options go to the `DataLoader` inside; this is no subclass, because accelerate rebuilds and re-shards
    those.
    """

    def __init__(
        self,
        data: Data,
        batch_size: int,
        *,
        split: str = "train",
        num_workers: int = 0,
        shuffle: bool | None = None,
        buffer_size: int = BUFFER_SIZE,
        seed: int = 0,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        endless: bool = False,
        isolate_documents: bool = False,
        shift: bool = False,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        storage_options: dict[str, Any] | None = None,
        **dataloader_options: Any,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.num_workers = whole_number("num_workers", num_workers, 0)
        self._options = options = Options.decide(
            split, shuffle, drop_last, buffer_size, seed, rank, world_size
        )
        self.rank, self.world_size = options.rank, options.world_size
        self._keys, readers, weights = open_sources(
            data, split, cache_dir=cache_dir, cache_size=cache_size, storage_options=storage_options
        )
        self.reader = readers[0]
        self.endless = endless or bool(weights)
        self._sources = Sources(readers, isolate_documents)
        self._widener = Widener.make(shift, device, pin_memory, self.reader.max_seq_len)
        self._fetcher = Fetcher(self._sources, self.batch_size, self.num_workers, dataloader_options)
        lanes = options.lanes(None if weights else len(self.reader), self.batch_size, num_workers, lanes)
        self._adopt(options.new_state(split, readers, weights, lanes, self.batch_size), resumed=False)

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        if self.endless:
            raise TypeError("a mixture, or a loader with endless=True, has no len; count the steps instead")
        return len(self._cursor.course.share(0))

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration is in. A mixture has `passes` instead."""
        return self._cursor.epoch + self._cursor.used_up

    def passes(self) -> dict[Any, float]:
        """How many times over each source has been delivered, by its key in `data`."""
        cursor, order = self._cursor, self._cursor.course.order
        if isinstance(order, Order):
            return {self._keys[0]: cursor.epoch + cursor.position / order.rows}
        rows = order.taken(cursor.position).sum(axis=1).tolist()
        return {
            key: n / len(each) for key, n, each in zip(self._keys, rows, self._sources.readers, strict=True)
        }

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`.

        If that is the current one, or this is endless, the position is kept.
        """
        self._cursor.set_epoch(whole_number("epoch", epoch, 0))

    def skip(self, steps: int) -> None:
        """Pass over the next `steps` batches, across epochs, without reading them. Call it on every rank."""
        self._cursor.skip(whole_number("steps", steps, 0))

    def state_dict(self) -> dict[str, Any]:
        """Where the trainer is, whatever has been fetched ahead: small, JSON, and the same on every rank."""
        place = {"epoch": self._cursor.epoch, "position": self._cursor.position}
        return self._state.model_dump(mode="json") | place

    def load_state_dict(self, state: Mapping[str, Any], allow_source_change: bool = False) -> None:
        """Go on from `state`. Its seed, shuffle, buffer_size and lanes replace this loader's."""
        old = State.parse(state)
        locations = (reader.folder.location for reader in self._sources.readers)
        old.check(
            self._state.split, dict(zip(locations, self._state.sources, strict=True)), allow_source_change
        )
        new = carry_over(old, self._state.sources, self._state.weights)
        if not new.weights and new.position > len(self.reader):
            raise StateError(f"the state's position, {new.position:,}, is past the {len(self.reader):,} rows")
        before = self._cursor
        self._adopt(new, resumed=True)
        before.end_iteration()

    def __iter__(self) -> Iterator[Batch]:
        return self._cursor.iterate(self._fetch)

    def _fetch(self, steps: Iterator[list[int]]) -> Iterator[Batch]:
        plan = self._cache_plan
        fetched = self._fetcher.fetch(
            with_files_ahead(steps, self._sources, plan), is_remote=plan is not None
        )
        return self._widener.batches(fetched)

    def _adopt(self, state: State, resumed: bool) -> None:
        cursor = Cursor(RankPlan(state, self._options, self.batch_size), self.endless, resumed)
        share = RankSlice(self.rank, self.world_size, self.batch_size, state.position, NEVER)
        self._cache_plan = plan_cache(self._sources, state, share, self.num_workers)
        self._state, self._cursor = state, cursor
