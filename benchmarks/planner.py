"""`planner.py [TOKENS [PARTITIONS]]`: print the peak memory of planning, by default for 15 trillion tokens.

Every step that runs in one place is the job's own. The tasks are only pickled, and their results made up.
"""

import collections
import json
import pickle
import posixpath
import resource
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np

from shardmill.pipelines.launch import prepare
from shardmill.pipelines.output.folder import OutputFolder
from shardmill.pipelines.parts import merging
from shardmill.pipelines.parts.cache import ReadStats
from shardmill.pipelines.parts.part_file import KEYS, Part
from shardmill.pipelines.runners.dask_driver import run_stages
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources.base import Listing
from shardmill.pipelines.sources.formats.json_files import JsonLines
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING
from shardmill.pipelines.sources.remote.objects import ObjectFile
from shardmill.pipelines.stages import merge
from shardmill.pipelines.stages.count import Tally
from shardmill.pipelines.stages.partition import Survey
from shardmill.pipelines.stages.tokenize.encode import Stored, Tokenized
from shardmill.pipelines.stages.tokenize.waves import first_wave
from shardmill.pipelines.stages.write.shards import Written
from shardmill.pipelines.storage.disk import Disk
from shardmill.pipelines.tokenizer import obtain_tokenizer
from shardmill.schemas import DataConfig
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.records import RecordStatus
from shardmill.schemas.splits import length_edges

# A task has two parts. Each document has 682 tokens with its EOS.
DOCUMENTS_PER_PART, DOCUMENT_TOKENS = 55_000, 682
PART_TOKENS = DOCUMENTS_PER_PART * DOCUMENT_TOKENS
_LENGTH_BIN = np.searchsorted(length_edges(2048), DOCUMENT_TOKENS)
_SCRATCH = f"gs://a-bucket/data/out/.shardmill-building/{'0' * 32}/scratch"


