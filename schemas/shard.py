"""One shard file, memory-mapped as NumPy arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.schemas.columns import COLUMNS, INPUT_IDS, Values
from shardmill.schemas.errors import DatasetError
from shardmill.schemas.files import ShardFile

Bits = NDArray[np.uint8]
"""Eight to a byte, the lowest first, as Arrow stores them."""


class SegmentIndex:
    """Which segments each row has, and where they end. It keeps no view of the file."""

    def __init__(self, bounds: NDArray[Any], lengths: NDArray[Any]) -> None:
        self.bounds = bounds.copy()
        """Each row's first segment, and at last the number of segments."""
        self._tokens_before = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        self.filled: NDArray[np.int64] = np.diff(self._tokens_before[bounds])
        """Each row's tokens, padding aside."""

    def segment_range(self, row: int) -> tuple[int, int]:
        return self.bounds.item(row), self.bounds.item(row + 1)

    def segment_ends(self, rows: NDArray[np.int64], origins: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where the segments of these rows end, if each row starts at its origin."""
        firsts = self.bounds[rows]
        counts = self.bounds[rows + 1] - firsts
        segments = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
        return np.asarray(
            self._tokens_before[segments + 1] + (origins - self._tokens_before[firsts]).repeat(counts)
        )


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

        self.input_ids = array_view(batch[INPUT_IDS.name].values).reshape(file.rows, -1)
        self.tokens = self.input_ids.reshape(-1).data
        """Of all rows end to end."""
        self._path = path
        self._header_view = memoryview(data)[: max(0, self.input_ids.ctypes.data - data.address)]
        self.header = bytes(self._header_view)
        """All before the ids. It names the dataset and the shard."""
        self.lists: dict[str, NDArray[Any]] = {}
        """The columns that have a value for each segment, of all rows end to end."""
        self.flags: dict[str, Bits] = {}
        """Those that have a bit for each token."""
        bounds = array_view(batch["doc_lengths"].offsets)
        for column in (each for each in COLUMNS if each.name in schema.names):
            array = batch[column.name]
            if column.bit:
                size = -(-self.input_ids.size // 8)
                self.flags[column.name] = np.frombuffer(array.values.buffers()[1], np.uint8, size)
            elif column.per != "token":
                self.lists[column.name] = array_view(array.values)
                if not np.array_equal(array_view(array.offsets), bounds):
                    raise DatasetError(
                        f"{path} is damaged (its columns disagree on the segments); copy it again"
                    )
        self.index = SegmentIndex(bounds, self.lists["doc_lengths"])
        self.filled = self.index.filled
        if self.filled.max() > self.input_ids.shape[1]:
            raise DatasetError(f"{path} is damaged (a row's segments overflow it); copy it again")

    def segment_starts(self) -> NDArray[np.int64]:
        """The token of the whole shard at which each segment starts."""
        lengths = self.lists["doc_lengths"].astype(np.int64)
        padding = self.input_ids.shape[1] - self.filled
        padding_before = np.repeat(np.cumsum(padding) - padding, np.diff(self.index.bounds))
        return np.asarray(np.cumsum(lengths) - lengths + padding_before)

    def values(self) -> Values:
        flags = {name: unpack_bits(bits, self.input_ids.size) for name, bits in self.flags.items()}
        return {INPUT_IDS.name: self.input_ids.reshape(-1)} | self.lists | flags

    def row(self, row: int) -> dict[str, NDArray[Any]]:
        first, stop = self.index.segment_range(row)
        values = {INPUT_IDS.name: self.input_ids[row]}
        values |= {name: each[first:stop] for name, each in self.lists.items()}
        for name in self.flags:
            values[name] = unpack_bits(self.copy_flags(name, np.array([row]))[0], self.input_ids.shape[1])
        return values

    def copy_flags(self, name: str, rows: NDArray[np.int64]) -> Bits:
        """A row of bits for each."""
        bits, length = self.flags[name], self.input_ids.shape[1]
        if length % 8:
            firsts = (rows * length // 8)[:, None]
            copied = align_bits(bits.take(firsts + np.arange(length // 8 + 2), mode="clip"), rows * length)
        else:
            copied = bits.reshape(-1, length // 8)[rows]
        self.check_header()
        return copied

    def copy_ids(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        ids = self.input_ids[rows]
        self.check_header()
        return ids

    def check_header(self) -> None:
        """Call it after copying rows out. Whatever overwrites the file has then begun with the header."""
        if not self.header.startswith(self._header_view):
            raise changed_error(self._path, "replaced")


def align_bits(rows: Bits, starts: NDArray[np.int64]) -> Bits:
    """Each row has the bytes from the one with bit `start`. It then begins there, and is a byte shorter."""
    pairs = rows[:, :-1] | rows[:, 1:].astype(np.uint16) << 8
    return np.asarray(pairs >> (starts % 8).astype(np.uint16)[:, None]).astype(np.uint8)


def unpack_bits(bits: Bits, length: int) -> NDArray[np.bool_]:
    return np.unpackbits(bits, axis=-1, count=length, bitorder="little").view(bool)


def changed_error(path: str, how: str) -> DatasetError:
    return DatasetError(
        f"{path} was {how} while it was being read; copy it again, or open the dataset anew if it was rebuilt"
    )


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
    return np.frombuffer(array.buffers()[1], dtype_of(array.type), len(array))


def dtype_of(arrow_type: pa.DataType) -> str:
    return "float32" if arrow_type == pa.float32() else str(arrow_type)  # To NumPy, a float has 64 bits.
