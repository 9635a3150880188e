"""Index: store the hashes and signatures of the documents that are kept, for a later --dedup-against."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts import dedup_index
from shardmill.pipelines.parts.corpus import Corpus
from shardmill.pipelines.parts.dedup_index import INDEX_VERSION, number_of, store_index_file
from shardmill.pipelines.stages.deduplicate.sign import SignTask, read_blocks, tasks_for_blocks
from shardmill.schemas.files import StoredFile
from shardmill.schemas.manifest import DedupIndex


class Indexed(NamedTuple):
    files: list[StoredFile]


def list_indexers(context: BuildContext, corpus: Corpus) -> Iterator[SignTask]:
    return tasks_for_blocks(corpus, dedup_index.RECORDS_PER_FILE)


def write_index(context: BuildContext, task: SignTask) -> Indexed:
    draft, size = context.workspace.draft, task.blocks.step
    return Indexed(
        [
            store_index_file(draft, start // size, rows)
            for start, rows in read_blocks(context, task)
            if len(rows)
        ]
    )


def with_index(context: BuildContext, corpus: Corpus, results: Iterable[Indexed]) -> Corpus:
    files = sorted((file for each in results for file in each.files), key=number_of)
    index = DedupIndex(version=INDEX_VERSION, records_per_file=dedup_index.RECORDS_PER_FILE, files=files)
    return dataclasses.replace(corpus, dedup_index=index)
