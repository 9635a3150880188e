"""Sign: gather each block's hashes and signatures from the parts, and make its first offers."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.minhash import BANDS
from shardmill.pipelines.parts.corpus import KEPT, Corpus, Placement, group_parts
from shardmill.pipelines.parts.dedup_index import index_type, number_of, read_index_file
from shardmill.pipelines.parts.part_file import Part, document_hashes, read_entries
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.parts.sidecars import read_signatures
from shardmill.pipelines.stages.deduplicate.decide import UNDECIDED, document_type, first_offers
from shardmill.pipelines.stages.deduplicate.match import OFFER
from shardmill.pipelines.stages.deduplicate.questions import question_offers
from shardmill.pipelines.stages.deduplicate.runs import Rows, join_rows, write_run
from shardmill.schemas.files import StoredFile
from shardmill.schemas.records import RecordStatus

BLOCK_RECORDS = {"exact": 2**20, "near": 2**16}
"""Under `near` it can change which documents are kept, so it must not depend on the machine."""


class SignTask(NamedTuple):
    blocks: range
    """Their first ids."""
    parts: PartList
    placement: Placement


class EarlierTask(NamedTuple):
    """Some whole blocks of an earlier dataset."""

    blocks: range
    first_id: int
    """That which its first record has here."""
    files: list[StoredFile]
    partitions: list[int]


class NewRuns(NamedTuple):
    messages: list[Part]
    """Offers, or answers."""
    blocks: list[Part]
    """Their keys are documents' ids."""
    has_undecided: bool = True


def first_ids(context: BuildContext) -> list[int]:
    """In this stage, the earlier datasets' records come first. Each one's first id, and then the corpus's."""
    size = BLOCK_RECORDS[context.settings.dedup]
    records = (-(-each.records // size) * size for each in context.dedup_against)
    return list(itertools.accumulate(records, initial=0))


def list_signers(context: BuildContext, corpus: Corpus) -> Iterator[SignTask | EarlierTask]:
    size = BLOCK_RECORDS[context.settings.dedup]
    yield from tasks_for_blocks(corpus, size)
    for earlier, first_id in zip(context.dedup_against, first_ids(context), strict=False):
        (files, partitions), per_file = earlier.read_list(), earlier.records_per_file
        span = math.lcm(size, per_file)
        spans: dict[int, list[StoredFile]] = {}
        for file in files:
            spans.setdefault(number_of(file) * per_file // span, []).append(file)
        for number, own in spans.items():
            yield EarlierTask(range(number * span, (number + 1) * span, size), first_id, own, partitions)


def tasks_for_blocks(corpus: Corpus, size: int) -> Iterator[SignTask]:
    """A task has the blocks that start in a group of parts."""
    part_ids = [part.first_doc_id for part in corpus.parts.read()]
    starts = [part_ids[group.start] for group in group_parts(corpus.parts)]
    for start, stop in itertools.pairwise([*starts, corpus.placement.records]):
        if blocks := range(-(-start // size) * size, stop, size):
            bounds = bisect.bisect(part_ids, blocks[0]) - 1, bisect.bisect_left(part_ids, blocks[-1] + size)
            yield SignTask(blocks, corpus.parts.between(*bounds), corpus.placement)


def sign(context: BuildContext, task: SignTask | EarlierTask) -> NewRuns:
    written, size = NewRuns([], []), task.blocks.step
    if isinstance(task, SignTask):
        blocks, first_id = read_blocks(context, task), first_ids(context)[-1]
        is_alone = not first_id and task.placement.records <= size
    else:
        blocks, first_id, is_alone = _earlier_blocks(context, task), task.first_id, False
    for start, rows in blocks:
        block = np.zeros(len(rows), document_type(context.settings.dedup))
        block["key"], low = rows["key"] + np.uint64(first_id), first_id + start
        block["kept_for"] = UNDECIDED if isinstance(task, SignTask) else block["key"]
        for name in ("text_hash", "check", "signature"):
            block[name] = rows[name]
        location = f"{context.workspace.scratch}/{low}-signed"
        written.blocks.extend(write_run(f"{location}.block", block, low, low + size))
        if is_alone:
            continue
        offers = first_offers(block)
        if context.follows_earlier_splits:
            held_out = None if isinstance(task, SignTask) else rows["held_out"] > 0
            offers = join_rows([offers, question_offers(block, held_out)], OFFER)
        written.messages.extend(write_run(f"{location}.offers", offers))
    return written


def read_blocks(context: BuildContext, task: SignTask) -> Iterator[tuple[int, Rows]]:
    """Each block's first id, and its documents as the index has them."""
    parts, size, dtype = task.parts.read(), task.blocks.step, index_type(context.settings.dedup == "near")
    held = join_rows([], dtype)
    for start in task.blocks:
        pieces = [held]
        while parts and parts[0].first_doc_id < start + size:
            pieces.append(_documents_of(task.placement, parts.pop(0), dtype))
        held = join_rows(pieces, dtype) if len(pieces) > 1 else held
        _, block, held = np.split(held, held["key"].searchsorted(np.array([start, start + size], np.uint64)))
        yield start, block


def _earlier_blocks(context: BuildContext, task: EarlierTask) -> Iterator[tuple[int, Rows]]:
    is_near = context.settings.dedup == "near"
    rows = join_rows([read_index_file(file, is_near) for file in task.files], index_type(is_near))
    if task.partitions:
        rows = rows.compress(np.isin(rows["partition"], np.array(task.partitions, np.uint64)))
    return zip(
        task.blocks,
        np.split(rows, rows["key"].searchsorted(np.array(task.blocks[1:], np.uint64))),
        strict=True,
    )


def _documents_of(placement: Placement, part: Part, dtype: np.dtype[np.void]) -> Rows:
    entries = read_entries([part]).entries
    statuses, order = placement.statuses(entries), np.argsort(entries["doc_id"])
    order = order[np.isin(statuses[order], KEPT)]
    entries, documents = entries.take(order), np.zeros(len(order), dtype)
    documents["held_out"] = statuses[order] != RecordStatus.STORED
    documents["key"], documents["partition"] = entries["doc_id"], entries["partition"]
    documents["text_hash"] = document_hashes(entries)
    documents["check"] = np.maximum(entries["detail"], BANDS)  # The lower numbers are the bands'.
    if documents["signature"].size:
        documents["signature"] = read_signatures(part)[entries["doc_id"] - np.uint64(part.first_doc_id)]
    return documents
