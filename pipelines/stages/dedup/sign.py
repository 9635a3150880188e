"""Sign: for each document, a row with the hash of its text and, under `near`, one for each MinHash band."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.curation.minhash import BANDS
from shardmill.pipelines.stages.annexes import read_bands
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Corpus, Selection, group_parts
from shardmill.pipelines.stages.dedup import runs
from shardmill.pipelines.stages.dedup.link import join_up, match
from shardmill.pipelines.stages.dedup.runs import Kind, Rows, join_rows, make_rows, write_run
from shardmill.pipelines.stages.part_list import PartList
from shardmill.pipelines.stages.parts import KEYS, Part


class SignTask(NamedTuple):
    parts: PartList
    selection: Selection


class NewRuns(NamedTuple):
    runs: list[Part]
    has_news: bool = True


def list_signers(context: BuildContext, corpus: Corpus) -> list[SignTask]:
    return [SignTask(parts, corpus.selection) for parts in group_parts(corpus.parts)]


def sign(context: BuildContext, task: SignTask) -> NewRuns:
    written: list[Part] = []
    held: list[Rows] = []

    def store() -> None:
        rows = join_rows(held)
        held.clear()
        # However many copies a page has, a run then has its keys only once.
        firsts, edges = match(rows)
        location = f"{context.workspace.scratch}/{task.parts.start}-{len(written)}-signed.rows"
        written.extend(write_run(location, join_rows([firsts, join_up(edges)])))

    for part in task.parts.read():
        for rows in _rows_of(context, task.selection, part):
            if sum(map(len, held)) + len(rows) > runs.MOST_ROWS:
                store()
            held.append(rows)
    store()
    return NewRuns(written)


def _rows_of(context: BuildContext, selection: Selection, part: Part) -> Iterator[Rows]:
    entries = selection.read("train", [part], 0, KEYS).entries
    for at in range(0, len(entries), runs.MOST_ROWS):
        some = entries[at : at + runs.MOST_ROWS]
        yield make_rows(some["text_hash"], some["doc_id"], some["detail"], Kind.TEXT)
    if context.settings.dedup == "near":
        signed, step = read_bands(part), max(1, runs.MOST_ROWS // BANDS)
        is_document = np.zeros(part.records, bool)
        is_document[entries["doc_id"] - np.uint64(part.first_doc_id)] = True
        for at in range(0, len(signed), step):
            some = signed[at : at + step]
            some = some.compress(is_document[some["record"]])
            doc_ids = np.repeat(some["record"] + np.uint64(part.first_doc_id), BANDS)
            yield make_rows(some["bands"].ravel(), doc_ids, np.tile(np.arange(BANDS), len(some)), Kind.BAND)
