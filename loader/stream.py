"""`ShardStream`: NumPy batches in one global order, which resumes exactly on any hardware.

A cursor gives each step's row keys, a gatherer copies those rows out of the shards, and a collator adds
their labels.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from shardmill.loader.batch import IGNORE_INDEX, Batch, Collator, Shift, stored_rows_per_batch
from shardmill.loader.gather import BatchKeys, Gatherer
from shardmill.loader.order.carry_over import carry_over, check_fit
from shardmill.loader.order.cursor import Cursor
from shardmill.loader.order.options import BUFFER_SIZE, OrderOptions, whole_number
from shardmill.loader.order.plan import RankPlan
from shardmill.loader.order.state import State
from shardmill.loader.order.weights import WeightSchedule
from shardmill.loader.ranks import ALONE, LazyRanks, Ranks, launcher_task
from shardmill.loader.sources import Data, Sources
from shardmill.loader.store.ahead import Prefetcher


class ShardStream:
    """This rank's batches: int64 `input_ids`, `attention_mask` and `labels`. docs/loading.md has the options.

    `data` is a path, a URL or `{path: weight}`. On `train`, iterating goes on from the current position, and
    only reaching the end or `set_epoch` changes the epoch. On other splits `shuffle` and `drop_last` default
    to False, and each iteration starts over. `rank` and `world_size` are the data-parallel ones.
    """

    num_workers = 0

    def __init__(
        self,
        data: Data,
        batch_size: int,
        *,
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
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._options = OrderOptions.decide(split, shuffle, drop_last, buffer_size, seed, lanes)
        self._ranks = LazyRanks(rank, world_size)
        storage = {"cache_dir": cache_dir, "cache_size": cache_size, "storage_options": storage_options}
        self._sources = Sources(data, split, weight_schedule, verify_checksums=verify_checksums, **storage)
        self._sources.check_sizes(self._ranks)
        self.reader = self._sources.readers[0]
        self.seq_len = self.reader.max_seq_len if seq_len is None else seq_len
        self._batch_rows = stored_rows_per_batch(self.batch_size, self.seq_len, self.reader.max_seq_len)
        isolate_documents = self._sources.isolates(isolate_documents)
        self._gatherer = Gatherer(self._sources.readers, isolate_documents)
        self.collator = Collator(self.seq_len, isolate_documents, shift, ignore_index, flatten, with_ids)
        self._is_weighted = bool(self._sources.phases) and (split == "train" or endless)
        self.endless = endless or self._is_weighted
        self._is_resumed = False
        # Until the ranks are settled, this plan only serves to refuse what could not work on any.
        ranks = self._ranks.known() or ALONE
        self._cursor = Cursor(
            self._plan(self._new_state(ranks, self._is_weighted), ranks), self.endless, False
        )
        if self._ranks.known() or not launcher_task():
            self._prefetcher(self._cursor)

    @property
    def rank(self) -> int:
        return self._settled().plan.rank

    @property
    def world_size(self) -> int:
        return self._settled().plan.world_size

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration is in. A mixture has `passes` instead."""
        return self._cursor.epoch + self._cursor.used_up

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        if self.endless:
            raise TypeError("a mixture, or a loader with endless=True, has no len; count the steps instead")
        return len(self._settled().plan.slice(0))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        self._settled()
        return self._cursor.iterate(self._fetch)

    def passes(self) -> dict[Any, float]:
        """How many times over each source has been delivered, by its key in `data`."""
        passes = self._cursor.plan.passes(self._cursor.epoch, self._cursor.position)
        return {key: passes[number] for number, key in enumerate(self._sources.keys)}

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. If that is the current one, or this is endless, keep the position."""
        self._cursor.set_epoch(whole_number("epoch", epoch, 0))

    def skip(self, steps: int) -> None:
        """Pass over the next `steps` batches, across epochs, without reading them. Call it on every rank."""
        self._settled().skip(whole_number("steps", steps, 0))

    def state_dict(self) -> dict[str, Any]:
        """Where the trainer is, whatever has been fetched ahead: small, JSON, and the same on every rank."""
        cursor = self._cursor if self._is_resumed else self._settled()  # A new run's lanes go by the ranks.
        return cursor.plan.state_at(cursor.epoch, cursor.position).to_dict()

    def load_state_dict(self, state: Mapping[str, Any], allow_source_change: bool = False) -> None:
        """Go on from `state`. Its seed, shuffle, buffer_size and lanes replace this loader's."""
        saved, ranks = State.parse(state), self._ranks.known() or ALONE
        check_fit(saved, self._options.split, self._sources.by_location(), allow_source_change)
        # In version 1 a mixture was weighted and endless on every split. Such a state goes on as it was.
        is_weighted = self._is_weighted or bool(saved.phases and self._sources.phases)
        plan = self._plan(carry_over(saved, self._new_state(ranks, is_weighted)), ranks)
        cursor = Cursor(plan, self.endless or is_weighted, resumed=True)
        if self._ranks.known():
            self._prefetcher(cursor)
        self._cursor.end_iteration()
        self._cursor, self._is_resumed, self.endless = cursor, True, cursor.endless

    def _fetch(self, keys: Iterator[list[int]]) -> Iterator[Batch]:
        for batch in self._batches(self._prefetcher(self._cursor).batch_keys(keys)):
            self._ranks.settle()  # A process group may begin at any time.
            yield batch

    def _batches(self, keys: Iterator[BatchKeys]) -> Iterator[Batch]:
        return map(self.collator.collate, self._gatherer.gather(keys))

    def _settled(self) -> Cursor:
        ranks, plan = self._ranks.settle(), self._cursor.plan
        if ranks != (plan.rank, plan.world_size):
            self._sources.check_sizes(self._ranks)
            state = plan.state if self._is_resumed else self._new_state(ranks, self._is_weighted)
            self._cursor.plan = self._plan(state, ranks)
        return self._cursor

    def _new_state(self, ranks: Ranks, is_weighted: bool) -> State:
        phases, workers = self._sources.phases if is_weighted else [], max(1, self.num_workers)
        return self._options.new_state(
            self._sources.identities, phases, self._batch_rows, ranks.world_size * workers
        )

    def _plan(self, state: State, ranks: Ranks) -> RankPlan:
        return RankPlan(state, self._sources.fingerprints, *ranks, self._batch_rows, self._options.drop_last)

    def _prefetcher(self, cursor: Cursor) -> Prefetcher:
        """Making one raises if the cache is too small."""
        return Prefetcher(self._sources.readers, cursor.plan, cursor.position, self.num_workers)
