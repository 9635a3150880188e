"""Merge: regroup the parts, until a writer reads from few. parts/merging.py has the arithmetic."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.parts.corpus import Placement
from shardmill.pipelines.parts.merging import MAX_ROUNDS, in_key_order, plan_round, round_path
from shardmill.pipelines.parts.part_file import Part, in_batches, lay_out_copy
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.plan.planning import Plan
from shardmill.pipelines.storage.base import store_file
from shardmill.schemas.files import StoredFile


class MergeTask(NamedTuple):
    split: str
    parts: PartList
    low: int
    high: int
    placement: Placement
    finished: FinishedWork
    path: str


class Merged(NamedTuple):
    split: str
    parts: list[Part]
    """Several if the range has much of one partition, which may fill some parts and be absent from others."""


def list_merges(context: BuildContext, plan: Plan) -> Iterator[MergeTask]:
    placement, most = plan.corpus.placement, context.fan_in
    for split, parts in plan.parts.items():
        if not context.needs_merging or parts.length <= most or plan.rounds[split] == MAX_ROUNDS:
            continue
        for each in plan_round(parts.read(), most, placement.bucket_keys[split], context.part_dtype.itemsize):
            path = f"merged/{each.name(f'{split}-{plan.rounds[split] + 1}')}"
            group = parts.between(each.start, each.stop)
            yield MergeTask(split, group, each.low, each.high, placement, plan.finished, path)


def merge(context: BuildContext, task: MergeTask) -> Merged:
    parts = task.parts.read()
    batches: Iterable[list[Part]] = [parts]
    if context.settings.partition_by:
        batches = in_batches(parts, task.low, task.high, context.part_dtype.itemsize)
    merged = (
        _merge_batch(context, task, f"{task.path}.{at}" if at else task.path, batch)
        for at, batch in enumerate(batches)
    )
    return Merged(task.split, list(filter(None, merged)))


def _merge_batch(context: BuildContext, task: MergeTask, path: str, parts: list[Part]) -> Part | None:
    location = f"{task.finished.location}/{path}"
    if found := task.finished.find(path):
        return Part(location, *found)
    documents = task.placement.read(task.split, parts, task.low, task.high)
    if not len(documents.entries):
        return None
    with_index = bool(context.settings.partition_by)
    part, chunks = lay_out_copy(location, documents, context.part_dtype, task.low, task.high, with_index)
    stored = store_file(task.finished.location, path, chunks)
    context.workspace.storage.flush([location])  # The parts that it is made of will be deleted.
    task.finished.keep(stored, part[1:])
    return part


def replace_parts(context: BuildContext, plan: Plan, results: Iterable[Merged]) -> Plan:
    by_split: dict[str, list[Part]] = {}
    for split, parts in results:
        by_split.setdefault(split, []).extend(parts)
    lists, rounds, finished = dict(plan.parts), dict(plan.rounds), plan.finished
    for split, merged in by_split.items():
        rounds[split] += 1
        path = round_path(split, rounds[split])
        lists[split] = PartList.store(f"{finished.location}/{path}", in_key_order(merged))
        finished.keep(StoredFile(path=path, size=0, checksum=lists[split].checksum()), lists[split][1:])
        if plan.rounds[split] or plan.corpus.partitions:  # Or else they are the cache's.
            context.workspace.storage.delete([part.location for part in plan.parts[split].read()])
    return dataclasses.replace(plan, parts=lists, rounds=rounds)


ACTIONS = (Round(list_merges, merge, replace_parts, repeats=lambda context: context.most_merge_rounds),)
