"""Drop: mark the duplicates in copies of their parts' entries. The cache stays as it is."""

import bisect
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.corpus import Corpus, group_parts
from shardmill.pipelines.parts.part_file import HeldOut, Part, stored_entries
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.stages.deduplicate.decide import document_type
from shardmill.pipelines.stages.deduplicate.rounds import Matches
from shardmill.pipelines.stages.deduplicate.runs import read_runs
from shardmill.pipelines.stages.deduplicate.sign import first_ids
from shardmill.schemas.records import RecordStatus


class DropTask(NamedTuple):
    parts: PartList
    blocks: PartList


class Revised(NamedTuple):
    start: int
    parts: list[Part]


def _overlapping(blocks: list[Part], first: Part, last: Part, first_id: int) -> tuple[int, int]:
    """Where the blocks with documents of these parts start, and stop. `first_id` is the corpus's."""
    low, high = first_id + first.first_doc_id, first_id + last.first_doc_id + last.records
    start = bisect.bisect_right(blocks, low, key=lambda block: block.high)
    return start, bisect.bisect_left(blocks, high, key=lambda block: block.low)


def list_drops(context: BuildContext, matches: Matches) -> Iterator[DropTask]:
    if blocks := matches.blocks.read():
        parts = matches.corpus.parts.read()
        for group in group_parts(matches.corpus.parts):
            bounds = _overlapping(blocks, parts[group.start], parts[group.stop - 1], first_ids(context)[-1])
            yield DropTask(group, matches.blocks.between(*bounds))


def drop(context: BuildContext, task: DropTask) -> Revised:
    blocks = task.blocks.read()
    return Revised(task.parts.start, [_revise(context, part, blocks) for part in task.parts.read()])


def _revise(context: BuildContext, part: Part, blocks: list[Part]) -> Part:
    first_id, dtype = first_ids(context)[-1], document_type(context.settings.dedup)
    own, low = blocks[slice(*_overlapping(blocks, part, part, first_id))], first_id + part.first_doc_id
    documents = read_runs(own, dtype, low, low + part.records)
    dropped = documents.compress(documents["kept_for"] != documents["key"])
    placed = documents.compress(documents["held_out"] > 0)
    if not (len(dropped) or len(placed)):
        return part
    entries = stored_entries(part).copy()
    by_id = np.argsort(entries["doc_id"])
    at = by_id[placed["key"] - np.uint64(low)]
    stays = (entries["held_out"][at] == HeldOut.BY_SOURCE) & (placed["held_out"] == HeldOut.EARLIER)
    entries["held_out"][at[~stays]] = placed["held_out"][~stays]
    at = by_id[dropped["key"] - np.uint64(low)]
    entries["status"][at] = np.where(dropped["is_copy"], RecordStatus.DUPLICATE, RecordStatus.NEAR_DUPLICATE)
    entries["detail"][at] = dropped["kept_for"] - np.uint64(first_id)
    location = f"{context.workspace.scratch}/{part.first_doc_id}.entries"
    context.workspace.storage.write(location, [entries.view(np.uint8).data])
    return part._replace(entries_at=location)


def use_revised(context: BuildContext, matches: Matches, results: Iterable[Revised]) -> Corpus:
    corpus = matches.corpus
    if not matches.blocks.length:
        return corpus
    parts = [part for each in sorted(results) for part in each.parts]
    if len(parts) != corpus.parts.length:
        raise AssertionError("the runner lost or repeated a task's result")
    return dataclasses.replace(corpus, parts=PartList.store(f"{context.workspace.scratch}/kept.parts", parts))
