"""Work out how much cache an order takes, and tell each worker which remote files it will need next."""

import collections
import itertools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from shardmill.loader.gather import Sources
from shardmill.loader.order.epoch import RankSlice
from shardmill.loader.order.state import State
from shardmill.loader.store.folder import CachedFolder
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.quantities import format_size

_MAX_ROWS_AHEAD = 16_384


class CachePlan(NamedTuple):
    workers: int
    steps_ahead: int
    """Of one worker."""
    limits: dict[int, tuple[int, int]]
    """For each remote source: how many files a worker keeps mapped, and how many it may fetch ahead."""


class Step(NamedTuple):
    rows: list[int]
    files_ahead: list[tuple[int, int]] = []  # noqa: RUF012
    """Each one's source and number."""
    plan: CachePlan | None = None
    is_first: bool = False


def _lanes_read(state: State, first: int, rows: int, stride: int) -> int:
    """The lanes that `rows` positions from `first` on reach, as they move on by `stride` for ever."""
    lap = state.lanes * state.run
    gap = math.gcd(stride, lap)
    starts = np.arange(state.lanes) * state.run
    # The stretch comes to lie at every multiple of `gap`. Does one of those places overlap the lane's run?
    return int(np.count_nonzero((starts + state.run - 1 - first) % gap < rows + state.run - 1))


def plan_cache(sources: Sources, state: State, share: RankSlice, num_workers: int) -> CachePlan | None:
    """None if every source is local. Raises if the cache cannot hold what this machine reads at once."""
    remote = {
        number: reader.folder
        for number, reader in enumerate(sources.readers)
        if isinstance(reader.folder, CachedFolder) and (not state.weights or state.weights[number])
    }
    if not remote:
        return None
    workers, size = max(1, num_workers), share.batch_size
    ranks = min(share.world_size, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    step = share.world_size * size
    machine = _lanes_read(state, share.start + share.rank // ranks * ranks * size, ranks * size, step)
    firsts = (share.start + worker * step + share.rank * size for worker in range(workers))
    each = max(_lanes_read(state, first, size, workers * step) for first in firsts)

    needed, open_files, largest, rows_ahead = 0, {}, 0, 1
    for number in remote:
        split = sources.readers[number].split
        window = min(state.buffer_size if state.shuffle else 1, -(-split.rows // state.lanes))
        per_lane = -(-(window - 1) // split.rows_per_shard) + 1
        open_files[number] = each * per_lane
        shard = max(file.size for file in split.files[: split.num_shards])
        tail = sum(file.size for file in split.files[split.num_shards :])
        needed += min(machine * per_lane * shard + tail, sum(file.size for file in split.files))
        largest += shard
        rows_ahead = max(rows_ahead, window, split.rows_per_shard)
    cache = min(folder.cache_size for folder in remote.values())
    if needed > cache:
        raise ConfigError(
            f"this machine reads {machine:,} of the order's {state.lanes:,} lanes at once, which takes "
            f"{format_size(needed)} of cache, and cache_size is {format_size(cache)}; raise cache_size or, "
            "for a new run, lower buffer_size or num_workers"
        )
    # Half of the rest stays for files that were let go a moment too early.
    spare = ((cache - needed) // (largest * ranks * workers) + 1) // 2
    limits = {number: (files, min(spare, max(2, files))) for number, files in open_files.items()}
    return CachePlan(workers, -(-min(_MAX_ROWS_AHEAD, rows_ahead * each) // size), limits)


def with_files_ahead(steps: Iterator[list[int]], sources: Sources, plan: CachePlan | None) -> Iterator[Step]:
    """Each step, with the files of its worker's later steps that the worker has not been told of."""
    if plan is None:
        yield from map(Step, steps)
        return
    queue = collections.deque(itertools.islice(steps, plan.workers * plan.steps_ahead))
    told: list[dict[tuple[int, int], int]] = [{} for _ in range(plan.workers)]
    for number in itertools.count():
        queue.extend(itertools.islice(steps, 1))
        if not queue:
            return
        is_first, last_told = number < plan.workers, told[number % plan.workers]
        last = plan.workers * plan.steps_ahead
        files = []
        for at in range(0 if is_first else last, min(last + 1, len(queue)), plan.workers):
            for source, index in map(sources.find, queue[at]):
                file = (source, sources.readers[source].split.find_row(index)[0])
                if source in plan.limits and last_told.get(file, -math.inf) < number + at - last:
                    files.append(file)
                last_told[file] = number + at
        yield Step(queue.popleft(), files, plan, is_first)


def fetch_ahead(sources: Sources, step: Step) -> None:
    """In the worker, before it gathers the step's rows."""
    if step.plan is None or not (step.files_ahead or step.is_first):
        return
    for source, (most_open, spare_files) in step.plan.limits.items():
        reader = sources.readers[source]
        numbers = (
            number for each, number in step.files_ahead if each == source and not reader.is_open(number)
        )
        files = (reader.split.files[number] for number in numbers)
        cast(CachedFolder, reader.folder).expect(files, most_open, spare_files, step.is_first)
