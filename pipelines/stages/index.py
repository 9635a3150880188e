"""Index: store the hashes and signatures of the documents that are kept, for a later --dedup-against."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts import dedup_index
from shardmill.pipelines.parts.corpus import Corpus, read_hashes
from shardmill.pipelines.parts.dedup_index import (
    INDEX_VERSION,
    number_of,
    store_index_file,
    validation_hashes,
)
from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.deduplicate.sign import SignTask, read_blocks, tasks_for_blocks
from shardmill.pipelines.storage.staged import StagedInput
from shardmill.schemas.files import StoredFile
from shardmill.schemas.manifest import DedupIndex


class IndexTask(NamedTuple):
    share: SignTask
    held_out_hashes: StagedInput | None


class Indexed(NamedTuple):
    files: list[StoredFile]


def list_indexers(context: BuildContext, corpus: Corpus) -> list[IndexTask]:
    hashes = corpus.held_out_hashes if context.settings.has_masks else None
    return [IndexTask(share, hashes) for share in tasks_for_blocks(corpus, dedup_index.RECORDS_PER_FILE)]


def write_index(context: BuildContext, task: IndexTask) -> Indexed:
    hashes, files = read_hashes(task.held_out_hashes), []
    for start, rows in read_blocks(context, task.share):
        if len(rows):
            rows["held_out"] |= np.isin(validation_hashes(rows), hashes)
            number = start // task.share.blocks.step
            files.append(store_index_file(context.workspace.draft, number, rows, context.settings.has_masks))
    return Indexed(files)


def with_index(context: BuildContext, corpus: Corpus, results: Iterable[Indexed]) -> Corpus:
    files = sorted((file for each in results for file in each.files), key=number_of)
    index = DedupIndex(version=INDEX_VERSION, records_per_file=dedup_index.RECORDS_PER_FILE, files=files)
    return dataclasses.replace(corpus, dedup_index=index)


ACTIONS = (Round(list_indexers, write_index, with_index),)
