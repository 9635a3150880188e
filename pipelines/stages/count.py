"""Count: add up the records by status and the tokens by bucket, and set the validation documents apart."""

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import SPLITS, Corpus, Selection, group_parts
from shardmill.pipelines.stages.parts import Part, copy_to_part, read_entries
from shardmill.schemas.manifest import length_edges
from shardmill.schemas.records import ERRORS, RecordStatus

LISTED_BAD_RECORDS = 1000


class CountTask(NamedTuple):
    parts: list[Part]
    selection: Selection
    held_out: NDArray[np.uint64]
    """Those among these parts."""
    keys: int
    """Of the whole corpus."""


@dataclass
class Tally:
    bucket_tokens: dict[str, NDArray[np.int64]]
    lengths: dict[str, NDArray[np.int64]]
    """By split, the documents and their tokens up to each of `length_edges`."""
    statuses: collections.Counter[RecordStatus] = field(default_factory=collections.Counter)
    repaired: int = 0
    bad_records: list[tuple[int, RecordStatus]] = field(default_factory=list)
    """The first few, by id."""
    digest: int = 0
    validation: list[Part] = field(default_factory=list)
    """The held-out documents in parts of their own, so that no writer has to search the corpus for them."""

    @classmethod
    def empty(cls, context: BuildContext, selection: Selection, keys: int) -> "Tally":
        buckets = {
            split: np.zeros(-(-keys // width), np.int64) for split, width in selection.bucket_keys.items()
        }
        bins = len(length_edges(context.settings.max_seq_len))
        return cls(buckets, {split: np.zeros((2, bins), np.int64) for split in SPLITS})

    def add_bad_records(self, more: list[tuple[int, RecordStatus]]) -> None:
        self.bad_records = sorted(self.bad_records + more)[:LISTED_BAD_RECORDS]


def list_counts(context: BuildContext, corpus: Corpus) -> Iterator[CountTask]:
    for parts in group_parts(corpus):
        ids = np.array([parts[0].first_doc_id, parts[-1].first_doc_id + parts[-1].records], np.uint64)
        held_out = corpus.held_out[slice(*corpus.held_out.searchsorted(ids))]
        yield CountTask(parts, corpus.selection, held_out, corpus.parts[-1].high)


def count(context: BuildContext, task: CountTask) -> Tally:
    tally = Tally.empty(context, task.selection, task.keys)
    for part in task.parts:
        _count_part(context, task, part, tally)
    return tally


def _count_part(context: BuildContext, task: CountTask, part: Part, tally: Tally) -> None:
    records, selection = read_entries([part]), task.selection
    ids = records.entries["doc_id"]
    status = records.entries["status"] = selection.statuses(records.entries)
    if len(task.held_out):
        copies = np.flatnonzero(status == RecordStatus.VALIDATION_COPY)
        firsts = copies[
            task.held_out.take(task.held_out.searchsorted(ids[copies]), mode="clip") == ids[copies]
        ]
        status[firsts] = records.entries["status"][firsts] = RecordStatus.VALIDATION
        if len(firsts):
            location = f"{context.workspace.scratch}/validation-{part.first_doc_id}.part"
            tally.validation.append(
                copy_to_part(location, records.take(firsts), context.dtype, part.low, part.high)
            )

    counts = enumerate(np.bincount(status[status != RecordStatus.PAST_LIMIT]))
    tally.statuses.update({RecordStatus(code): int(count) for code, count in counts if count})
    bad = np.flatnonzero(np.isin(status, ERRORS))
    tally.add_bad_records(
        [(int(ids[at]), RecordStatus(status[at])) for at in bad[np.argsort(ids[bad])[:LISTED_BAD_RECORDS]]]
    )
    for split, kept in SPLITS.items():
        entries = records.entries[status == kept]
        lengths = entries["length"].astype(np.int64) + context.markers
        np.add.at(tally.bucket_tokens[split], selection.buckets(split, entries), lengths)
        bins = np.searchsorted(length_edges(context.settings.max_seq_len), lengths)
        np.add.at(tally.lengths[split][0], bins, 1)
        np.add.at(tally.lengths[split][1], bins, lengths)
        tally.repaired += int(entries["repaired"].sum())
        tally.digest += selection.digest(split, entries)


def add_tallies(context: BuildContext, corpus: Corpus, tallies: Iterable[Tally]) -> Tally:
    total = Tally.empty(context, corpus.selection, corpus.parts[-1].high if corpus.parts else 0)
    for tally in tallies:
        total.statuses.update(tally.statuses)
        total.repaired += tally.repaired
        for split, tokens in tally.bucket_tokens.items():
            total.bucket_tokens[split] += tokens
            total.lengths[split] += tally.lengths[split]
        total.add_bad_records(tally.bad_records)
        total.digest = (total.digest + tally.digest) % 2**64
        total.validation += tally.validation
    total.validation.sort(key=lambda part: (part.low, part.location))
    return total
