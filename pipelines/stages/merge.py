"""Merge: regroup many parts that each span all keys into parts that each span a few.

A writer reads a little of every part that has its keys, so reads would grow as parts times writers. In a
round, each task reads one narrow range of keys from a group of parts, and stores it as one part. A round
costs parts times the group's size in reads, and divides the parts that have any one key by that size.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardmill.pipelines.stages import parts as part_files
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Selection
from shardmill.pipelines.stages.parts import Part, copy_to_part
from shardmill.pipelines.stages.plan import Plan
from shardmill.schemas.io.urls import is_object_url

# The most parts that one task reads from. A request to an object store costs far more than a read of a disk.
DISK_FAN_IN, OBJECT_FAN_IN = 1024, 128
MAX_ROUNDS = 3


class MergeTask(NamedTuple):
    split: str
    parts: list[Part]
    low: int
    high: int
    selection: Selection
    location: str


def fan_in(context: BuildContext) -> int:
    is_remote = is_object_url(context.cache.location) or is_object_url(context.output.location)
    return OBJECT_FAN_IN if is_remote else DISK_FAN_IN


def count_rounds(parts: int, most: int) -> int:
    """Rounds until at most `most` of these parts have any one key."""
    return next(rounds for rounds in itertools.count() if most ** (rounds + 1) >= parts)


def group_size(parts: int, most: int) -> int:
    """The same for each round that is left and for the writers, which makes the fewest reads."""
    passes = count_rounds(parts, most) + 1
    return next(size for size in itertools.count(1) if size**passes >= parts)


def count_ranges(group_bytes: int, buckets: int) -> int:
    """Into how many ranges a group is cut, so that each fills a part. None is narrower than a bucket."""
    return min(buckets, 1 << (-(-group_bytes // part_files.PART_BYTES) - 1).bit_length())


def list_merges(context: BuildContext, plan: Plan) -> Iterator[MergeTask]:
    """None if the parts are few enough. Unshuffled, a bucket is in few parts however many there are."""
    selection, most = plan.corpus.selection, fan_in(context)
    for split, parts in plan.parts.items() if selection.shuffle else ():
        ranges = [list(alike) for _, alike in itertools.groupby(parts, lambda part: part.low)]
        longest = max(map(len, ranges))
        if longest <= most:
            continue
        size = group_size(longest, most)
        groups = [alike[first : first + size] for alike in ranges for first in range(0, len(alike), size)]
        largest = max(sum(part.size(context.dtype.itemsize) for part in group) for group in groups)
        keys = parts[0].high - parts[0].low
        width = keys // count_ranges(largest, keys // selection.bucket_keys[split])
        for number, group in enumerate(groups):
            for low in range(group[0].low, group[0].high, width):
                # Stores spread their load by the start of a name, so that is the part that varies.
                location = f"{context.workspace.scratch}/{low:016x}-{split}-{plan.rounds}-{number}.part"
                yield MergeTask(split, group, low, low + width, selection, location)


def merge(context: BuildContext, task: MergeTask) -> tuple[str, Part | None]:
    documents = task.selection.read(task.split, task.parts, task.low, task.high)
    if not len(documents.entries):
        return task.split, None
    return task.split, copy_to_part(task.location, documents, context.dtype, task.low, task.high)


def replace_parts(context: BuildContext, plan: Plan, results: Iterable[tuple[str, Part | None]]) -> Plan:
    merged: dict[str, list[Part]] = {}
    for split, part in results:
        if part:
            merged.setdefault(split, []).append(part)
    for split, parts in merged.items():
        parts.sort(key=lambda part: (part.low, part.location))
        spent = [
            part.location for part in plan.parts[split] if part.location.startswith(context.workspace.scratch)
        ]
        context.workspace.storage.delete(spent)
    return dataclasses.replace(plan, parts=plan.parts | merged, rounds=plan.rounds + bool(merged))
