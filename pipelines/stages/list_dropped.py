"""List dropped: each duplicate and contaminated record with its cause, and the text of the first few."""

import bisect
import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.corpus import Corpus, Placement
from shardmill.pipelines.parts.part_file import Part, read_entries, read_tokens
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.parts.sidecars import EXAMPLES, read_passage
from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.deduplicate.sign import first_ids
from shardmill.pipelines.storage.arrow import numbers_array, store_batch, strings_array
from shardmill.pipelines.storage.base import store_file
from shardmill.schemas.files import StoredFile
from shardmill.schemas.manifest import DROPPED_FOLDER, EXAMPLES_FILE
from shardmill.schemas.records import LISTED, RecordStatus

DROPPED_SCHEMA = pa.schema(
    [
        ("doc_id", pa.uint64()),
        ("reason", pa.string()),
        ("kept_doc_id", pa.uint64()),
        ("benchmark_file", pa.string()),
        ("benchmark_record", pa.uint64()),
        ("earlier_dataset", pa.string()),
        ("earlier_doc_id", pa.uint64()),
    ]
)
RECORDS_PER_LIST = 2**22
"""By their ids, so that a list does not depend on where parts end."""
_TOKENS_BEFORE, _TOKENS_SHOWN = 40, 200


class ListTask(NamedTuple):
    number: int
    parts: PartList
    placement: Placement


class Drop(NamedTuple):
    doc_id: int
    cause: int
    """The document that was kept, negative in an earlier dataset, or a word of the benchmarks."""


class Listed(NamedTuple):
    file: StoredFile | None
    """None if no record of its range was dropped."""
    firsts: dict[RecordStatus, list[Drop]]


def _part_number(parts: list[Part], doc_id: int) -> int:
    return bisect.bisect_right(parts, doc_id, key=lambda part: part.first_doc_id) - 1


def list_ranges(context: BuildContext, corpus: Corpus) -> Iterator[ListTask]:
    parts = corpus.parts.read()
    for number, first in enumerate(range(0, corpus.placement.records, RECORDS_PER_LIST)):
        start, last = (_part_number(parts, doc_id) for doc_id in (first, first + RECORDS_PER_LIST - 1))
        yield ListTask(number, corpus.parts.between(start, last + 1), corpus.placement)


def write_list(context: BuildContext, task: ListTask) -> Listed:
    found = []
    for part in task.parts.read():
        entries = read_entries([part]).entries
        is_listed = np.isin(task.placement.statuses(entries), LISTED)
        is_listed &= entries["doc_id"] // RECORDS_PER_LIST == task.number
        order = np.flatnonzero(is_listed)[np.argsort(entries["doc_id"][is_listed])]
        found.append([entries[name][order] for name in ("doc_id", "status", "detail")])
    doc_ids, statuses, causes = map(np.concatenate, zip(*found, strict=True))
    causes = causes.view(np.int64)
    if not len(doc_ids):
        return Listed(None, {})
    batch = _record_batch(context, doc_ids, statuses, causes)
    file = store_batch(context.workspace.draft, f"{DROPPED_FOLDER}/{task.number:05d}.arrow", batch)
    firsts = {status: np.flatnonzero(statuses == status)[:EXAMPLES] for status in LISTED}
    drops = {
        status: list(map(Drop, doc_ids[at].tolist(), causes[at].tolist())) for status, at in firsts.items()
    }
    return Listed(file, drops)


