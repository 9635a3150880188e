"""The rounds between Sign and Drop. Each reads the runs of the one before, and writes new ones.

A pass has one round that matches the offers, and one that decides the blocks. Where a round's tasks would
read from too many runs, other rounds merge them first. The passes end once every document is decided.
"""

import uuid
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.minhash import BANDS
from shardmill.pipelines.parts.corpus import Corpus
from shardmill.pipelines.parts.merging import Merge, find_parts, in_key_order, most_rounds, plan_round
from shardmill.pipelines.parts.part_file import ENTRY, KEYS, Part
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.stages.deduplicate import runs
from shardmill.pipelines.stages.deduplicate.decide import UNDECIDED, decide, document_type
from shardmill.pipelines.stages.deduplicate.match import FULL_OFFER, OFFER, match
from shardmill.pipelines.stages.deduplicate.questions import CHECKS, take_sides
from shardmill.pipelines.stages.deduplicate.runs import read_runs, write_run
from shardmill.pipelines.stages.deduplicate.sign import BLOCK_RECORDS, NewRuns, first_ids

WAITING_PASSES = 7
"""In the next pass, a document that is still like an undecided one is kept. One more settles its copies."""
_MOST_PASSES = {"exact": 1, "near": WAITING_PASSES + 2}
# Up to this size, only the first pass is worth a stage's start.
_SMALL_SOURCE_BYTES = 10**9
# Later passes have little to do for an earlier dataset, so a record of one counts for only so much.
_DOCUMENT_BYTES = 100

RoundWork = Literal["merge", "match", "decide"]


class Matches(NamedTuple):
    corpus: Corpus
    messages: PartList
    blocks: PartList
    next_work: RoundWork | None
    """After any merging. None once Drop can start."""
    round: int = 0
    passes: int = 0
    """Those that are over."""


class RoundTask(NamedTuple):
    work: RoundWork
    messages: PartList
    low: int
    high: int
    location: str
    passes: int
    key_step: int
    """An answer's key is a document's id times this."""
    block: Part | None = None


def count_rounds(context: BuildContext) -> int:
    """How many a graph gets, since it cannot loop. `finish` does any that are still needed."""
    earlier = first_ids(context)[-1]
    size = None if context.corpus_bytes is None else context.corpus_bytes + earlier * _DOCUMENT_BYTES
    passes = 1 if size is not None and size <= _SMALL_SOURCE_BYTES else _MOST_PASSES[context.settings.dedup]
    files = context.most_tasks + earlier // BLOCK_RECORDS[context.settings.dedup]
    return 2 * passes * (1 + most_rounds(context.corpus_bytes, files, context.fan_in))


def first_matches(context: BuildContext, corpus: Corpus, signed: Iterable[NewRuns]) -> Matches:
    messages, blocks = _listed(f"{context.workspace.scratch}/signed", list(signed))
    return Matches(corpus, messages, blocks, "match" if messages.length else "decide")


def list_round(context: BuildContext, matches: Matches) -> list[RoundTask]:
    """Nothing once Drop can start."""
    return _tasks(context, matches, context.workspace.scratch)


