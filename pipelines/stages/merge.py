"""Merge: regroup many parts that each span all keys into parts that each span a few.

A writer reads a little of every part that has its keys, so reads would grow as parts times writers. In a
round, each task reads one narrow range of keys from a group of parts, and stores it as one part. A round
costs parts times the group's size in reads, and divides the parts that have any one key by that size.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.sources.base import Listing
from shardmill.pipelines.stages import parts as part_files
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Corpus, Selection
from shardmill.pipelines.stages.count import Tally
from shardmill.pipelines.stages.part_list import PartList
from shardmill.pipelines.stages.parts import Part, lay_out_copy
from shardmill.pipelines.stages.plan import Plan, make_plan
from shardmill.pipelines.storage.base import store_file
from shardmill.schemas.io.urls import is_object_url
from shardmill.schemas.manifest import StoredFile

# The most parts that one task reads from. A request to an object store costs far more than a read of a disk.
DISK_FAN_IN, OBJECT_FAN_IN = 1024, 128
MAX_ROUNDS = 3
# Text compresses about fourfold, and the byte tokenizer stores two bytes for each of its own.
_MOST_PART_BYTES_PER_SOURCE_BYTE = 8


class Merge(NamedTuple):
    """The keys from `low` to before `high`, of the parts from `start` to before `stop`."""

    start: int
    stop: int
    low: int
    high: int

    def name(self, label: str) -> str:
        # Stores spread their load by the start of a name, so that is the part that varies.
        return f"{self.low:016x}-{self.high:x}-{label}-{self.start}-{self.stop}.part"


class MergeTask(NamedTuple):
    split: str
    parts: PartList
    low: int
    high: int
    selection: Selection
    finished: FinishedWork
    path: str


class Merged(NamedTuple):
    split: str
    part: Part | None
    """None if the range has no document."""


def fan_in(context: BuildContext) -> int:
    is_remote = is_object_url(context.cache.location) or is_object_url(context.output.location)
    return OBJECT_FAN_IN if is_remote else DISK_FAN_IN


def count_rounds(parts: int, most: int) -> int:
    """Rounds until at most `most` of these parts have any one key."""
    return next(rounds for rounds in itertools.count() if most ** (rounds + 1) >= parts)


def most_rounds(context: BuildContext, listing: Listing) -> int:
    """That this corpus may need."""
    if not context.settings.shuffle:
        return 0
    if listing.size is None:
        return MAX_ROUNDS
    most_parts = listing.most_tasks + listing.size * _MOST_PART_BYTES_PER_SOURCE_BYTE // part_files.PART_BYTES
    return min(MAX_ROUNDS, count_rounds(most_parts, fan_in(context)))


def plan_round(parts: Sequence[Part], most: int, narrowest: int, itemsize: int) -> Iterator[Merge]:
    """Nothing if at most `most` of the sorted `parts` have any one key. A range has `narrowest` or more."""
    ranges = [len(list(alike)) for _, alike in itertools.groupby(parts, lambda part: part.low)]
    if max(ranges, default=0) <= most:
        return
    # The same size for each round that is left and for the writers, which makes the fewest reads.
    passes, longest = count_rounds(max(ranges), most) + 1, max(ranges)
    size = next(size for size in itertools.count(1) if size**passes >= longest)
    groups = [
        (first, min(first + size, stop))
        for start, stop in itertools.pairwise(itertools.accumulate(ranges, initial=0))
        for first in range(start, stop, size)
    ]
    largest = max(sum(part.size(itemsize) for part in parts[start:stop]) for start, stop in groups)
    keys, full_parts = parts[0].high - parts[0].low, -(-largest // part_files.PART_BYTES)
    width = max(narrowest, keys >> (full_parts - 1).bit_length())
    for start, stop in groups:
        for low in range(parts[start].low, parts[start].high, width):
            yield Merge(start, stop, low, low + width)


def in_key_order(parts: Iterable[Part | None]) -> list[Part]:
    return sorted(filter(None, parts), key=lambda part: (part.low, part.location))


def list_merges(context: BuildContext, plan: Plan) -> Iterator[MergeTask]:
    """Unshuffled, a bucket is in few parts however many there are."""
    selection, most = plan.corpus.selection, fan_in(context)
    for split, parts in plan.parts.items():
        if not selection.shuffle or parts.length <= most:
            continue
        for each in plan_round(parts.read(), most, selection.bucket_keys[split], context.part_dtype.itemsize):
            path = f"merged/{each.name(f'{split}-{plan.rounds[split] + 1}')}"
            group = parts.between(each.start, each.stop)
            yield MergeTask(split, group, each.low, each.high, selection, plan.finished, path)


def merge(context: BuildContext, task: MergeTask) -> Merged:
    location = f"{task.finished.location}/{task.path}"
    if found := task.finished.find(task.path):
        return Merged(task.split, Part(location, *found))
    documents = task.selection.read(task.split, task.parts.read(), task.low, task.high)
    if not len(documents.entries):
        return Merged(task.split, None)
    part, chunks = lay_out_copy(location, documents, context.part_dtype, task.low, task.high)
    stored = store_file(task.finished.location, task.path, chunks)
    context.workspace.storage.flush([location])  # The parts that it is made of will be deleted.
    task.finished.keep(stored, part[1:])
    return Merged(task.split, part)


def replace_parts(context: BuildContext, plan: Plan, results: Iterable[Merged]) -> Plan:
    by_split: dict[str, list[Part | None]] = {}
    for split, part in results:
        by_split.setdefault(split, []).append(part)
    lists, rounds, finished = dict(plan.parts), dict(plan.rounds), plan.finished
    for split, merged in by_split.items():
        rounds[split] += 1
        path = round_path(split, rounds[split])
        lists[split] = PartList.store(f"{finished.location}/{path}", in_key_order(merged))
        finished.keep(StoredFile(path=path, size=0, checksum=lists[split].checksum()), lists[split][1:])
        if plan.rounds[split]:  # Those of the first round are the cache's.
            context.workspace.storage.delete([part.location for part in plan.parts[split].read()])
    return dataclasses.replace(plan, parts=lists, rounds=rounds)


def round_path(split: str, number: int) -> str:
    return f"merged/{split}-{number}.parts"


def plan_or_resume(context: BuildContext, corpus: Corpus, tally: Tally) -> Plan:
    """The plan, after the last round that an earlier build finished."""
    plan = make_plan(context, corpus, tally)
    lists, rounds = dict(plan.parts), dict(plan.rounds)
    for split, number in itertools.product(plan.parts, range(1, MAX_ROUNDS + 1)):
        if found := plan.finished.find(path := round_path(split, number)):
            lists[split], rounds[split] = PartList(f"{plan.finished.location}/{path}", *found), number
    return dataclasses.replace(plan, parts=lists, rounds=rounds)


def forget_rounds(finished: FinishedWork) -> None:
    """A restart then checks each merged part, and makes the damaged ones again."""
    splits = ("train", "validation")
    finished.forget([round_path(split, number + 1) for split in splits for number in range(MAX_ROUNDS)])
