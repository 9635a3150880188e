"""Map a file into memory, or read it where the file system refuses that, as Weka and some FUSE do."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from shardmill.schemas.files import Checksum

# Not ENOMEM: a process that is out of memory or of maps is not helped by reading.
_REFUSALS = (errno.ENODEV, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS, errno.EPERM, errno.EACCES)
_BLOCK_BYTES = 2**20


def try_map(path: Path) -> pa.Buffer | None:
    """None if the file system refuses. The map holds no file descriptor, unlike those of Python's `mmap`."""
    try:
        with pa.memory_map(str(path)) as mapped:
            return mapped.read_buffer()
    except OSError as error:
        # Arrow gives a failed mmap no errno, only the errno's text.
        if str(error).endswith(tuple(map(os.strerror, _REFUSALS))):
            return None
        raise


def map_or_read(path: Path) -> pa.Buffer:
    """For a file that is needed whole."""
    data = try_map(path)
    return pa.py_buffer(path.read_bytes()) if data is None else data


def map_or_read_span(path: Path, start: int, stop: int) -> memoryview:
    """Those bytes, or fewer if the file is shorter."""
    data = try_map(path)
    if data is None:
        return memoryview(UnmappedFile(path).read([(start, stop)])[0])
    return memoryview(data).cast("B")[start:stop]


class UnmappedFile:
    """A file that is read in spans, from any thread or forked process.

    With `keep_open` it stays readable after it is deleted, as a map does, at the cost of a file descriptor.
    """

    def __init__(self, path: Path, keep_open: bool = False) -> None:
        self._path = path
        self._kept = pa.OSFile(str(path)) if keep_open else None  # It closes when it is dropped.

    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        """For each (start, stop), those bytes, or fewer if the file is shorter."""
        if self._kept is not None:
            return [_read_span(self._kept.fileno(), *span) for span in spans]
        with open(self._path, "rb", buffering=0) as file:
            return [_read_span(file.fileno(), *span) for span in spans]

    def checksum(self) -> str:
        checksum, start = Checksum(), 0
        while block := self.read([(start, start + _BLOCK_BYTES)])[0]:
            checksum.update(block)
            start += len(block)
        return str(checksum)


def map_or_open(path: Path, keep_open: bool = False) -> pa.Buffer | UnmappedFile:
    """For a file that should not be in memory all at once."""
    data = try_map(path)
    return UnmappedFile(path, keep_open) if data is None else data


def _read_span(descriptor: int, start: int, stop: int) -> bytes:
    blocks = []
    # One call may give less than was asked for, and Linux never gives more than 2 GB.
    while start < stop and (block := os.pread(descriptor, stop - start, start)):
        blocks.append(block)
        start += len(block)
    return b"".join(blocks)
