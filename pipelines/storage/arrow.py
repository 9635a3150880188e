"""Store a record batch as a file of the dataset."""

import pyarrow as pa

from shardmill.pipelines.storage.base import Chunk, store_file
from shardmill.schemas.manifest import StoredFile


class _Chunks(list[Chunk]):
    """A sink that keeps Arrow's own buffers, so that nothing is copied."""

    closed = False

    def write(self, data: bytes) -> None:
        self.append(memoryview(data))


def store_batch(dataset: str, path: str, batch: pa.RecordBatch) -> StoredFile:
    """As an Arrow IPC stream. Compression would force a copy on every read."""
    chunks = _Chunks()
    with pa.ipc.new_stream(chunks, batch.schema) as writer:
        writer.write_batch(batch)
    return store_file(dataset, path, chunks)
