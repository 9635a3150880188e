"""Decide: which of a block's documents are kept, given the answers to its offers.

A shared band only makes two documents candidates. The later one is dropped if their signatures agree, and
the earlier one is kept. So a common header drops nothing, and no chain of small edits joins its two ends.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.minhash import BANDS, HASHES, are_alike, band_keys
from shardmill.pipelines.stages.deduplicate.match import FULL_OFFER, OFFER, first_alike, is_shared
from shardmill.pipelines.stages.deduplicate.runs import Rows, join_rows

UNDECIDED = 2**64 - 1
# Of a block's documents with one band. Thousands may share a header, and all their pairs would be too many.
_MOST_COMPARED = 4


def document_type(dedup: str) -> np.dtype[np.void]:
    """`key` is the document's id, and `kept_for` that of the one that stands for it, which may be itself."""
    numbers = [(name, "<u8") for name in ("key", "text_hash", "check", "kept_for", "is_copy", "held_out")]
    return np.dtype([*numbers, ("signature", "u1", (HASHES if dedup == "near" else 0,))])


class Decided(NamedTuple):
    documents: Rows
    """Less those that are kept as they are, and that no other will be compared with."""
    offers: Rows


class _Candidate(NamedTuple):
    doc_id: int
    is_kept: bool
    signature: bytes | None
    """None in the first pass, for a document of another block."""


class _Bands(NamedTuple):
    """Of the signed documents that are neither dropped nor copies."""

    rows: NDArray[np.intp]
    """Their places in the block."""
    groups: NDArray[np.intp]
    """A row of numbers for each, equal where their keys are. An answered key has that answer's number, and
    one that is shared with nothing has -1."""


def first_offers(documents: Rows) -> Rows:
    rows = np.flatnonzero(_is_signed(documents))
    keys = np.concatenate([documents["text_hash"], _keys(documents, rows).ravel()])
    checks = np.concatenate([documents["check"], np.tile(np.arange(BANDS, dtype=np.uint64), len(rows))])
    doc_ids = np.concatenate([documents["key"], documents["key"][rows].repeat(BANDS)])
    firsts = np.flatnonzero(first_alike(keys, checks) == np.arange(len(keys)))
    offers = np.empty(len(firsts), OFFER)
    offers["key"], offers["check"], offers["doc_id"] = keys[firsts], checks[firsts], doc_ids[firsts]
    return offers


def decide(documents: Rows, answers: Rows, parts: int, may_wait: bool) -> Decided:
    """An answer's key is the id of the document that was offered. `parts` are those of a signature."""
    documents = documents.copy()
    of_texts, of_bands = answers[answers["check"] >= BANDS], answers[answers["check"] < BANDS]
    offered = documents["key"].searchsorted(of_texts["key"])
    firsts = first_alike(documents["text_hash"], documents["check"])
    documents["is_copy"][firsts != np.arange(len(documents))] = True
    documents["is_copy"][offered[of_texts["doc_id"] != of_texts["key"]]] = True

    kept_for, is_original = documents["kept_for"], documents["is_copy"] == 0
    bands, keys = _group_bands(documents, of_bands)
    is_compared = np.zeros(len(documents), bool)
    is_compared[bands.rows] = True
    alone = is_original & ~is_compared & (kept_for == UNDECIDED)
    kept_for[alone] = documents["key"][alone]
    if (kept_for[bands.rows] == UNDECIDED).any():
        _compare_in_order(documents, bands, of_bands, parts, may_wait)

    # A copy shares the fate of the first with its text. Without a signature, that one is always kept.
    fates = of_texts["kept_for"] if answers.dtype == FULL_OFFER else np.uint64(UNDECIDED)
    fates = np.where(_is_signed(documents)[offered], fates, of_texts["doc_id"])
    kept_for[offered] = np.where(is_original[offered], kept_for[offered], fates)
    kept_for[:] = np.where(kept_for == UNDECIDED, kept_for[firsts], kept_for)

    offered = offered[_is_signed(documents)[offered]]
    offered = offered[is_original[offered] | (kept_for[offered] == UNDECIDED)]
    of_text = _offers(documents, offered, documents["text_hash"][offered], documents["check"][offered])
    is_needed = is_compared | (kept_for != documents["key"]) | (documents["held_out"] > 0)
    is_needed[offered] = True
    offers = join_rows([of_text, _band_offers(documents, bands, keys, of_bands["check"])], FULL_OFFER)
    return Decided(documents.compress(is_needed), offers)


