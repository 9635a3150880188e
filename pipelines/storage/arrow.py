"""Make record batches, and store them. `pa.array` is avoided, because it imports pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines.storage.base import Chunk, store_file
from shardmill.schemas.files import StoredFile


class _Chunks(list[Chunk]):
    """A sink that keeps Arrow's own buffers, so that nothing is copied."""

    closed = False

    def write(self, data: bytes) -> None:
        self.append(memoryview(data))


def numbers_array(values: NDArray[Any], valid: NDArray[np.bool_] | None = None) -> pa.Array:
    validity = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def strings_array(strings: Sequence[str]) -> pa.Array:
    encoded = [each.encode() for each in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(strings), buffers)


def batch_chunks(batch: pa.RecordBatch) -> list[Chunk]:
    """As an Arrow IPC stream. Compression would force a copy on every read."""
    chunks = _Chunks()
    with pa.ipc.new_stream(chunks, batch.schema) as writer:
        writer.write_batch(batch)
    return chunks


def store_batch(dataset: str, path: str, batch: pa.RecordBatch) -> StoredFile:
    return store_file(dataset, path, batch_chunks(batch))
