"""One shard file, memory-mapped as NumPy arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.schemas.errors import DatasetError
from shardmill.schemas.manifest import ShardFile


def map_file(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as mapped:
        return mapped.read_buffer()


class Shard:
    """The map lasts as long as any of the arrays does, and holds no file descriptor."""

    def __init__(self, data: pa.Buffer, path: str, file: ShardFile, schema: pa.Schema) -> None:
        """`path` is where `data` came from, for messages."""
        try:
            batch = pa.ipc.open_stream(data).read_next_batch()
            batch.validate(full=True)
        except (pa.ArrowException, OSError, StopIteration) as error:
            raise DatasetError(f"{path} is damaged ({error}); copy it again") from None
        _check_identity(path, batch.schema.metadata or {}, schema.metadata)
        if not batch.schema.equals(schema) or batch.num_rows != file.rows:
            raise DatasetError(f"{path} lacks the columns or rows that the manifest gives; copy it again")

        ids, *lists = batch.columns
        self.input_ids = array_view(ids.values).reshape(file.rows, -1)
        self._bounds, *other_bounds = (array_view(column.offsets) for column in lists)
        self.columns = [array_view(column.values) for column in lists]
        """doc_lengths, doc_ids and doc_offsets, of all rows end to end."""
        if not all(np.array_equal(each, self._bounds) for each in other_bounds):
            raise DatasetError(f"{path} is damaged (its columns disagree on the segments); copy it again")
        self._tokens_before = np.concatenate([[0], np.cumsum(self.columns[0], dtype=np.int64)])
        self.filled: NDArray[np.int64] = np.diff(self._tokens_before[self._bounds])
        """Each row's tokens, padding aside."""
        if self.filled.max() > self.input_ids.shape[1]:
            raise DatasetError(f"{path} is damaged (a row's segments overflow it); copy it again")

    def segment_starts(self) -> NDArray[np.int64]:
        """The token of the whole shard at which each segment starts."""
        lengths = self.columns[0].astype(np.int64)
        padding = self.input_ids.shape[1] - self.filled
        return np.asarray(
            np.cumsum(lengths) - lengths + np.repeat(np.cumsum(padding) - padding, np.diff(self._bounds))
        )

    def segment_ends(self, rows: NDArray[np.int64], origins: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where the segments of these rows end, if each row starts at its origin."""
        firsts = self._bounds[rows]
        counts = self._bounds[rows + 1] - firsts
        segments = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
        return np.asarray(
            self._tokens_before[segments + 1] + (origins - self._tokens_before[firsts]).repeat(counts)
        )

    def segments(self, row: int) -> list[NDArray[Any]]:
        """The row's doc_lengths, doc_ids and doc_offsets."""
        return [values[self._bounds[row] : self._bounds[row + 1]] for values in self.columns]


def _check_identity(path: str, found: dict[bytes, bytes], expected: dict[bytes, bytes]) -> None:
    if found.get(b"fingerprint") != expected[b"fingerprint"]:
        raise DatasetError(
            f"{path} belongs to another dataset than the manifest that was opened; "
            "copy it again, or open the dataset anew if it was rebuilt"
        )
    if found.get(b"path") != expected[b"path"]:
        raise DatasetError(f"{path} was written as {found.get(b'path', b'').decode()!r}; copy it again")


def array_view(array: pa.Array) -> NDArray[Any]:
    """`to_numpy` would do, but imports pandas wherever that is installed."""
    return np.frombuffer(array.buffers()[1], str(array.type), len(array))
