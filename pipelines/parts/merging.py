"""The arithmetic of merging: regroup many files that each span all keys into files that each span a few.

A writer reads a little of every part that has its keys, so reads would grow as parts times writers. In a
round, each task reads one narrow range of keys from a group of parts, and stores it as one part. A round
costs parts times the group's size in reads, and divides the parts that have any one key by that size.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.parts import part_file
from shardmill.pipelines.parts.corpus import SPLITS
from shardmill.pipelines.parts.part_file import KEYS, Part
from shardmill.schemas.io.urls import is_object_url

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


def fan_in_for(*locations: str) -> int:
    return OBJECT_FAN_IN if any(map(is_object_url, locations)) else DISK_FAN_IN


def count_rounds(parts: int, most: int) -> int:
    """Rounds until at most `most` of these parts have any one key."""
    return next(rounds for rounds in itertools.count() if most ** (rounds + 1) >= parts)


def most_rounds(source_bytes: int | None, tasks: int, fan_in: int) -> int:
    """That such a corpus may need."""
    if source_bytes is None:
        return MAX_ROUNDS
    most_parts = tasks + source_bytes * _MOST_PART_BYTES_PER_SOURCE_BYTE // part_file.PART_BYTES
    return min(MAX_ROUNDS, count_rounds(most_parts, fan_in))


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
    keys, full_parts = parts[0].high - parts[0].low, -(-largest // part_file.PART_BYTES)
    width = max(narrowest, keys >> (full_parts - 1).bit_length())
    for start, stop in groups:
        for low in range(parts[start].low, parts[start].high, width):
            yield Merge(start, stop, low, low + width)


def in_key_order(parts: Iterable[Part | None]) -> list[Part]:
    return sorted(filter(None, parts), key=lambda part: (part.low, part.location))


def round_path(split: str, number: int) -> str:
    return f"merged/{split}-{number}.parts"


def forget_rounds(finished: FinishedWork) -> None:
    """A restart then checks each merged part, and makes the damaged ones again."""
    finished.forget([round_path(split, number + 1) for split in SPLITS for number in range(MAX_ROUNDS)])


def find_parts(parts: Sequence[Part], width: int, ranges: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each range of `width` keys, where the sorted `parts` that can have them start, and stop."""
    lows = np.arange(ranges, dtype=np.uint64) * np.uint64(width % KEYS)
    part_lows = np.array([part.low for part in parts], np.uint64)
    part_lasts = np.array([part.high - 1 for part in parts], np.uint64)
    return part_lasts.searchsorted(lows), part_lows.searchsorted(lows + np.uint64(width - 1), "right")
