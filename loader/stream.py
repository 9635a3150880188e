"""`ShardStream`: NumPy batches in one global order, which resumes exactly on any hardware.

A cursor gives each step's row keys, a gatherer copies those rows out of the shards, and a collator adds
their labels.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardmill.loader.batch import Batch, Collator, stored_rows_per_batch
from shardmill.loader.gather import BatchKeys, Gatherer
from shardmill.loader.options import StreamOptions
from shardmill.loader.order.carry_over import carry_over, check_fit
from shardmill.loader.order.cursor import Cursor
from shardmill.loader.order.options import whole_number
from shardmill.loader.order.plan import RankPlan
from shardmill.loader.order.state import State
from shardmill.loader.ranks import ALONE, LazyRanks, Ranks, launcher_task, require_one_order
from shardmill.loader.recipe.recipe import Recipe
from shardmill.loader.recipe.sources import Sources
from shardmill.loader.store.ahead import Prefetcher
from shardmill.schemas.signature import takes


class SourceStep(NamedTuple):
    source_id: int
    rows: int
    """The stored rows of all ranks."""


class ShardStream:
    """This rank's batches: int64 `input_ids`, `attention_mask` and `labels`. docs/loading.md has the options.

    `data` is a path or a URL, a list of them, `{path: weight}`, or a recipe's YAML file. On `train`,
    iterating goes on from the current position, and only reaching the end or `set_epoch` changes the epoch.
    On other splits `shuffle` and `drop_last` default to False, and each iteration starts over. `rank` and
    `world_size` are the data-parallel ones.
    """

    num_workers = 0

    @takes(StreamOptions)
    def __init__(self, options: StreamOptions, /) -> None:
        self._open(options)

    def _open(self, options: StreamOptions) -> None:
        split = options.split
        self.batch_size = whole_number("batch_size", options.batch_size, 1)
        self._options = options.for_order(options.lanes)
        self._ranks = LazyRanks(options.rank, options.world_size)
        recipe = Recipe.of(options.data, **options.for_recipe())
        self._sources = Sources(recipe, split, split == "train" or options.endless, **options.for_files())
        self.source_names = [source.name for source in self._sources.all]
        self.max_tokens = None if self._sources.max_rows is None else recipe.max_tokens
        self._sources.check_sizes(self._ranks)
        self.readers, self.reader = self._sources.readers, self._sources.readers[0]
        self.seq_len = self.reader.max_seq_len if options.seq_len is None else options.seq_len
        self._batch_rows = stored_rows_per_batch(self.batch_size, self.seq_len, self.reader.max_seq_len)
        self._sources.refuse_cutting_conversations(self.seq_len)
        isolate_documents = self._sources.isolates(options.isolate_documents)
        self._gatherer = Gatherer(self._sources.readers, isolate_documents)
        self.collator = Collator(
            self.seq_len,
            isolate_documents,
            options.shift,
            options.ignore_index,
            options.flatten,
            options.with_ids,
            self._sources.numbers,
        )
        self._is_resumed = self._has_begun = False
        # Until the ranks are settled, this plan only serves to refuse what could not work on any.
        ranks = self._ranks.known() or ALONE
        is_one_iteration = options.endless or self._sources.is_weighted or self.max_tokens is not None
        self._cursor = Cursor(self._plan(self._new_state(ranks), ranks), is_one_iteration, False)
        self.require_max_repeats()
        if self._ranks.known() or not launcher_task():
            self._prefetcher(self._cursor)

    @property
    def rank(self) -> int:
        return self._settled().plan.rank

    @property
    def world_size(self) -> int:
        return self._settled().plan.world_size

    @property
    def endless(self) -> bool:
        return self._cursor.endless and self.max_tokens is None

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration is in. A weighted mixture has `passes` instead."""
        return self._cursor.epoch + self._cursor.used_up + self._cursor.empty_iterations

    def __len__(self) -> int:
        """The steps of a whole epoch or, with `max_tokens`, of the whole run: the same on every rank."""
        if self.endless:
            raise TypeError(
                "a weighted mixture, or a loader with endless=True, has no len; set max_tokens, or count "
                "the steps"
            )
        plan = self._settled().plan
        return len(plan.slice(0)) if self.max_tokens is None else plan.steps_of_run()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        return self._begun().iterate(self._fetch)

    def passes(self) -> dict[Any, float]:
        """How many times over each source has been delivered, by its key in `data` or else by its name."""
        passes, sources = self._cursor.plan.passes(self._cursor.epoch, self._cursor.position), self._sources
        return {sources.all[source_id].key: passes[at] for at, source_id in enumerate(sources.numbers)}

    def epochs_delivered(self) -> float:
        """For a weighted mixture, an epoch is as many rows as its sources have together."""
        cursor = self._settled()
        if cursor.plan.state.is_weighted:
            return cursor.position / sum(map(len, self.readers))
        return cursor.epoch + min(1, cursor.position / cursor.plan.slice(0).stop)

    def steps_left(self, epochs: float) -> int:
        """Until `max_tokens`, if there is one, and otherwise until so many epochs have been delivered."""
        cursor = self._settled()
        if self.max_tokens is not None:
            return cursor.plan.steps_left(cursor.epoch, cursor.position)
        return max(
            0,
            len(cursor.plan.slice(cursor.position))
            + int(epochs * len(self))
            - (cursor.epoch + 1) * len(self),
        )

    def require_max_repeats(self, epochs: float = 1) -> None:
        """Raise if the run would exceed `max_repeats`. Without `max_tokens`, it has so many epochs."""
        self._sources.require_max_repeats(self._cursor.plan.state, self.endless, epochs)

    def source_steps(self) -> list[SourceStep]:
        """What each batch of `source_by_source` is of."""
        return [
            SourceStep(self._sources.numbers[at], steps.position_after(step + 1) - steps.position_after(step))
            for at, steps, _ in self._settled().plan.by_source()
            for step in range(len(steps))
        ]

    def source_by_source(self) -> Iterator[Batch]:
        """For evaluation: a whole epoch, in which each step has one source. The loader's position stays."""
        keys = (
            steps.batches(rows_at, 0, range(len(steps)))
            for _, steps, rows_at in self._begun().plan.by_source()
        )
        self._cursor.end_iteration()
        return self._fetch(itertools.chain.from_iterable(keys))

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
        is_weighted = saved.is_weighted and bool(self._sources.phases)
        fresh = self._new_state(ranks, is_weighted)
        carried = carry_over(
            saved,
            fresh,
            lambda old: len(self._plan(old, ranks).slice(old.position)),
            self._sources.max_rows is not None,
        )
        self._sources.require_max_repeats(carried, self.endless)
        cursor = Cursor(self._plan(carried, ranks), self._cursor.endless or is_weighted, resumed=True)
        if self._ranks.known():
            self._prefetcher(cursor)
        self._cursor.end_iteration()
        self._cursor, self._is_resumed = cursor, True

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
            state = plan.state if self._is_resumed else self._new_state(ranks)
            self._cursor.plan = self._plan(state, ranks)
        return self._cursor

    def _begun(self) -> Cursor:
        cursor = self._settled()
        if not self._has_begun:
            require_one_order(cursor.plan.state, Ranks(cursor.plan.rank, cursor.plan.world_size))
            self._has_begun = True
        return cursor

    def _new_state(self, ranks: Ranks, is_weighted: bool = False) -> State:
        workers = ranks.world_size * max(1, self.num_workers)
        return self._sources.new_state(self._options, self._batch_rows, workers, is_weighted)

    def _plan(self, state: State, ranks: Ranks) -> RankPlan:
        sources, drop_last = self._sources, self._options.drop_last
        limits = sources.max_rows, sources.recipe.max_repeats
        return RankPlan(state, sources.fingerprints, *ranks, self._batch_rows, drop_last, *limits)

    def _prefetcher(self, cursor: Cursor) -> Prefetcher:
        """Making one raises if the cache is too small."""
        return Prefetcher(self._sources.readers, cursor.plan, cursor.position, self.num_workers)
