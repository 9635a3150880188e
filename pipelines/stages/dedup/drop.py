"""Drop: mark the duplicates in copies of their parts' entries. The cache stays as it is."""

import bisect
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Corpus, group_parts
from shardmill.pipelines.stages.dedup.rounds import Matches
from shardmill.pipelines.stages.dedup.runs import Kind, read_runs
from shardmill.pipelines.stages.part_list import PartList
from shardmill.pipelines.stages.parts import KEYS, Part, stored_entries
from shardmill.schemas.records import RecordStatus


class DropTask(NamedTuple):
    parts: PartList
    runs: PartList
    key_step: int


class Revised(NamedTuple):
    start: int
    parts: list[Part]


def _keys(first: Part, last: Part, key_step: int) -> tuple[int, int]:
    """The last part may hold records that are past the limits."""
    return first.first_doc_id * key_step, min(KEYS, (last.first_doc_id + last.records) * key_step)


def _overlapping(runs: list[Part], low: int, high: int) -> tuple[int, int]:
    start = bisect.bisect_right(runs, low, key=lambda run: run.high)
    return start, bisect.bisect_left(runs, high, key=lambda run: run.low)


def list_drops(context: BuildContext, matches: Matches) -> Iterator[DropTask]:
    if runs := matches.runs.read():
        parts = matches.corpus.parts.read()
        for group in group_parts(matches.corpus.parts):
            keys = _keys(parts[group.start], parts[group.stop - 1], matches.key_step)
            yield DropTask(group, matches.runs.between(*_overlapping(runs, *keys)), matches.key_step)


def drop(context: BuildContext, task: DropTask) -> Revised:
    runs = task.runs.read()
    return Revised(
        task.parts.start, [_revise(context, part, runs, task.key_step) for part in task.parts.read()]
    )


def _revise(context: BuildContext, part: Part, runs: list[Part], key_step: int) -> Part:
    keys = _keys(part, part, key_step)
    if not len(edges := read_runs(runs[slice(*_overlapping(runs, *keys))], *keys)):
        return part
    entries = stored_entries(part).copy()
    at = np.argsort(entries["doc_id"])[edges["doc_id"] - np.uint64(part.first_doc_id)]
    is_exact = edges["kind"] == Kind.DUPLICATE
    entries["status"][at] = np.where(is_exact, RecordStatus.DUPLICATE, RecordStatus.NEAR_DUPLICATE)
    entries["detail"][at] = edges["other"]
    location = f"{context.workspace.scratch}/{part.first_doc_id}.entries"
    context.workspace.storage.write(location, [entries.view(np.uint8).data])
    return part._replace(entries_at=location)


def use_revised(context: BuildContext, matches: Matches, results: Iterable[Revised]) -> Corpus:
    corpus = matches.corpus
    if not matches.runs.length:
        return corpus
    parts = [part for each in sorted(results) for part in each.parts]
    if len(parts) != corpus.parts.length:
        raise AssertionError("the runner lost or repeated a task's result")
    return dataclasses.replace(corpus, parts=PartList.store(f"{context.workspace.scratch}/kept.parts", parts))
