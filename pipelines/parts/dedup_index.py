"""The dedup index: what a dataset keeps of each document, so that a later build can drop its copies."""

import json
import posixpath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines.curation.minhash import HASHES
from shardmill.pipelines.storage.arrow import numbers_array, store_batch
from shardmill.pipelines.storage.base import storage_for
from shardmill.pipelines.storage.staged import StagedInput
from shardmill.schemas.errors import DatasetError
from shardmill.schemas.files import StoredFile
from shardmill.schemas.io.flaws import checksum_flaw, size_flaw
from shardmill.schemas.manifest import DEDUP_FOLDER
from shardmill.schemas.shard import array_view

INDEX_VERSION = 1
"""Raise it with any change to a document's hashes or signature."""
RECORDS_PER_FILE = 2**18
_NUMBERS = {"doc_id": "key", "hash": "text_hash", "check": "check", "partition": "partition"}
"""By column, the field of the rows."""


def index_type(has_signatures: bool) -> np.dtype[np.void]:
    signature = ("signature", "u1", (HASHES if has_signatures else 0,))
    return np.dtype([*((name, "<u8") for name in (*_NUMBERS.values(), "held_out")), signature])


def validation_hashes(rows: NDArray[np.void]) -> NDArray[np.uint64]:
    """The `text_hash` of their entries, which the index has mixed with `check`."""
    return np.asarray(rows["text_hash"] ^ rows["check"])


def store_index_file(dataset: str, number: int, rows: NDArray[np.void], has_masks: bool) -> StoredFile:
    columns = {column: numbers_array(rows[name]) for column, name in _NUMBERS.items()}
    if has_masks:  # Any other document is its own validation key, so a later copy is dropped.
        columns["held_out"] = numbers_array(rows["held_out"].astype(np.uint8))
    if rows["signature"].size:
        data = pa.py_buffer(np.ascontiguousarray(rows["signature"]))
        columns["signature"] = pa.Array.from_buffers(pa.binary(HASHES), len(rows), [None, data])
    batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    # The Hub limits the files in a folder.
    return store_batch(dataset, f"{DEDUP_FOLDER}/{number // 1000:03d}/{number:06d}.arrow", batch)


def read_index_file(file: StoredFile, has_signatures: bool) -> NDArray[np.void]:
    """The file's path is its whole location."""
    try:
        data = pa.py_buffer(storage_for(file.path).read(file.path))
    except FileNotFoundError:
        raise DatasetError(f"{file.path} is missing; copy it again") from None
    if flaw := size_flaw(file, data.size) or checksum_flaw(file, data):
        raise DatasetError(f"{file.path} {flaw}; copy it again")
    batch = pa.ipc.open_stream(data).read_next_batch()
    rows = np.empty(batch.num_rows, index_type(has_signatures))
    for column, name in _NUMBERS.items():
        rows[name] = array_view(batch[column])
    rows["held_out"] = array_view(batch["held_out"]) if "held_out" in batch.schema.names else 0
    if has_signatures:
        signatures = np.frombuffer(batch["signature"].buffers()[1], np.uint8, len(rows) * HASHES)
        rows["signature"] = signatures.reshape(-1, HASHES)
    return rows


def number_of(file: StoredFile) -> int:
    return int(posixpath.basename(file.path).removesuffix(".arrow"))


class EarlierDataset(NamedTuple):
    """One of --dedup-against. Every task is sent it, so what grows with the dataset waits in storage."""

    name: str
    fingerprint: str
    """Of the whole, whose ids its documents have."""
    records: int
    records_per_file: int
    listed: StagedInput

    @staticmethod
    def stage(location: str, files: list[StoredFile], partitions: list[int]) -> StagedInput:
        return StagedInput.store(
            location, [json.dumps([[each.model_dump() for each in files], partitions]).encode()]
        )

    def read_list(self) -> tuple[list[StoredFile], list[int]]:
        """Its index's files, and the ids of the partitions that count, if not all do."""
        files, partitions = json.loads(bytes(self.listed.read()))
        return [StoredFile.model_construct(**each) for each in files], partitions
