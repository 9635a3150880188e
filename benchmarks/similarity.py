"""True Jaccard similarities of a corpus, by plain sets of 5-grams, to judge what --dedup near dropped."""

import collections
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?=\w)[{_UNSPACED}]|[^\W_{_UNSPACED}]+")

Grams = NDArray[np.int64]


def read_grams(folder: Path) -> list[Grams]:
    """The distinct 5-grams of each record, in the corpus's order."""
    documents = []
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.open("rb"):
            words = _WORD.findall(json.loads(line)["text"].casefold())
            grams = zip(*(words[at:] for at in range(5)), strict=False)
            documents.append(np.unique(np.fromiter(map(hash, grams), np.int64)))
    return documents


def jaccard(one: Grams, other: Grams) -> float:
    shared = len(np.intersect1d(one, other, assume_unique=True))
    return shared / (len(one) + len(other) - shared) if len(one) or len(other) else 1


def pairs_above(documents: list[Grams], least: float) -> Iterator[tuple[int, int]]:
    """All of them. Two such sets must share one of their rarest `1 - least`, so only those are looked up."""
    grams, counts = np.unique(np.concatenate(documents), return_counts=True)
    holders: dict[int, list[int]] = collections.defaultdict(list)
    for number, own in enumerate(documents):
        own_counts = counts[grams.searchsorted(own)]
        rarest = np.argsort(own_counts, kind="stable")[: len(own) - int(least * len(own)) + 1]
        lists = [holders[gram] for gram in own[rarest[own_counts[rarest] > 1]].tolist()]
        for earlier in set().union(*lists):
            if jaccard(documents[earlier], own) > least:
                yield earlier, number
        for each in lists:
            each.append(number)