class MadeUpWorkers:
    """Each partition has half the documents of the one before, as far as each can have one in every part."""

    def __init__(self, partitions: int) -> None:
        self._names = [f"topic-{number // 20}/tier-{number % 20}" for number in range(partitions)]
        documents = [max(1, DOCUMENTS_PER_PART >> number + 1) for number in range(max(1, partitions))]
        documents[0] += DOCUMENTS_PER_PART - sum(documents)
        self._documents = dict(zip(self._names or [""], documents, strict=True))
        self._parts, self._written = 0, set[str]()
        self.tasks = collections.Counter[str]()
        self.largest_task = self.most_parts_read = 0

    def __call__(self, stage: str, work: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        for task in tasks:
            self.tasks[stage] += 1
            self.largest_task = max(self.largest_task, len(pickle.dumps(task)))
            readers = [bucket for each in task for bucket, _ in each.buckets] if stage == "Write" else [task]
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
        stats = ReadStats(records={name: 2 * DOCUMENTS_PER_PART})
        return Tokenized(task.number, key, [Stored(part, part.records, False, 0) for part in parts], stats)

    def survey(self, task: Any) -> Survey:
        documents = {name: count * task.parts.length for name, count in self._documents.items()}
        return Survey({name: (count, count * (DOCUMENT_TOKENS - 1)) for name, count in documents.items()})

    def count(self, task: Any) -> Tally:
        partitions, parts = task.partitions, task.parts.length
        names, sizes = (
            partitions.names if partitions else [""],
            np.zeros(KEYS // task.placement.bucket_keys["train"], int),
        )
        bounds = partitions.first_buckets["train"] if partitions else [0, len(sizes)]
        lengths = np.zeros((len(names), 2, len(length_edges(2048))), np.int64)
        for number, name in enumerate(names):
            own, tokens = sizes[bounds[number] : bounds[number + 1]], self._documents[name] * DOCUMENT_TOKENS
            # The rest of the division goes to other buckets for each task.
            own += parts * tokens // len(own)
            own[(task.parts.start * tokens + np.arange(parts * tokens % len(own))) % len(own)] += 1
            lengths[number, :, _LENGTH_BIN] = parts * self._documents[name], parts * tokens
        self._parts += parts
        copies = [
            Part(
                f"{_SCRATCH}/train-{part.first_doc_id}.part", part.records, part.tokens, index_at=part.size(2)
            )
            for part in (task.parts.read() if partitions else ())
        ]
        statuses = collections.Counter({RecordStatus.STORED: parts * DOCUMENTS_PER_PART})
        return Tally(
            {"train": sizes},
            {"train": lengths},
            {"train": np.zeros(len(names), int)},
            statuses,
            copies={"train": copies},
        )

    def merge(self, task: Any) -> merge.Merged:
        share = (
            task.parts.length * (task.high - task.low) / (KEYS if "-train-1-" in task.path else self._width)
        )
        if "-train-1-" in task.path:
            self._width = task.high - task.low
        sizes = (round(share * DOCUMENTS_PER_PART), round(share * PART_TOKENS))
        return merge.Merged(
            task.split, [Part(f"{task.finished.location}/{task.path}", *sizes, task.low, task.high)]
        )

    def write(self, task: Any) -> Written:
        written = Written()
        for stretch in task:
            written.add(self._write_stretch(stretch))
        return written

    def _write_stretch(self, task: Any) -> Written:
        """A partition's first writer reports all its documents."""
        documents = 0 if task.partition in self._written else self._parts * self._documents[task.partition]
        self._written.add(task.partition)
        files = {path: (rows * 4096, f"xxh3_128:{fingerprint_of(path)}") for path, rows in task.files}
        counts = collections.Counter(documents=documents, tokens=documents * DOCUMENT_TOKENS)
        return Written(files, {posixpath.join(task.partition, task.split): counts})


def file_name(number: int) -> str:
    return f"data/CC-MAIN-2024-{number // 1000:03d}/{number:06d}.jsonl.zst"


def measure(tokens: int, folder: str, partitions: int = 0) -> dict[str, Any]:
    template, files = "{{ topic }}/{{ tier }}" if partitions else None, tokens // (2 * PART_TOKENS)
    config = DataConfig(output_dir=f"{folder}/out", tokenizer_path="bytes", partition_by=template)
    output = prepare.open_output(config)
    output.folder.workspace.enter()
    tokenizer = run_in_subprocess(
        obtain_tokenizer, prepare.tokenizer_request(config), output.folder.workspace.draft
    )
    objects = (
        ObjectFile(name, f"gs://a-bucket/{name}", 2**27, fingerprint_of(name), DEFAULT_FETCHING)
        for name in map(file_name, range(files))
    )
    corpus = prepare.OpenCorpus(
        "local", "", Listing(((JsonLines(each, Reading()),) for each in objects), None, "", [])
    )
    context, workers = prepare.make_context(config, output, corpus, tokenizer), MadeUpWorkers(partitions)
    prepare.begin_build_info(context, config, corpus, None)
    put_in_place = OutputFolder.put_in_place

    def do_nothing(*_: Any) -> None:
        """A `Mock` would keep its arguments, and they would count as the planner's memory."""

    # It plans as for an object store. No shard exists, so none is looked for, flushed or moved.
    with (
        mock.patch.object(merging, "DISK_FAN_IN", merging.OBJECT_FAN_IN),
        mock.patch.object(OutputFolder, "first_flaw", do_nothing),
        mock.patch.object(Disk, "flush", do_nothing),
        mock.patch.object(
            OutputFolder,
            "put_in_place",
            lambda self, moves: put_in_place(self, [each for each in moves if "/" not in each.path]),
        ),
    ):
        manifest = run_stages(context, first_wave(context, corpus.listing.tasks, 1), workers)
    return {
        "tokens": manifest.counts.tokens,
        "shards": sum(split.num_shards for split in manifest.all_splits().values()),
        "tasks": workers.tasks,
        "largest_task_bytes": workers.largest_task,
        "most_parts_read": workers.most_parts_read,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


if __name__ == "__main__":
    given = [int(float(word)) for word in sys.argv[1:]] or [15 * 10**12]
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(given[0], scratch, *given[1:]), indent=1))
