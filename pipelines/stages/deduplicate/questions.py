"""Questions: a new answer to an earlier dataset's question is no copy, but must stay in the same split.

The first pass also offers each document's validation key. Its `check` says the side: an earlier dataset
offers the key for the side that it has, and the corpus for both.
"""

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.parts.dedup_index import validation_hashes
from shardmill.pipelines.parts.part_file import HeldOut
from shardmill.pipelines.stages.deduplicate.match import OFFER
from shardmill.pipelines.stages.deduplicate.runs import Rows, join_rows

# The later one wins, where two earlier datasets disagree.
CHECKS = {HeldOut.NEVER: np.uint64(2**64 - 2), HeldOut.EARLIER: np.uint64(2**64 - 1)}


def question_offers(documents: Rows, held_out: NDArray[np.bool_] | None) -> Rows:
    """`held_out` is known for an earlier dataset's documents."""
    offers = []
    for side, check in CHECKS.items():
        own = documents if held_out is None else documents.compress(held_out == (side == HeldOut.EARLIER))
        keys, firsts = np.unique(validation_hashes(own), return_index=True)
        offers.append(rows := np.empty(len(keys), OFFER))
        rows["key"], rows["check"], rows["doc_id"] = keys, check, own["key"][firsts]
    return join_rows(offers, OFFER)


def take_sides(documents: Rows, answers: Rows, first_own_id: int) -> Rows:
    """Sets `held_out` in the corpus's documents, and gives the answers that are not about questions."""
    is_earlier = (answers["doc_id"] < first_own_id) & (answers["key"] >= first_own_id)
    for side, check in CHECKS.items():
        if len(offered := answers["key"][is_earlier & (answers["check"] == check)]):
            hashes = validation_hashes(documents)
            documents["held_out"][np.isin(hashes, hashes[documents["key"].searchsorted(offered)])] = side
    return answers.compress(answers["check"] < min(CHECKS.values()))
