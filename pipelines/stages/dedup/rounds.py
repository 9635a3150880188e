"""The rounds between Sign and Drop. Each reads the runs of the one before, and writes new ones.

A round links, unless its tasks would read from too many runs; then it merges them first. Once two rounds in a
row bring no news, every edge ends at a document that is kept. The last round sorts those edges by document.
"""

import uuid
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.stages.buckets import find_parts
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Corpus
from shardmill.pipelines.stages.dedup import runs
from shardmill.pipelines.stages.dedup.link import link
from shardmill.pipelines.stages.dedup.runs import join_rows, read_runs, write_run
from shardmill.pipelines.stages.dedup.sign import NewRuns
from shardmill.pipelines.stages.merge import Merge, fan_in, in_key_order, plan_round
from shardmill.pipelines.stages.part_list import PartList
from shardmill.pipelines.stages.parts import KEYS

# Up to this size, a corpus nearly always needs one round.
_SMALL_SOURCE_BYTES = 10**9
_USUAL_LINK_ROUNDS = {"exact": 8, "near": 16}


class Matches(NamedTuple):
    corpus: Corpus
    runs: PartList
    round: int = 0
    quiet_rounds: int = 0
    is_by_document: bool = False
    """Whether linking is over, and an edge's key is its document's id times `key_step`."""

    @property
    def key_step(self) -> int:
        return (KEYS - 1) // max(1, self.corpus.selection.records)


class RoundTask(NamedTuple):
    runs: PartList
    low: int
    high: int
    location: str
    only_merges: bool
    key_step: int | None
    """Set in the last round that links."""


def count_rounds(context: BuildContext, source_bytes: int | None, merge_rounds: int) -> int:
    """How many a graph gets, since it cannot loop. `finish` does any that are still needed."""
    if source_bytes is not None and source_bytes <= _SMALL_SOURCE_BYTES:
        return 1 + 2 * merge_rounds
    return _USUAL_LINK_ROUNDS[context.settings.dedup] * (1 + bool(merge_rounds)) + merge_rounds


def first_matches(context: BuildContext, corpus: Corpus, signed: Iterable[NewRuns]) -> Matches:
    return Matches(corpus, _listed(f"{context.workspace.scratch}/signed.parts", signed))


def list_round(context: BuildContext, matches: Matches) -> list[RoundTask]:
    """Nothing once Drop can start."""
    return _tasks(context, matches, context.workspace.scratch)


def _tasks(context: BuildContext, matches: Matches, folder: str) -> list[RoundTask]:
    if not (parts := matches.runs.read()):
        return []
    ranges = 1 << (-(-sum(part.records for part in parts) // runs.MOST_ROWS) - 1).bit_length()
    width = KEYS // ranges
    if matches.is_by_document:  # Duplicates may lie close together, so plan as if every document were one.
        parts = [part._replace(records=matches.corpus.selection.records // len(parts)) for part in parts]
    merges = list(plan_round(parts, fan_in(context), 1 if matches.is_by_document else width, 0))
    only_merges = bool(merges) or matches.is_by_document
    if not only_merges:
        bounds = zip(*(each.tolist() for each in find_parts(parts, width, ranges)), strict=True)
        merges = [Merge(start, stop, at * width, (at + 1) * width) for at, (start, stop) in enumerate(bounds)]
    is_last = not only_merges and (ranges == 1 or matches.quiet_rounds >= 2)
    return [
        RoundTask(
            matches.runs.between(each.start, each.stop),
            each.low,
            each.high,
            f"{folder}/{each.name(f'rows-{matches.round + 1}')}",
            only_merges,
            matches.key_step if is_last else None,
        )
        for each in merges
    ]


def run_round(context: BuildContext, task: RoundTask) -> NewRuns:
    rows = read_runs(task.runs.read(), task.low, task.high)
    if task.only_merges:
        return NewRuns(write_run(task.location, rows, task.low, task.high))
    edges, messages, has_news = link(rows, task.low, task.high)
    del rows
    if task.key_step is None:
        return NewRuns(write_run(task.location, join_rows([edges, messages])), has_news)
    edges["key"] = edges["doc_id"] * np.uint64(task.key_step)
    return NewRuns(write_run(task.location, edges))


def end_round(context: BuildContext, matches: Matches, results: Iterable[NewRuns]) -> Matches:
    folder = context.workspace.scratch
    if not (tasks := _tasks(context, matches, folder)):
        return matches
    following = _after(matches, tasks, list(results), folder)
    _delete(context, matches)
    return following


def finish(context: BuildContext, matches: Matches) -> Matches:
    """Any further rounds, one task at a time. It may run twice, so it leaves its input alone."""
    folder, given = f"{context.workspace.scratch}/{uuid.uuid4().hex}", matches
    while tasks := _tasks(context, matches, folder):
        context.workspace.require_ticket()
        following = _after(matches, tasks, [run_round(context, task) for task in tasks], folder)
        if matches is not given:
            _delete(context, matches)
        matches = following
    return matches


def _after(matches: Matches, tasks: list[RoundTask], results: list[NewRuns], folder: str) -> Matches:
    if len(results) != len(tasks):
        raise AssertionError("the runner lost or repeated a task's result")  # No later check would notice.
    number = matches.round + 1
    matches = matches._replace(runs=_listed(f"{folder}/rows-{number}.parts", results), round=number)
    if tasks[0].only_merges:
        return matches
    quiet_rounds = 0 if any(each.has_news for each in results) else matches.quiet_rounds + 1
    return matches._replace(quiet_rounds=quiet_rounds, is_by_document=tasks[0].key_step is not None)


def _listed(location: str, results: Iterable[NewRuns]) -> PartList:
    return PartList.store(location, in_key_order(run for each in results for run in each.runs))


def _delete(context: BuildContext, matches: Matches) -> None:
    context.workspace.storage.delete([run.location for run in matches.runs.read()])
