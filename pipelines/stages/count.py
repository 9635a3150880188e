"""Count: add up the records by status and the tokens by bucket, and set documents apart.

The validation documents are copied into parts of their own, so that no writer has to search the corpus for
them. With partitions, all documents are, under new keys (parts/partitions.py).
"""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts import part_file
from shardmill.pipelines.parts.corpus import KEPT, SPLITS, Corpus, Placement, group_parts, read_hashes
from shardmill.pipelines.parts.part_file import (
    KEYS,
    Documents,
    Entries,
    HeldOut,
    Part,
    document_hashes,
    lay_out_copy,
    read_entries,
)
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.parts.partitions import Numbers, Partitions
from shardmill.pipelines.stage import Round
from shardmill.pipelines.storage.staged import StagedInput
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.records import ERRORS, RecordStatus
from shardmill.schemas.splits import length_edges

LISTED_BAD_RECORDS = 1000


class CountTask(NamedTuple):
    parts: PartList
    placement: Placement
    held_out: NDArray[np.uint64]
    """Those among these parts."""
    keys: int
    """Of the whole corpus."""
    partitions: Partitions | None
    held_out_hashes: StagedInput | None
    held_out_by_source: StagedInput | None
    weights_before: Numbers | None


@dataclass
class Tally:
    bucket_tokens: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    lengths: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """By split: for each partition, the documents and their tokens up to each of `length_edges`."""
    repaired: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """By split, for each partition."""
    statuses: collections.Counter[RecordStatus] = field(default_factory=collections.Counter)
    held_out_earlier: int = 0
    """Of the documents that are not trained on, those that a dataset of --dedup-against decided."""
    too_long_tokens: int = 0
    longest: int = 0
    """Of the documents that are too long."""
    bad_records: list[tuple[int, RecordStatus]] = field(default_factory=list)
    """The first few, by id."""
    digest: int = 0
    copies: dict[str, list[Part]] = field(default_factory=dict)
    """By split."""

    def add(self, other: "Tally") -> None:
        for name in ("bucket_tokens", "lengths", "repaired"):
            ours, theirs = getattr(self, name), getattr(other, name)
            ours |= {split: ours.get(split, 0) + counts for split, counts in theirs.items()}
        self.statuses.update(other.statuses)
        self.held_out_earlier += other.held_out_earlier
        self.too_long_tokens += other.too_long_tokens
        self.longest = max(self.longest, other.longest)
        self.add_bad_records(other.bad_records)
        self.digest = (self.digest + other.digest) % 2**64
        for split, parts in other.copies.items():
            self.copies.setdefault(split, []).extend(parts)

    def add_bad_records(self, more: list[tuple[int, RecordStatus]]) -> None:
        self.bad_records = sorted(self.bad_records + more)[:LISTED_BAD_RECORDS]


class Counted(NamedTuple):
    corpus: Corpus
    tally: Tally


def list_counts(context: BuildContext, corpus: Corpus) -> Iterator[CountTask]:
    parts = corpus.parts.read()
    for group, weights in itertools.zip_longest(group_parts(corpus.parts), corpus.weights_before):
        first, last = parts[group.start], parts[group.stop - 1]
        ids = np.array([first.first_doc_id, last.first_doc_id + last.records], np.uint64)
        held_out = corpus.held_out[slice(*corpus.held_out.searchsorted(ids))]
        hashes = corpus.held_out_hashes, corpus.held_out_by_source
        yield CountTask(group, corpus.placement, held_out, corpus.keys, corpus.partitions, *hashes, weights)


