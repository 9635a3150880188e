"""Hold out: choose the validation documents by a hash of their text, so that no copy stays in training.

The choice ignores the seed and the tokenizer, so builds that differ in those hold out the same documents.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Corpus, Selection, group_parts
from shardmill.pipelines.stages.parts import KEYS, Part


class Candidates(NamedTuple):
    """The `val_size` lowest distinct hashes so far, in order, and the first document that has each."""

    text_hash: NDArray[np.uint64]
    doc_id: NDArray[np.uint64]


def list_searches(context: BuildContext, corpus: Corpus) -> list[tuple[list[Part], Selection]]:
    return [(parts, corpus.selection) for parts in group_parts(corpus)]


def find_candidates(context: BuildContext, task: tuple[list[Part], Selection]) -> Candidates:
    parts, selection = task
    found = (selection.read("train", [part], 0, KEYS).entries for part in parts)
    return _lowest(
        context.settings.val_size, (Candidates(each["text_hash"], each["doc_id"]) for each in found)
    )


def hold_out(context: BuildContext, corpus: Corpus, groups: Iterable[Candidates]) -> Corpus:
    chosen = _lowest(context.settings.val_size, groups)
    if not len(chosen.doc_id):
        return corpus
    selection = corpus.selection._replace(last_held_out=int(chosen.text_hash[-1]))
    return dataclasses.replace(corpus, selection=selection, held_out=np.sort(chosen.doc_id))


def _lowest(size: int, groups: Iterable[Candidates]) -> Candidates:
    best = Candidates(np.empty(0, np.uint64), np.empty(0, np.uint64))
    for group in groups:
        close = group.text_hash <= best.text_hash[-1] if len(best.doc_id) == size else slice(None)
        hashes, ids = (np.concatenate([old, new[close]]) for old, new in zip(best, group, strict=True))
        order = np.lexsort((ids, hashes))
        firsts = order[np.unique(hashes[order], return_index=True)[1][:size]]
        best = Candidates(hashes[firsts], ids[firsts])
    return best
