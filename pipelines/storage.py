"""Write files that appear whole or not at all, and name things by their content."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from shardmill.schemas.manifest import Checksum, StoredFile


def fingerprint_of(value: object) -> str:
    """128 bits that stand for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def describe_file(dataset: Path, path: Path) -> StoredFile:
    """The manifest's entry for a small file."""
    data = path.read_bytes()
    return StoredFile(path=path.relative_to(dataset).as_posix(), size=len(data), checksum=str(Checksum(data)))


@contextlib.contextmanager
def write_whole(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that gets its name only once it is complete. Two copies of a task may write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb", buffering=2**20) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class _ChecksummedSink:
    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.checksum = Checksum()

    def write(self, data: bytes) -> None:
        self.checksum.update(data)
        self._file.write(data)


def write_arrow(dataset: Path, path: str, batch: pa.RecordBatch) -> StoredFile:
    """Store `batch` as an Arrow IPC stream. Compression would force a copy on every read."""
    with write_whole(dataset / path) as file:
        sink = _ChecksummedSink(file)
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return StoredFile(path=path, size=file.tell(), checksum=str(sink.checksum))
