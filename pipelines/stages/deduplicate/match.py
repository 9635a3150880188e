"""Match: answer each block's offer of a key with the first document in the corpus that has that key."""

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.minhash import HASHES
from shardmill.pipelines.stages.deduplicate.runs import Rows

OFFER = np.dtype([("key", "<u8"), ("check", "<u8"), ("doc_id", "<u8")])
"""`check` is the band's number, or more bits of the text's hash. Few keys are shared, so the first pass
offers no more than this. An answer is the first document's offer, keyed by the document that it answers."""
FULL_OFFER = np.dtype([*OFFER.descr, ("kept_for", "<u8"), ("signature", "u1", HASHES)])


def match(offers: Rows, key_step: int, first_own_id: int) -> Rows:
    """A key that only one block offers, or only earlier datasets, gets no answer, nor is offered again."""
    firsts = first_alike(offers["key"], offers["check"], offers["doc_id"])
    shared = np.flatnonzero(is_shared(firsts))
    is_wanted = np.zeros(len(offers), bool)
    is_wanted[firsts[shared[offers["doc_id"][shared] >= first_own_id]]] = True
    shared = shared[is_wanted[firsts[shared]]]
    answers = offers.take(firsts[shared])
    answers["key"] = offers["doc_id"][shared] * np.uint64(key_step)
    return answers


def first_alike(
    keys: NDArray[np.uint64], checks: NDArray[np.uint64], ranks: NDArray[np.uint64] | None = None
) -> NDArray[np.intp]:
    """For each row, the first with the same key and check: by `ranks`, or else in the order given."""
    order, firsts = np.argsort(keys), np.arange(len(keys))
    in_order = keys[order]
    is_repeat = np.zeros(len(keys), bool)
    is_repeat[1:] = in_order[1:] == in_order[:-1]
    shared = order[is_repeat | np.roll(is_repeat, -1)]  # Most keys are not, so only these are sorted in full.
    shared = shared[np.lexsort([shared if ranks is None else ranks[shared], checks[shared], keys[shared]])]
    is_first = np.ones(len(shared), bool)
    is_first[1:] = (keys[shared[1:]] != keys[shared[:-1]]) | (checks[shared[1:]] != checks[shared[:-1]])
    firsts[shared] = shared[is_first][np.cumsum(is_first) - 1]
    return firsts


def is_shared(firsts: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Which rows have their first in common with another."""
    return np.asarray(np.bincount(firsts, minlength=len(firsts))[firsts] > 1)
