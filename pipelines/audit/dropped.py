"""The lists of duplicate and contaminated records, and the examples of them as text."""

import collections
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from rich.cells import chop_cells, set_cell_size

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.decode import Decoder
from shardmill.pipelines.runtime.terminal import one_line
from shardmill.schemas.files import StoredFile
from shardmill.schemas.manifest import EXAMPLES_FILE, Manifest
from shardmill.schemas.shard import array_view

_SHOWN_PER_REASON, _MOST_LINES = 3, 8


def lists_of(manifest: Manifest) -> list[StoredFile]:
    return [file for file in manifest.dropped if file.path != manifest.at_top(EXAMPLES_FILE)]


def _read_list(dataset: Dataset, file: StoredFile) -> pa.RecordBatch:
    return pa.ipc.open_stream(dataset.read(file)).read_next_batch()


def count_reasons(dataset: Dataset, file: StoredFile) -> collections.Counter[str]:
    counts = _read_list(dataset, file)["reason"].value_counts().to_pylist()
    return collections.Counter({each["values"]: each["counts"] for each in counts})


def listed_among(dataset: Dataset, doc_ids: NDArray[np.uint64]) -> dict[int, str]:
    """Those that are listed, with their reasons."""
    found = {}
    for batch in (_read_list(dataset, file) for file in lists_of(dataset.manifest)):
        for at in np.flatnonzero(np.isin(array_view(batch["doc_id"]), doc_ids)).tolist():
            found[batch["doc_id"][at].as_py()] = batch["reason"][at].as_py()
    return found


@dataclass(frozen=True)
class Excerpt:
    file: str
    record: int | None
    """None in an earlier dataset, whose name is then `file`."""
    text: str
    doc_id: int | None
    """None in a benchmark."""

    def place(self) -> str:
        return f"{self.file}, record {self.record}" if self.record else f"{self.file}, document {self.doc_id}"


@dataclass(frozen=True)
class Example:
    reason: str
    dropped: Excerpt
    cause: Excerpt
    """The document that was kept, or the benchmark's record, whose text only older datasets hold."""


def _stored_examples(dataset: Dataset) -> list[dict[str, Any]]:
    files = [file for file in dataset.manifest.dropped if file.path == dataset.manifest.at_top(EXAMPLES_FILE)]
    return [each for file in files for each in json.loads(dataset.read(file).to_pybytes())]


def holds_benchmark_text(dataset: Dataset) -> bool:
    return any("benchmark_text" in each for each in _stored_examples(dataset))


def read_examples(dataset: Dataset) -> list[Example]:
    stored = _stored_examples(dataset)
    decoder = Decoder(dataset) if any("ids" in each for each in stored) else None

    def excerpt(doc_id: int, text: str) -> Excerpt:
        return Excerpt(*dataset.sources.locate(doc_id), text, doc_id)

    def example(each: dict[str, Any]) -> Example:
        if not (decoder and "ids" in each):
            cause = Excerpt(
                each["benchmark_file"], each["benchmark_record"], each.get("benchmark_text", ""), None
            )
            return Example(each["reason"], excerpt(each["doc_id"], each["text"]), cause)
        if "earlier_dataset" in each:
            cause = Excerpt(each["earlier_dataset"], None, "", each["earlier_doc_id"])
            return Example(each["reason"], excerpt(each["doc_id"], decoder.text(each["ids"])), cause)
        ellipsis = "…" if each["offset"] else ""
        dropped, kept = (ellipsis + decoder.text(each[key]) for key in ("ids", "kept_ids"))
        return Example(each["reason"], excerpt(each["doc_id"], dropped), excerpt(each["kept_doc_id"], kept))

    return list(map(example, stored))


def example_lines(manifest: Manifest, examples: list[Example], columns: int) -> Iterator[str]:
    """Side by side. Every line of the corpus starts with a bar, so none can pass for one of ours."""
    if not examples:
        yield "No record was dropped as a duplicate or as contaminated."
    elif manifest.partition:
        yield "These are of the whole dataset, and not only of this partition."
    width = max(20, (columns - 8) // 2)
    for reason, alike in itertools.groupby(examples, lambda each: each.reason):
        yield f"{reason.replace('_', ' ')}: {manifest.counts.skipped.get(reason, 0):,} in all"
        for each in itertools.islice(alike, _SHOWN_PER_REASON):
            cause = "kept" if each.cause.doc_id is not None else "benchmark"
            headings = [
                chop_cells(one_line(f"{role}: {side.place()}"), width + 2)
                for role, side in (("dropped", each.dropped), (cause, each.cause))
            ]
            for left, right in itertools.zip_longest(*headings, fillvalue=""):
                yield f"  {set_cell_size(left, width + 2)}  {right}"
            sides = (_wrapped(side.text, width) for side in (each.dropped, each.cause))
            for left, right in itertools.zip_longest(*sides, fillvalue=""):
                yield f"  | {set_cell_size(left, width)}  | {right}" if each.cause.text else f"  | {left}"
            yield ""


def _wrapped(text: str, width: int) -> list[str]:
    lines = chop_cells(one_line(text), width)
    return lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], "…"]
