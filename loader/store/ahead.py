"""Work out how many shards an order reads at once, and tell each worker which remote ones come next."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from shardmill.loader.gather import BatchKeys
from shardmill.loader.order.finite import FiniteMixture
from shardmill.loader.order.plan import RankPlan
from shardmill.loader.order.row_keys import source_and_row
from shardmill.loader.order.state import State
from shardmill.loader.ranks import ranks_on_this_machine
from shardmill.loader.reader import ShardReader
from shardmill.loader.store.folder import CachedFolder
from shardmill.loader.store.local import LocalFolder
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.quantities import format_size
from shardmill.schemas.splits import Split

_MAX_ROWS_AHEAD = 16_384
# Of one loader. Linux allows a process 65,530, which leaves room for a second loader and the trainer.
MAX_MAPS = 25_000


class _Limits(NamedTuple):
    """Of one worker, for one remote source."""

    open_files: int
    files_ahead: int


class Prefetcher:
    """It lets each reader keep open the shards that a worker reads at once, and raises if a cache cannot."""

    def __init__(
        self, readers: Sequence[ShardReader], plan: RankPlan, position: int, num_workers: int
    ) -> None:
        self._readers, self._workers = readers, max(1, num_workers)
        self._limits: dict[int, _Limits] = {}
        self._steps_ahead = 0
        state, coming = plan.state, plan.state.phases[max(0, plan.state.phase_at(position)) :]
        remote = [
            number
            for index, number in enumerate(plan.source_numbers)
            if (not state.phases or any(phase.weights[index] for phase in coming))
            and isinstance(readers[number].folder, CachedFolder)
        ]
        step, size = plan.world_size * plan.batch_rows, plan.batch_rows
        firsts = (position + worker * step + plan.rank * size for worker in range(self._workers))
        lanes = max(_lanes_read(state, first, size, self._workers * step) for first in firsts)
        pooled = plan.order.pooled if isinstance(plan.order, FiniteMixture) else []
        self._pooled = {plan.source_numbers[index] for index in pooled}
        """Any worker may read any row of these."""
        for number, reader in enumerate(readers):
            if isinstance(reader.folder, LocalFolder):
                wanted = (state.lanes if number in self._pooled else lanes) * _shards_per_lane(
                    state, reader.split
                )
                reader.folder.most_open = min(
                    max(LocalFolder.most_open, wanted), max(2, MAX_MAPS // len(readers))
                )
        if remote:
            self._share_out_cache(remote, plan, position, lanes)

    def batch_keys(self, batches: Iterator[list[int]], for_one_worker: bool = False) -> Iterator[BatchKeys]:
        """Each batch, with the files of its worker's later batches that the worker has not been told of."""
        if not self._limits:
            yield from map(BatchKeys, batches)
            return
        workers = 1 if for_one_worker else self._workers
        last = workers * self._steps_ahead
        queue = collections.deque(itertools.islice(batches, last))
        told: list[dict[tuple[int, int], int]] = [{} for _ in range(workers)]
        for number in itertools.count():
            queue.extend(itertools.islice(batches, 1))
            if not queue:
                return
            is_first, last_told, files = number < workers, told[number % workers], []
            for at in range(0 if is_first else last, min(last + 1, len(queue)), workers):
                for source, row in map(source_and_row, queue[at]):
                    file = (source, self._readers[source].split.find_row(row)[0])
                    if source in self._limits and last_told.get(file, -math.inf) < number + at - last:
                        files.append(file)
                    last_told[file] = number + at
            yield BatchKeys(queue.popleft(), functools.partial(_fetch_ahead, self._limits, files, is_first))

    def _share_out_cache(self, remote: list[int], plan: RankPlan, position: int, each: int) -> None:
        """A worker reads `each` lanes at once."""
        state, workers, size, step = (
            plan.state,
            self._workers,
            plan.batch_rows,
            plan.world_size * plan.batch_rows,
        )
        ranks, most_ranks = ranks_on_this_machine(plan.world_size)
        machine = _lanes_read(state, position + plan.rank // ranks * ranks * size, ranks * size, step)

        needs, open_files, largest, rows_ahead = [], {}, 0, 1
        for number in remote:
            split = self._readers[number].split
            window, per_lane = _window_rows(state, split), _shards_per_lane(state, split)
            by_worker, by_machine = (state.lanes, state.lanes) if number in self._pooled else (each, machine)
            open_files[number] = by_worker * per_lane
            shard = max(file.size for file in split.files[: split.num_shards])
            tail = sum(file.size for file in split.files[split.num_shards :])
            needs.append(min(by_machine * per_lane * shard + tail, sum(file.size for file in split.files)))
            largest += shard
            rows_ahead = max(rows_ahead, window, split.rows_per_shard)
        needed = sum(needs) if state.phases else max(needs)  # In validation, they come one by one.
        cache = min(cast(CachedFolder, self._readers[number].folder).cache_size for number in remote)
        if needed > cache:
            raise ConfigError(
                f"this machine reads {machine:,} of the order's {state.lanes:,} lanes at once, which takes "
                f"{format_size(needed)} of cache, and cache_size is {format_size(cache)}; raise cache_size "
                "or, for a new run, lower buffer_size or num_workers"
            )
        # Half of the rest stays for files that were let go a moment too early.
        spare = ((cache - needed) // (largest * most_ranks * workers) + 1) // 2
        self._limits = {
            number: _Limits(files, min(spare, max(2, files))) for number, files in open_files.items()
        }
        self._steps_ahead = -(-min(_MAX_ROWS_AHEAD, rows_ahead * each) // size)


def _window_rows(state: State, split: Split) -> int:
    return min(state.buffer_size if state.shuffle else 1, -(-split.rows // state.lanes))


def _shards_per_lane(state: State, split: Split) -> int:
    """The most that one window of the shuffle reaches."""
    return -(-(_window_rows(state, split) - 1) // split.rows_per_shard) + 1


def _lanes_read(state: State, first: int, rows: int, stride: int) -> int:
    """The lanes that `rows` positions from `first` on reach, as they move on by `stride` for ever."""
    lap = state.lanes * state.run
    gap = math.gcd(stride, lap)
    starts = np.arange(state.lanes) * state.run
    # The stretch comes to lie at every multiple of `gap`. Does one of those places overlap the lane's run?
    return int(np.count_nonzero((starts + state.run - 1 - first) % gap < rows + state.run - 1))


def _fetch_ahead(
    limits: dict[int, _Limits], files: list[tuple[int, int]], is_first: bool, readers: Sequence[ShardReader]
) -> None:
    """In the worker, before it gathers a batch's rows. `files` has each one's source and number."""
    for source, (open_files, files_ahead) in limits.items() if files or is_first else ():
        reader = readers[source]
        numbers = (number for each, number in files if each == source and not reader.is_open(number))
        wanted = (reader.split.files[number] for number in numbers)
        cast(CachedFolder, reader.folder).expect(wanted, open_files, files_ahead, is_first)
