"""A shard on a file system that refuses to map it: each row is read when it is asked for."""

import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.schemas.columns import INPUT_IDS
from shardmill.schemas.files import ShardFile
from shardmill.schemas.io.mapping import UnmappedFile
from shardmill.schemas.shard import Bits, Shard, align_bits, changed_error, unpack_bits

# The ids come first after Arrow's header, which takes about 1 KB.
_MAX_HEADER_BYTES = 8192


class UnmappedShard:
    """Gives rows as `Shard` does, after the same checks, and keeps only where they lie."""

    def __init__(self, data: UnmappedFile, path: str, file: ShardFile, schema: pa.Schema) -> None:
        self._data, self._path = data, path
        ids_type = schema.types[0]
        self._row_length = ids_type.list_size
        self._dtype = np.dtype(str(ids_type.value_type))
        outline = self._read_outline(file.size, file.rows * self._row_length * self._dtype.itemsize)
        shard = Shard(outline, path, file, schema)
        self.index = shard.index
        self._header, self._ids_start = shard.header, len(shard.header)
        self._lists = {
            name: (each.ctypes.data - outline.address, each.dtype) for name, each in shard.lists.items()
        }
        self.flags = {name: bits.ctypes.data - outline.address for name, bits in shard.flags.items()}
        """The byte at which each starts."""

    def row(self, row: int) -> dict[str, NDArray[Any]]:
        first, stop = self.index.segment_range(row)
        spans = [
            (at + first * dtype.itemsize, at + stop * dtype.itemsize) for at, dtype in self._lists.values()
        ]
        ids, *lists = self._read_unchanged([self._ids_span(row), *spans])
        values = {INPUT_IDS.name: np.frombuffer(ids, self._dtype)}
        for (name, (_, dtype)), data in zip(self._lists.items(), lists, strict=True):
            values[name] = np.frombuffer(data, dtype)
        for name in self.flags:
            values[name] = unpack_bits(self.copy_flags(name, np.array([row]))[0], self._row_length)
        return values

    def copy_ids(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        data = b"".join(self._read_unchanged(map(self._ids_span, rows.tolist())))
        return np.frombuffer(data, self._dtype).reshape(len(rows), self._row_length)

    def copy_flags(self, name: str, rows: NDArray[np.int64]) -> Bits:
        starts, width = rows * self._row_length, -(-self._row_length // 8) + 1
        # The stream's end marker follows the columns, so there is always a byte more to read.
        spans = [(at, at + width) for at in (self.flags[name] + starts // 8).tolist()]
        data = np.frombuffer(b"".join(self._read_unchanged(spans)), np.uint8)
        return align_bits(data.reshape(len(rows), width), starts)

    def _ids_span(self, row: int) -> tuple[int, int]:
        row_bytes = self._row_length * self._dtype.itemsize
        return self._ids_start + row * row_bytes, self._ids_start + (row + 1) * row_bytes

    def _read_outline(self, size: int, ids_bytes: int) -> pa.Buffer:
        """The file with zeros for nearly all of its ids. Those pages are never touched, so take no memory."""
        outline = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        spans = [(0, min(size, _MAX_HEADER_BYTES)), (min(size, ids_bytes), size)]
        for (start, stop), data in zip(spans, self._read(spans), strict=True):
            outline[start:stop] = data
        return pa.py_buffer(outline)

    def _read_unchanged(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        """The header names the dataset and the shard. It is read last, since a copy overwrites it first."""
        *found, header = self._read([*spans, (0, len(self._header))])
        if header != self._header:
            raise changed_error(self._path, "replaced")
        return found

    def _read(self, spans: list[tuple[int, int]]) -> list[bytes]:
        try:
            found = self._data.read(spans)
        except FileNotFoundError:
            raise changed_error(self._path, "removed") from None
        if any(len(data) != stop - start for data, (start, stop) in zip(found, spans, strict=True)):
            raise changed_error(self._path, "cut short")
        return found
