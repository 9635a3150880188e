"""`planner.py [TOKENS]`: print the peak memory of planning a corpus, by default one of 15 trillion tokens.

Every step that runs in one place is the job's own. The tasks are only pickled, and their results made up.
"""

import collections
import json
import pickle
import resource
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from shardmill.pipelines.output.folder import OutputFolder
from shardmill.pipelines.runners.in_turn import run_in_turn
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources.base import Listing
from shardmill.pipelines.sources.formats.json_files import JsonLines
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING
from shardmill.pipelines.sources.remote.objects import ObjectFile
from shardmill.pipelines.stages import merge, prepare
from shardmill.pipelines.stages.cache import ReadStats
from shardmill.pipelines.stages.count import Tally
from shardmill.pipelines.stages.parts import KEYS, Part
from shardmill.pipelines.stages.tokenize import Stored, Tokenized
from shardmill.pipelines.stages.waves import first_wave
from shardmill.pipelines.stages.write import Written
from shardmill.pipelines.storage.disk import Disk
from shardmill.pipelines.tokenizer import obtain_tokenizer
from shardmill.schemas import DataConfig
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.manifest import length_edges
from shardmill.schemas.records import RecordStatus

# A task has two parts. Each document has 682 tokens with its EOS.
DOCUMENTS_PER_PART, DOCUMENT_TOKENS = 55_000, 682
PART_TOKENS = DOCUMENTS_PER_PART * DOCUMENT_TOKENS


class MadeUpWorkers:
    def __init__(self, files: int) -> None:
        self._parts = 2 * files
        self.tasks = collections.Counter[str]()
        self.largest_task = self.most_parts_read = 0

    def __call__(self, stage: str, work: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        for task in tasks:
            self.tasks[stage] += 1
            self.largest_task = max(self.largest_task, len(pickle.dumps(task)))
            readers = [bucket for bucket, _ in task.buckets] if stage == "Write" else [task]
            lengths = (each.parts.length for each in readers if hasattr(each, "parts"))
            self.most_parts_read = max(self.most_parts_read, *lengths, 0)
            yield getattr(self, work.__name__)(task)

    def tokenize(self, task: Any) -> Tokenized:
        key, name = fingerprint_of(task.number), file_name(task.number)
        tokens = PART_TOKENS - DOCUMENTS_PER_PART
        parts = (
            Part(
                f"gs://a-bucket/data/.shardmill-cache/parts/{key}-{first}-{key[:16]}.part",
                DOCUMENTS_PER_PART,
                tokens,
            )
            for first in (0, DOCUMENTS_PER_PART)
        )
        stats = ReadStats(records={name: 2 * DOCUMENTS_PER_PART}, files_with_text={name})
        return Tokenized(task.number, key, True, [Stored(part, part.records, False) for part in parts], stats)

    def count(self, task: Any) -> Tally:
        # The rest of the division goes to other buckets for each task.
        buckets, tokens = KEYS // task.selection.bucket_keys["train"], task.parts.length * PART_TOKENS
        sizes = np.full(buckets, tokens // buckets)
        sizes[(task.parts.start * PART_TOKENS + np.arange(tokens % buckets)) % buckets] += 1
        documents, lengths = (
            task.parts.length * DOCUMENTS_PER_PART,
            np.zeros((2, len(length_edges(2048))), np.int64),
        )
        lengths[:, np.searchsorted(length_edges(2048), DOCUMENT_TOKENS)] = documents, tokens
        return Tally(
            {"train": sizes}, {"train": lengths}, collections.Counter({RecordStatus.STORED: documents})
        )

    def merge(self, task: Any) -> merge.Merged:
        share = (
            task.parts.length * (task.high - task.low) / (KEYS if "-train-1-" in task.path else self._width)
        )
        if "-train-1-" in task.path:
            self._width = task.high - task.low
        sizes = (round(share * DOCUMENTS_PER_PART), round(share * PART_TOKENS))
        return merge.Merged(
            task.split, Part(f"{task.finished.location}/{task.path}", *sizes, task.low, task.high)
        )

    def write(self, task: Any) -> Written:
        is_first = self.tasks["Write"] == 1
        totals = {"documents": self._parts * DOCUMENTS_PER_PART, "tokens": self._parts * PART_TOKENS}
        files = {path: (rows * 4096, f"xxh3_128:{fingerprint_of(path)}") for path, rows in task.files}
        return Written(files, {task.split: collections.Counter(totals if is_first else {})})


def file_name(number: int) -> str:
    return f"data/CC-MAIN-2024-{number // 1000:03d}/{number:06d}.jsonl.zst"


def measure(tokens: int, folder: str) -> dict[str, Any]:
    config, files = (
        DataConfig(output_dir=f"{folder}/out", tokenizer_path="bytes"),
        tokens // (2 * PART_TOKENS),
    )
    output = prepare.open_output(config)
    output.folder.workspace.enter()
    tokenizer = run_in_subprocess(obtain_tokenizer, config, output.folder.workspace.draft)
    objects = (
        ObjectFile(name, f"gs://a-bucket/{name}", 2**27, fingerprint_of(name), DEFAULT_FETCHING)
        for name in map(file_name, range(files))
    )
    corpus = prepare.OpenCorpus(
        "local", "", Listing(((JsonLines(each, Reading()),) for each in objects), None, "", [])
    )
    context, workers = prepare.make_context(config, output, corpus, tokenizer), MadeUpWorkers(files)
    prepare.begin_build_info(context, config, corpus, None, None)
    put_in_place = OutputFolder.put_in_place

    def do_nothing(*_: Any) -> None:
        """A `Mock` would keep its arguments, and they would count as the planner's memory."""

    # It plans as for an object store. No shard exists, so none is looked for, flushed or moved.
    with (
        mock.patch.object(merge, "DISK_FAN_IN", merge.OBJECT_FAN_IN),
        mock.patch.object(OutputFolder, "first_flaw", do_nothing),
        mock.patch.object(Disk, "flush", do_nothing),
        mock.patch.object(
            OutputFolder,
            "put_in_place",
            lambda self, moves: put_in_place(self, [each for each in moves if "/" not in each.path]),
        ),
    ):
        manifest = run_in_turn(context, first_wave(context, corpus.listing.tasks, 1), workers)
    return {
        "tokens": manifest.counts.tokens,
        "shards": manifest.splits["train"].num_shards,
        "tasks": workers.tasks,
        "largest_task_bytes": workers.largest_task,
        "most_parts_read": workers.most_parts_read,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(
            json.dumps(measure(int(float(sys.argv[1])) if sys.argv[1:] else 15 * 10**12, scratch), indent=1)
        )