def _record_batch(
    context: BuildContext, doc_ids: NDArray[Any], statuses: NDArray[Any], causes: NDArray[Any]
) -> pa.RecordBatch:
    is_copy = statuses != RecordStatus.CONTAMINATED
    reasons = strings_array([status.reason for status in RecordStatus]).take(numbers_array(statuses))
    places = [pa.nulls(len(doc_ids), kind) for kind in DROPPED_SCHEMA.types[3:5]]
    if (benchmarks := context.steps.benchmarks) and not is_copy.all():
        found = benchmarks.places(causes[~is_copy])
        places = found.take(numbers_array(np.cumsum(~is_copy) - 1, valid=~is_copy)).columns
    is_own, is_earlier = is_copy & (causes >= 0), causes < 0
    datasets, earlier_ids = _in_earlier(context, causes)
    fingerprints = strings_array([*(each.fingerprint for each in context.dedup_against), ""])
    columns = [
        numbers_array(doc_ids),
        reasons,
        numbers_array(np.where(is_own, causes, 0).view(np.uint64), valid=is_own),
        *places,
        fingerprints.take(numbers_array(datasets, valid=is_earlier)),
        numbers_array(np.where(is_earlier, earlier_ids, 0).view(np.uint64), valid=is_earlier),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=DROPPED_SCHEMA)


def _in_earlier(context: BuildContext, causes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """For negative ids: the number of the earlier dataset, and the document's id there."""
    firsts = np.array(first_ids(context) if context.dedup_against else [0])
    datasets = firsts.searchsorted(causes + firsts[-1], "right") - 1
    return datasets, causes + firsts[-1] - firsts[datasets]


def add_examples(context: BuildContext, corpus: Corpus, results: Iterable[Listed]) -> Corpus:
    lists = list(results)
    if not (files := [each.file for each in lists if each.file]):
        return corpus
    parts = corpus.parts.read()
    examples = [
        {"reason": status.reason, "doc_id": drop.doc_id}
        | (_overlap if status == RecordStatus.CONTAMINATED else _pair)(context, parts, drop)
        for status in LISTED
        for drop in sorted(drop for each in lists for drop in each.firsts.get(status, ()))[:EXAMPLES]
    ]
    lines = ",\n".join(map(json.dumps, examples))
    file = store_file(context.workspace.draft, EXAMPLES_FILE, [f"[\n{lines}\n]\n".encode()])
    return dataclasses.replace(corpus, dropped=[*sorted(files, key=lambda each: each.path), file])


def _overlap(context: BuildContext, parts: list[Part], drop: Drop) -> dict[str, Any]:
    """Only the benchmark's place: datasets get shared, and its text may hold the answers."""
    benchmarks = context.steps.benchmarks
    assert benchmarks
    (place,) = benchmarks.places(np.array([drop.cause])).to_pylist()
    return {
        "text": read_passage(parts[_part_number(parts, drop.doc_id)], drop.doc_id),
        "benchmark_file": place["file"],
        "benchmark_record": place["record"],
    }


def _pair(context: BuildContext, parts: list[Part], drop: Drop) -> dict[str, Any]:
    """The two documents' tokens around their first difference. An earlier dataset gives only its name."""
    if drop.cause < 0:
        dataset, doc_id = (each.item() for each in _in_earlier(context, np.array([drop.cause])))
        ids = _tokens(context, parts[_part_number(parts, drop.doc_id)], drop.doc_id)[:_TOKENS_SHOWN].tolist()
        return {"earlier_dataset": context.dedup_against[dataset].name, "earlier_doc_id": doc_id, "ids": ids}
    dropped, kept = (_tokens(context, parts[_part_number(parts, doc_id)], doc_id) for doc_id in drop)
    shared = min(len(dropped), len(kept))
    differs = np.append(dropped[:shared] != kept[:shared], len(dropped) != len(kept))
    start = max(0, int(differs.argmax()) - _TOKENS_BEFORE)
    shown = slice(start, start + _TOKENS_SHOWN)
    return {
        "kept_doc_id": drop.cause,
        "offset": start,
        "ids": dropped[shown].tolist(),
        "kept_ids": kept[shown].tolist(),
    }


def _tokens(context: BuildContext, part: Part, doc_id: int) -> NDArray[Any]:
    records = read_entries([part])
    document = records.take(records.entries["doc_id"] == doc_id)
    tokens = next(read_tokens(document, context.part_dtype).views([0], document.entries["length"]))
    return np.asarray(tokens, np.uint32) & ~np.uint32(sum(column.bit for column in context.columns))


ACTIONS = (Round(list_ranges, write_list, add_examples),)