def _is_signed(documents: Rows) -> NDArray[np.bool_]:
    return np.asarray(documents["signature"].any(axis=1))


def _is_dropped(documents: Rows) -> NDArray[np.bool_]:
    return np.asarray((documents["kept_for"] != documents["key"]) & (documents["kept_for"] != UNDECIDED))


def _keys(documents: Rows, rows: NDArray[np.intp]) -> NDArray[np.uint64]:
    return band_keys(documents["signature"][rows].reshape(len(rows), HASHES))


def _group_bands(documents: Rows, answers: Rows) -> tuple[_Bands, NDArray[np.uint64]]:
    """Only documents that share a band. Also gives the key that each answer is for."""
    offered, numbers = np.unique(documents["key"].searchsorted(answers["key"]), return_inverse=True)
    answered = _keys(documents, offered)[numbers, answers["check"].astype(np.intp)]
    rows = np.flatnonzero(_is_signed(documents) & ~_is_dropped(documents) & (documents["is_copy"] == 0))
    keys = np.concatenate([answered, _keys(documents, rows).ravel()])
    firsts = first_alike(keys, np.zeros(len(keys), np.uint64))
    groups = np.where(is_shared(firsts), firsts, -1)[len(answers) :].reshape(-1, BANDS)
    shares = (groups >= 0).any(axis=1)
    return _Bands(rows[shares], groups[shares]), answered


def _compare_in_order(documents: Rows, bands: _Bands, answers: Rows, parts: int, may_wait: bool) -> None:
    """Sets `kept_for`. Unless a document `may_wait`, only kept ones count against it."""
    kept_for, signatures = documents["kept_for"], documents["signature"]
    is_earlier = answers["doc_id"] != answers["key"]
    earlier: dict[int, list[_Candidate]] = {}
    for row, doc_id, groups in zip(
        bands.rows, documents["key"][bands.rows].tolist(), bands.groups, strict=True
    ):
        signature, lists = signatures[row].tobytes(), []
        for group in set(groups.tolist()) - {-1}:
            if group not in earlier:
                is_answered = group < len(answers) and is_earlier[group]
                earlier[group] = [_candidate_in(answers[group])] if is_answered else []
            lists.append(earlier[group])
        if kept_for[row] == UNDECIDED:
            alike = [
                other
                for other in set().union(*lists)
                if other.signature is None or are_alike(signature, other.signature, parts)
            ]
            if kept := [other.doc_id for other in alike if other.is_kept]:
                kept_for[row] = min(kept)
                continue
            if not (alike and may_wait):
                kept_for[row] = doc_id
        candidate = _Candidate(doc_id, kept_for.item(row) == doc_id, signature)
        for each in lists:
            if len(each) < _MOST_COMPARED:
                each.append(candidate)


def _candidate_in(answer: np.void) -> _Candidate:
    doc_id = int(answer["doc_id"])
    if answer.dtype == OFFER:
        return _Candidate(doc_id, False, None)
    return _Candidate(doc_id, int(answer["kept_for"]) == doc_id, answer["signature"].tobytes())


def _band_offers(
    documents: Rows, bands: _Bands, keys: NDArray[np.uint64], checks: NDArray[np.uint64]
) -> Rows:
    """For each of these answered keys, the first document that has it and is not dropped."""
    is_left = ~_is_dropped(documents)[bands.rows]
    groups, firsts = np.unique(bands.groups[is_left], return_index=True)
    is_answered = (groups >= 0) & (groups < len(keys))
    rows = bands.rows[is_left][firsts[is_answered] // BANDS]
    return _offers(documents, rows, keys[groups[is_answered]], checks[groups[is_answered]])


def _offers(
    documents: Rows, rows: NDArray[np.intp], keys: NDArray[np.uint64], checks: NDArray[np.uint64]
) -> Rows:
    offers = np.empty(len(rows), FULL_OFFER)
    offers["key"], offers["check"] = keys, checks
    offers["doc_id"], offers["kept_for"] = documents["key"][rows], documents["kept_for"][rows]
    offers["signature"] = documents["signature"][rows].reshape(len(rows), HASHES)
    return offers
