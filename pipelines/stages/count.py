"""Count: add up the records by fate and the tokens by bucket, and set the validation documents apart."""

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.sources.base import ERRORS, Fate
from shardmill.pipelines.stages.corpus import SPLITS, Corpus, Sieve, group_parts
from shardmill.pipelines.stages.parts import Part, copy_to_part, read_entries
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.schemas.manifest import length_edges

LISTED_BAD_RECORDS = 1000


class CountTask(NamedTuple):
    parts: list[Part]
    sieve: Sieve
    held_out: NDArray[np.uint64]
    """Those among these parts."""
    keys: int
    """Of the whole corpus."""


@dataclass
class Tally:
    bucket_tokens: dict[str, NDArray[np.int64]]
    lengths: dict[str, NDArray[np.int64]]
    """By split, the documents and their tokens up to each of `length_edges`."""
    fates: collections.Counter[Fate] = field(default_factory=collections.Counter)
    repaired: int = 0
    bad_records: list[tuple[int, Fate]] = field(default_factory=list)
    """The first few, by id."""
    digest: int = 0
    validation: list[Part] = field(default_factory=list)
    """The held-out documents in parts of their own, so that no writer has to search the corpus for them."""

    @classmethod
    def empty(cls, recipe: Recipe, sieve: Sieve, keys: int) -> "Tally":
        buckets = {split: np.zeros(-(-keys // width), np.int64) for split, width in sieve.bucket_keys.items()}
        bins = len(length_edges(recipe.settings.max_seq_len))
        return cls(buckets, {split: np.zeros((2, bins), np.int64) for split in SPLITS})

    def add_bad_records(self, more: list[tuple[int, Fate]]) -> None:
        self.bad_records = sorted(self.bad_records + more)[:LISTED_BAD_RECORDS]


def list_counts(recipe: Recipe, corpus: Corpus) -> Iterator[CountTask]:
    for parts in group_parts(corpus):
        ids = np.array([parts[0].first_doc_id, parts[-1].first_doc_id + parts[-1].records], np.uint64)
        held_out = corpus.held_out[slice(*corpus.held_out.searchsorted(ids))]
        yield CountTask(parts, corpus.sieve, held_out, corpus.parts[-1].high)


def count(recipe: Recipe, task: CountTask) -> Tally:
    tally = Tally.empty(recipe, task.sieve, task.keys)
    for part in task.parts:
        _count_part(recipe, task, part, tally)
    return tally


def _count_part(recipe: Recipe, task: CountTask, part: Part, tally: Tally) -> None:
    records, sieve = read_entries([part]), task.sieve
    ids = records.entries["doc_id"]
    fate = records.entries["fate"] = sieve.fates(records.entries)
    if len(task.held_out):
        copies = np.flatnonzero(fate == Fate.VALIDATION_COPY)
        firsts = copies[
            task.held_out.take(task.held_out.searchsorted(ids[copies]), mode="clip") == ids[copies]
        ]
        fate[firsts] = records.entries["fate"][firsts] = Fate.VALIDATION
        if len(firsts):
            location = f"{recipe.workspace.scratch}/validation-{part.first_doc_id}.part"
            tally.validation.append(
                copy_to_part(location, records.take(firsts), recipe.dtype, part.low, part.high)
            )

    counts = enumerate(np.bincount(fate[fate != Fate.PAST_LIMIT]))
    tally.fates.update({Fate(code): int(count) for code, count in counts if count})
    bad = np.flatnonzero(np.isin(fate, ERRORS))
    tally.add_bad_records(
        [(int(ids[at]), Fate(fate[at])) for at in bad[np.argsort(ids[bad])[:LISTED_BAD_RECORDS]]]
    )
    for split, kept in SPLITS.items():
        entries = records.entries[fate == kept]
        lengths = entries["length"].astype(np.int64) + recipe.markers
        np.add.at(tally.bucket_tokens[split], sieve.buckets(split, entries), lengths)
        bins = np.searchsorted(length_edges(recipe.settings.max_seq_len), lengths)
        np.add.at(tally.lengths[split][0], bins, 1)
        np.add.at(tally.lengths[split][1], bins, lengths)
        tally.repaired += int(entries["repaired"].sum())
        tally.digest += sieve.digest(split, entries)


def add_tallies(recipe: Recipe, corpus: Corpus, tallies: Iterable[Tally]) -> Tally:
    total = Tally.empty(recipe, corpus.sieve, corpus.parts[-1].high if corpus.parts else 0)
    for tally in tallies:
        total.fates.update(tally.fates)
        total.repaired += tally.repaired
        for split, tokens in tally.bucket_tokens.items():
            total.bucket_tokens[split] += tokens
            total.lengths[split] += tally.lengths[split]
        total.add_bad_records(tally.bad_records)
        total.digest = (total.digest + tally.digest) % 2**64
        total.validation += tally.validation
    total.validation.sort(key=lambda part: (part.low, part.location))
    return total
