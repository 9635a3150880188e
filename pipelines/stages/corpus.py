"""Number: put the tasks' parts in the corpus's order, which gives every record its id and its bucket."""

import collections
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.stages.parts import Index, Part
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import Tokenized

# A writer orders a whole bucket in memory.
BUCKET_TOKENS = 2**25
BUCKET_RECORDS = 2**20


@dataclass(frozen=True)
class Corpus:
    """The parts, and which of their records go where.

    Shuffled, a bucket is a range of keys, and so a uniform sample of the whole corpus.
    Unshuffled, a bucket is a part.
    """

    parts: tuple[Part, ...]
    shuffle: bool
    markers: int
    key_bits: int

    @property
    def buckets(self) -> int:
        return 1 << self.key_bits if self.shuffle else len(self.parts)

    def bucket_of(self, number: int, index: Index) -> NDArray[np.int64]:
        """The bucket of each entry of part `number`."""
        if not self.shuffle:
            return np.full(len(index.key), number, np.int64)
        return np.asarray(index.key >> np.uint64(1) >> np.uint64(63 - self.key_bits), np.int64)

    def entries_of(self, bucket: int, index: Index) -> slice:
        """The inverse of `bucket_of`, for one of `parts_of(bucket)`."""
        if not self.shuffle:
            return slice(None)
        width = 1 << 64 - self.key_bits
        first, last = np.uint64(bucket * width), np.uint64((bucket + 1) * width - 1)
        return slice(index.key.searchsorted(first), index.key.searchsorted(last, "right"))

    def parts_of(self, bucket: int) -> range:
        return range(len(self.parts)) if self.shuffle else range(bucket, bucket + 1)

    def fates(self, index: Index) -> NDArray[np.uint16]:
        """What becomes of each entry under this build's settings, of which a part knows nothing."""
        fate = np.array(index.fate, np.uint16)
        if not self.markers:
            fate[(fate == Fate.STORED) & (index.length == 0)] = Fate.NO_TOKENS
        return fate


def number_parts(recipe: Recipe, tasks: Iterable[Tokenized]) -> Corpus:
    parts, records, tokens = [], 0, 0
    for task in in_order(tasks):
        for part in task.parts:
            parts.append(dataclasses.replace(part, first_doc_id=records))
            records += part.records
            tokens += part.tokens
    buckets = max(1, -(-tokens // BUCKET_TOKENS), -(-records // BUCKET_RECORDS))
    return Corpus(tuple(parts), recipe.settings.shuffle, recipe.markers, (buckets - 1).bit_length())


def in_order(tasks: Iterable[Tokenized]) -> list[Tokenized]:
    return sorted(tasks, key=lambda task: task.number)


def records_by_file(tasks: Iterable[Tokenized]) -> dict[str, int]:
    """In the corpus's order."""
    records: collections.Counter[str] = collections.Counter()
    for task in in_order(tasks):
        records.update(task.records)
    return records


def files_without_text(tasks: Iterable[Tokenized]) -> list[str]:
    """For each file that has records but not the text column: where, and which columns it has."""
    tasks = in_order(tasks)
    with_text = {name for task in tasks for name in task.files_with_text}
    return [cause for task in tasks for name, cause in task.missing.items() if name not in with_text]
