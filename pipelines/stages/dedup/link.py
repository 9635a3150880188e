"""Link: from matching rows to edges, and along the edges to the first document of each group.

An edge is keyed by a hash of its later document, whose *owner* is the task with that key in its range. In
each round a task joins up the edges that it has, and points every document at the earliest that it can see.
If it does not own that one, it asks the owner, who answers with an edge that leads further. So a chain's
length shrinks geometrically, and a page with a million copies is asked about once by each task. Meanwhile a
long chain has several edges for each document, up to about the logarithm of its length.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.components import lowest_connected
from shardmill.pipelines.stages.dedup.runs import Kind, Rows, join_rows, make_rows
from shardmill.schemas.hashing import mix


def match(rows: Rows) -> tuple[Rows, Rows]:
    """Of rows with the same hash, the earliest document's, and edges to it in place of the others."""
    order = np.argsort(rows["key"])
    keys = rows["key"][order]
    is_repeat = np.append(False, keys[1:] == keys[:-1])
    if not is_repeat.any():
        return rows, join_rows([])
    is_shared = is_repeat | np.roll(is_repeat, -1)  # Most keys are not, so only these are sorted in full.
    shared = rows.take(order[is_shared])
    shared = shared.take(np.lexsort([shared[name] for name in ("doc_id", "other", "kind", "key")]))
    is_first = np.arange(len(shared)) == 0
    for name in ("key", "kind", "other"):
        is_first[1:] |= shared[name][1:] != shared[name][:-1]
    firsts, later = shared.compress(is_first), shared.compress(~is_first)
    earliest = firsts["doc_id"][np.cumsum(is_first)[~is_first] - 1]
    edges = _edges(later["doc_id"], earliest, later["kind"] == Kind.TEXT)
    return join_rows([rows.take(order[~is_shared]), firsts]), edges


def _edges(doc_ids: NDArray[np.uint64], earlier: object, is_exact: NDArray[np.bool_] | bool) -> Rows:
    return make_rows(mix(doc_ids), doc_ids, earlier, np.where(is_exact, Kind.DUPLICATE, Kind.NEAR_DUPLICATE))


class Linked(NamedTuple):
    edges: Rows
    """One for each document that is not the earliest in sight."""
    messages: Rows
    """Questions, and answers to them."""
    has_news: bool
    """Whether it tells another task of an edge."""


def link(rows: Rows, low: int, high: int) -> Linked:
    """`rows` are all those with keys from `low` to before `high`."""

    def is_owned(keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return (keys >= np.uint64(low)) & (keys <= np.uint64(high - 1))

    kinds = rows["kind"]
    questions = rows.compress(kinds == Kind.QUESTION)
    old = rows.compress((kinds == Kind.DUPLICATE) | (kinds == Kind.NEAR_DUPLICATE))
    edges = join_up(join_rows([old, match(rows.compress(kinds <= Kind.BAND))[1]]))
    if not len(edges):
        return Linked(edges, edges, False)

    asked = edges.take(edges["doc_id"].searchsorted(questions["doc_id"]), mode="clip")
    leads_on = asked["doc_id"] == questions["doc_id"]
    answers = _edges(questions["other"][leads_on], asked["other"][leads_on], False)

    own = edges.compress(is_owned(edges["key"]))
    earliest, asking = np.unique(own["other"], return_index=True)
    asks = make_rows(mix(earliest), earliest, own["doc_id"][asking], Kind.QUESTION)
    messages = join_rows([answers, asks.compress(~is_owned(asks["key"]))])
    return Linked(edges, messages, has_news=bool(len(answers)) or len(own) < len(edges))


def join_up(edges: Rows) -> Rows:
    """In their place, by id, one from each document to the earliest that they connect it with."""
    doc_ids, ends = np.unique(np.concatenate([edges["doc_id"], edges["other"]]), return_inverse=True)
    later, earlier = np.split(ends, 2)
    lowest = lowest_connected(len(doc_ids), later, earlier)
    is_exact = np.zeros(len(doc_ids), bool)
    is_exact[later[edges["kind"] == Kind.DUPLICATE]] = True
    dropped = np.flatnonzero(lowest != np.arange(len(doc_ids)))
    return _edges(doc_ids[dropped], doc_ids[lowest[dropped]], is_exact[dropped])
