"""Count: add up the records by fate and the tokens by bucket, from the parts' indexes alone."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.stages.corpus import Corpus
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.schemas.hashing import mix

_MAX_TASKS = 256


@dataclass
class Tally:
    fates: collections.Counter[Fate] = field(default_factory=collections.Counter)
    repaired: int = 0
    bucket_tokens: collections.Counter[int] = field(default_factory=collections.Counter)
    digest: int = 0
    """Of every stored document's tokens, id and bucket. Being a sum, it ignores how files were cut."""


def count_tasks(corpus: Corpus) -> list[range]:
    """The parts' numbers, dealt out. Each task is sent the whole corpus, so tasks are few."""
    tasks = min(_MAX_TASKS, -(-len(corpus.parts) // 8))
    return [range(first, len(corpus.parts), tasks) for first in range(tasks)]


def count(recipe: Recipe, numbers: range, corpus: Corpus) -> Tally:
    return add_tallies(_count_part(recipe, corpus, number) for number in numbers)


def _count_part(recipe: Recipe, corpus: Corpus, number: int) -> Tally:
    part = corpus.parts[number]
    index, _ = part.open()
    fate = corpus.fates(index)
    stored = fate == Fate.STORED
    bucket = corpus.bucket_of(number, index)[stored]
    buckets, firsts = np.unique(bucket, return_index=True)
    tokens = np.add.reduceat(index.length[stored].astype(np.int64) + recipe.markers, firsts)
    place = mix(index.record[stored] + np.uint64(part.first_doc_id))
    if corpus.shuffle:
        place = mix(place ^ bucket.astype(np.uint64))
    return Tally(
        fates=collections.Counter({Fate(code): int(n) for code, n in enumerate(np.bincount(fate)) if n}),
        repaired=int(index.repaired[stored].sum()),
        bucket_tokens=collections.Counter(dict(zip(buckets.tolist(), tokens.tolist(), strict=True))),
        digest=int(mix(place ^ index.token_hash[stored]).sum()),
    )


def add_tallies(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.fates.update(tally.fates)
        total.repaired += tally.repaired
        total.bucket_tokens.update(tally.bucket_tokens)
        total.digest = (total.digest + tally.digest) % 2**64
    return total
