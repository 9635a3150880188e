"""Number: put the tasks' parts in the corpus's order, which gives every record its id and its bucket."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.stages.parts import Index, Part
from shardmill.pipelines.stages.prefix import Prefix
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import Tokenized

# A writer orders a whole bucket in memory.
BUCKET_TOKENS = 2**25
BUCKET_RECORDS = 2**20


SPLITS = {"train": Fate.STORED, "validation": Fate.VALIDATION}


class HeldOut(NamedTuple):
    """The validation documents: the first copy of each text whose hash is at most `last_hash`."""

    last_hash: np.uint64
    doc_ids: NDArray[np.uint64]
    """Sorted."""


@dataclass(frozen=True)
class Corpus:
    """The parts, and which of their records go where.

    Shuffled, a bucket is a range of keys, and so a uniform sample of the whole corpus.
    Unshuffled, a bucket is a part.
    """

    parts: tuple[Part, ...]
    records: int
    """Those within the limits. The last part may hold more."""
    is_cut: bool
    """Whether a limit was reached."""
    shuffle: bool
    markers: int
    key_bits: dict[str, int]
    """By split."""
    held_out: HeldOut | None = None

    def bucket_of(self, split: str, number: int, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """The bucket of each of these keys of part `number`."""
        if not self.shuffle:
            return np.full(len(keys), number, np.int64)
        return np.asarray(keys >> np.uint64(1) >> np.uint64(63 - self.key_bits[split]), np.int64)

    def entries_of(self, split: str, bucket: int, index: Index) -> slice:
        """The inverse of `bucket_of`, for one of `parts_of(bucket)`."""
        if not self.shuffle:
            return slice(None)
        width = 1 << 64 - self.key_bits[split]
        first, last = np.uint64(bucket * width), np.uint64((bucket + 1) * width - 1)
        return slice(index.key.searchsorted(first), index.key.searchsorted(last, "right"))

    def parts_of(self, bucket: int) -> range:
        return range(len(self.parts)) if self.shuffle else range(bucket, bucket + 1)

    def ids_and_fates(self, number: int, index: Index) -> tuple[NDArray[np.uint64], NDArray[np.uint16]]:
        """What becomes of entries of part `number` under this build's settings, of which it knows nothing."""
        ids = index.record + np.uint64(self.parts[number].first_doc_id)
        fate = np.array(index.fate, np.uint16)
        if not self.markers:
            fate[(fate == Fate.STORED) & (index.length == 0)] = Fate.NO_TOKENS
        fate[ids >= self.records] = Fate.PAST_LIMIT
        if self.held_out:
            chosen = self.held_out.doc_ids
            copies = np.flatnonzero((fate == Fate.STORED) & (index.text_hash <= self.held_out.last_hash))
            is_first = chosen.take(chosen.searchsorted(ids[copies]), mode="clip") == ids[copies]
            fate[copies] = np.where(is_first, Fate.VALIDATION, Fate.VALIDATION_COPY)
        return ids, fate


def number_parts(recipe: Recipe, tasks: Iterable[Tokenized]) -> Corpus:
    prefix = Prefix(recipe)
    for task in in_order(tasks):
        prefix.extend(task)
    share = min(1, recipe.settings.val_size / max(1, prefix.documents))
    key_bits = {
        "train": _key_bits(prefix.tokens, prefix.records),
        "validation": _key_bits(int(prefix.tokens * share), recipe.settings.val_size),
    }
    return Corpus(
        tuple(prefix.parts),
        prefix.records,
        prefix.is_complete,
        recipe.settings.shuffle,
        recipe.markers,
        key_bits,
    )


def _key_bits(tokens: int, records: int) -> int:
    return (max(1, -(-tokens // BUCKET_TOKENS), -(-records // BUCKET_RECORDS)) - 1).bit_length()


def in_order(tasks: Iterable[Tokenized]) -> list[Tokenized]:
    return sorted(tasks, key=lambda task: task.number)


def records_by_file(tasks: Iterable[Tokenized], corpus: Corpus) -> dict[str, int]:
    """In the corpus's order, as far as the limits reach."""
    records: collections.Counter[str] = collections.Counter()
    left = corpus.records
    for name, count in (pair for task in in_order(tasks) for pair in task.records.items()):
        if left or not corpus.is_cut:
            records[name] += min(left, count)
            left -= min(left, count)
    return records


def files_without_text(tasks: Iterable[Tokenized]) -> list[str]:
    """For each file that has records but not the text column: where, and which columns it has."""
    tasks = in_order(tasks)
    with_text = {name for task in tasks for name in task.files_with_text}
    return [cause for task in tasks for name, cause in task.missing.items() if name not in with_text]
