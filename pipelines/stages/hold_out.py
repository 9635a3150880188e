"""Hold out: choose the validation documents by a hash of their text, so that no copy stays in training.

The choice ignores the seed and the tokenizer, so builds that differ in those hold out the same documents.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.stages.corpus import Corpus, HeldOut
from shardmill.pipelines.stages.recipe import Recipe


class Candidates(NamedTuple):
    """The `val_size` lowest distinct hashes so far, in order, and the first document that has each."""

    text_hash: NDArray[np.uint64]
    doc_id: NDArray[np.uint64]


def find_candidates(recipe: Recipe, numbers: range, corpus: Corpus) -> Candidates:
    def in_part(number: int) -> Candidates:
        index, _ = corpus.parts[number].open()
        ids, fate = corpus.ids_and_fates(number, index)
        return Candidates(index.text_hash[fate == Fate.STORED], ids[fate == Fate.STORED])

    return merge_candidates(recipe.settings.val_size, map(in_part, numbers))


def merge_candidates(size: int, groups: Iterable[Candidates]) -> Candidates:
    best = Candidates(np.empty(0, np.uint64), np.empty(0, np.uint64))
    for group in groups:
        close = group.text_hash <= best.text_hash[-1] if len(best.doc_id) == size else slice(None)
        hashes, ids = (np.concatenate([old, new[close]]) for old, new in zip(best, group, strict=True))
        order = np.lexsort((ids, hashes))
        firsts = order[np.unique(hashes[order], return_index=True)[1][:size]]
        best = Candidates(hashes[firsts], ids[firsts])
    return best


def hold_out(recipe: Recipe, chosen: Candidates, corpus: Corpus) -> Corpus:
    if not len(chosen.doc_id):
        return corpus
    return dataclasses.replace(corpus, held_out=HeldOut(chosen.text_hash[-1], np.sort(chosen.doc_id)))