def _tasks(context: BuildContext, matches: Matches, folder: str) -> list[RoundTask]:
    if not (matches.next_work and matches.blocks.length):
        return []
    work, parts, block_records = (
        matches.next_work,
        matches.messages.read(),
        BLOCK_RECORDS[context.settings.dedup],
    )
    records = first_ids(context)[-1] + matches.corpus.placement.records
    row_bytes = _message_type(matches.passes).itemsize
    key_step = KEYS >> (max(records, block_records) * 2 - 1).bit_length() - 1

    def task(work: RoundWork, span: Merge, block: Part | None = None) -> RoundTask:
        location, messages = f"{folder}/{span.name(f'round-{matches.round + 1}')}", matches.messages
        return RoundTask(
            work, messages.between(*span[:2]), span.low, span.high, location, matches.passes, key_step, block
        )

    if work == "match":
        sizes = [part.records * row_bytes for part in parts]
        width = KEYS >> (-(-sum(sizes) // runs.MOST_BYTES) - 1).bit_length()
        targets: list[tuple[int, Part | None]] = [(at, None) for at in range(KEYS // width)]
    else:  # Copies may lie close together, so plan as if every offer had been answered.
        offers = records * (1 + BANDS if context.settings.dedup == "near" else 1)
        if context.follows_earlier_splits:
            offers += records * len(CHECKS)
        sizes, width = [offers * row_bytes // len(parts) for _ in parts], block_records * key_step
        targets = [(block.low // block_records, block) for block in matches.blocks.read()]
    weighed = [
        part._replace(records=size // ENTRY.itemsize + 1) for part, size in zip(parts, sizes, strict=True)
    ]
    if merges := list(plan_round(weighed, context.fan_in, width, 0)):
        return [task("merge", each) for each in merges]
    starts, stops = find_parts(parts, width, KEYS // width)
    return [
        task(work, Merge(starts.item(at), stops.item(at), at * width, (at + 1) * width), block)
        for at, block in targets
    ]


def _message_type(passes: int) -> np.dtype[np.void]:
    return FULL_OFFER if passes else OFFER


def run_round(context: BuildContext, task: RoundTask) -> NewRuns:
    rows = read_runs(task.messages.read(), _message_type(task.passes), task.low, task.high)
    if task.work == "merge":
        return NewRuns(write_run(task.location, rows, task.low, task.high), [])
    if not (block := task.block):
        return NewRuns(write_run(task.location, match(rows, task.key_step, first_ids(context)[-1])), [])
    rows["key"] //= np.uint64(task.key_step)
    documents = read_runs([block], document_type(context.settings.dedup), block.low, block.high)
    if context.follows_earlier_splits:
        rows = take_sides(documents, rows, first_ids(context)[-1])
    documents, offers = decide(documents, rows, context.kind.signature_parts, task.passes < WAITING_PASSES)
    return NewRuns(
        write_run(task.location, offers),
        write_run(f"{task.location}.block", documents, block.low, block.high),
        bool((documents["kept_for"] == UNDECIDED).any()),
    )


def end_round(context: BuildContext, matches: Matches, results: Iterable[NewRuns]) -> Matches:
    folder = context.workspace.scratch
    if not (tasks := _tasks(context, matches, folder)):
        return matches
    following = _after(context, matches, tasks, list(results), folder)
    _delete_runs(context, matches, but=[following])
    return following


def finish(context: BuildContext, matches: Matches) -> Matches:
    """Any further rounds, one task at a time. It may run twice, so it leaves its input alone."""
    folder, given = f"{context.workspace.scratch}/{uuid.uuid4().hex}", matches
    while tasks := _tasks(context, matches, folder):
        context.workspace.require_ticket()
        following = _after(context, matches, tasks, [run_round(context, task) for task in tasks], folder)
        _delete_runs(context, matches, but=[following, given])
        matches = following
    return matches


def _after(
    context: BuildContext, matches: Matches, tasks: list[RoundTask], results: list[NewRuns], folder: str
) -> Matches:
    if len(results) != len(tasks):
        raise AssertionError("the runner lost or repeated a task's result")  # No later check would notice.
    messages, blocks = _listed(f"{folder}/round-{matches.round + 1}", results)
    matches = matches._replace(messages=messages, round=matches.round + 1)
    if tasks[0].work != "decide":
        return matches._replace(next_work="decide") if tasks[0].work == "match" else matches
    matches = matches._replace(blocks=blocks, passes=matches.passes + 1)
    if not any(each.has_undecided for each in results):
        return matches._replace(next_work=None)
    assert matches.passes < _MOST_PASSES[context.settings.dedup], "the last pass left a document undecided"
    return matches._replace(next_work="match" if messages.length else "decide")


def _listed(name: str, results: list[NewRuns]) -> tuple[PartList, PartList]:
    return (
        PartList.store(f"{name}.messages", in_key_order(run for each in results for run in each.messages)),
        PartList.store(f"{name}.blocks", in_key_order(run for each in results for run in each.blocks)),
    )


def _delete_runs(context: BuildContext, matches: Matches, but: list[Matches]) -> None:
    needed = {runs for each in but for runs in (each.messages, each.blocks)}
    spent = {matches.messages, matches.blocks} - needed
    context.workspace.storage.delete([run.location for each in spent for run in each.read()])