def count(context: BuildContext, task: CountTask) -> Tally:
    widths, bins = task.placement.bucket_keys, len(length_edges(context.settings.max_seq_len))
    partitions = len(task.partitions.names) if task.partitions else 1
    tally = Tally(
        {split: np.zeros(-(-task.keys // width), np.int64) for split, width in widths.items()},
        {split: np.zeros((partitions, 2, bins), np.int64) for split in SPLITS},
        {split: np.zeros(partitions, np.int64) for split in SPLITS},
    )
    hashes, by_source = read_hashes(task.held_out_hashes), read_hashes(task.held_out_by_source)
    weights = None if task.weights_before is None else task.weights_before.copy()
    copiers = {split: _Copier(context, split, tally) for split in SPLITS}
    for part in task.parts.read():
        records = read_entries([part])
        status = records.entries["status"] = _statuses(task, records.entries, hashes)
        if _is_among(document_hashes(records.entries), by_source)[status == RecordStatus.STORED].any():
            raise ConfigError(
                "one of these datasets trains on documents that another has in validation. Pass "
                "--dedup exact, which keeps only the copy in validation"
            )
        _count_records(records.entries, tally)
        places = None
        if task.partitions and weights is not None:
            is_placed, places = np.isin(status, KEPT), np.zeros(len(status), np.int64)
            places[is_placed] = task.partitions.place(records.entries[is_placed], weights)
        for split, kept in SPLITS.items():
            documents = records.take(status == kept)
            if task.partitions:
                own_places = None if places is None else places[status == kept]
                documents.entries["key"] = task.partitions.keys_for(split, documents.entries, own_places)
                copiers[split].add(documents)
            elif split == "validation":
                copiers[split].store([documents], part.low, part.high)
            _count_documents(context, task, split, documents.entries, tally)
    for copier in copiers.values():
        copier.flush()
    return tally


def _statuses(task: CountTask, entries: Entries, held_out_hashes: NDArray[np.uint64]) -> NDArray[np.uint16]:
    status = task.placement.statuses(entries)
    is_held_out = _is_among(entries["text_hash"], held_out_hashes)
    status[(status == RecordStatus.STORED) & is_held_out] = RecordStatus.VALIDATION_COPY
    copies = np.flatnonzero(status == RecordStatus.VALIDATION_COPY)
    status[copies[_is_among(entries["doc_id"][copies], task.held_out)]] = RecordStatus.VALIDATION
    return status


def _is_among(values: NDArray[np.uint64], in_order: NDArray[np.uint64]) -> NDArray[np.bool_]:
    if not len(in_order):
        return np.zeros(len(values), bool)
    return np.asarray(in_order.take(in_order.searchsorted(values), mode="clip") == values)


def _count_records(entries: Entries, tally: Tally) -> None:
    ids, status = entries["doc_id"], entries["status"]
    counts = enumerate(np.bincount(status[status != RecordStatus.PAST_LIMIT]))
    tally.statuses.update({RecordStatus(code): int(count) for code, count in counts if count})
    bad = np.flatnonzero(np.isin(status, ERRORS))
    tally.add_bad_records(
        [(int(ids[at]), RecordStatus(status[at])) for at in bad[np.argsort(ids[bad])[:LISTED_BAD_RECORDS]]]
    )
    tally.held_out_earlier += int(np.isin(status[entries["held_out"] == HeldOut.EARLIER], KEPT).sum())
    too_long = entries["length"][status == RecordStatus.TOO_LONG]
    tally.too_long_tokens += int(too_long.sum())
    tally.longest = max(tally.longest, int(too_long.max(initial=0)))


def _count_documents(
    context: BuildContext, task: CountTask, split: str, entries: Entries, tally: Tally
) -> None:
    lengths = entries["length"].astype(np.int64) + context.markers
    numbers = task.partitions.numbers_of(entries) if task.partitions else np.zeros(len(entries), np.intp)
    np.add.at(tally.bucket_tokens[split], task.placement.buckets(split, entries), lengths)
    bins = np.searchsorted(length_edges(context.settings.max_seq_len), lengths)
    np.add.at(tally.lengths[split][:, 0], (numbers, bins), 1)
    np.add.at(tally.lengths[split][:, 1], (numbers, bins), lengths)
    np.add.at(tally.repaired[split], numbers[entries["repaired"] > 0], 1)
    tally.digest += task.placement.digest(split, entries, context.columns)


class _Copier:
    """Each bucket will read from every part, so it joins small ones."""

    def __init__(self, context: BuildContext, split: str, tally: Tally) -> None:
        self._context, self._split, self._tally = context, split, tally
        self._waiting, self._size = list[Documents](), 0

    def add(self, documents: Documents) -> None:
        size = (
            documents.entries.nbytes
            + int(documents.entries["length"].sum()) * self._context.part_dtype.itemsize
        )
        if self._size + size > part_file.PART_BYTES:
            self.flush()
        self._waiting.append(documents)
        self._size += size

    def flush(self) -> None:
        self.store(self._waiting, 0, KEYS)
        self._waiting, self._size = [], 0

    def store(self, several: list[Documents], low: int, high: int) -> None:
        if not any(len(each.entries) for each in several):
            return
        context, documents = self._context, Documents.join(several)
        location = f"{context.workspace.scratch}/{self._split}-{documents.parts[0].first_doc_id}.part"
        with_index = bool(context.settings.partition_by)
        copy, chunks = lay_out_copy(location, documents, context.part_dtype, low, high, with_index)
        context.workspace.storage.write(location, chunks)
        self._tally.copies.setdefault(self._split, []).append(copy)


def with_tally(context: BuildContext, corpus: Corpus, tally: Tally) -> Counted:
    return Counted(corpus, tally)


ACTIONS = (Round(list_counts, count, with_tally, total=Tally),)
