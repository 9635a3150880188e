"""Count: add up the records by fate and the tokens by bucket, from the parts' indexes alone."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from shardmill.pipelines.sources.base import ERRORS, Fate
from shardmill.pipelines.stages.corpus import SPLITS, Corpus
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.schemas.hashing import derive_key, mix

LISTED_BAD_RECORDS = 1000
_MAX_TASKS = 256


@dataclass
class Tally:
    fates: collections.Counter[Fate] = field(default_factory=collections.Counter)
    repaired: int = 0
    bucket_tokens: dict[str, collections.Counter[int]] = field(
        default_factory=lambda: {split: collections.Counter() for split in SPLITS}
    )
    bad_records: list[tuple[int, Fate]] = field(default_factory=list)
    """The first few, by id."""
    digest: int = 0
    """Of every stored document's tokens, id and bucket. Being a sum, it ignores how files were cut."""


def count_tasks(corpus: Corpus) -> list[range]:
    """The parts' numbers, dealt out. Each task is sent the whole corpus, so tasks are few."""
    tasks = min(_MAX_TASKS, -(-len(corpus.parts) // 8))
    return [range(first, len(corpus.parts), tasks) for first in range(tasks)]


def count(recipe: Recipe, numbers: range, corpus: Corpus) -> Tally:
    return add_tallies(_count_part(recipe, corpus, number) for number in numbers)


def _count_part(recipe: Recipe, corpus: Corpus, number: int) -> Tally:
    index, _ = corpus.parts[number].open()
    ids, fate = corpus.ids_and_fates(number, index)
    tally = Tally()
    counts = enumerate(np.bincount(fate[fate != Fate.PAST_LIMIT]))
    tally.fates.update({Fate(code): int(count) for code, count in counts if count})
    bad = np.flatnonzero(np.isin(fate, ERRORS))
    tally.bad_records = [
        (int(ids[at]), Fate(fate[at])) for at in bad[np.argsort(ids[bad])[:LISTED_BAD_RECORDS]]
    ]
    for split, kept in SPLITS.items():
        stored = fate == kept
        bucket = corpus.bucket_of(split, number, index.key[stored])
        buckets, firsts = np.unique(bucket, return_index=True)
        tokens = np.add.reduceat(index.length[stored].astype(np.int64) + recipe.markers, firsts)
        tally.bucket_tokens[split].update(dict(zip(buckets.tolist(), tokens.tolist(), strict=True)))
        tally.repaired += int(index.repaired[stored].sum())
        place = mix(ids[stored] ^ derive_key(split))
        if corpus.shuffle:
            place = mix(place ^ bucket.astype(np.uint64))
        tally.digest += int(mix(place ^ index.token_hash[stored]).sum())
    return tally


def add_tallies(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.fates.update(tally.fates)
        total.repaired += tally.repaired
        for split, tokens in tally.bucket_tokens.items():
            total.bucket_tokens[split].update(tokens)
        total.bad_records = sorted(total.bad_records + tally.bad_records)[:LISTED_BAD_RECORDS]
        total.digest = (total.digest + tally.digest) % 2**64
    return total
