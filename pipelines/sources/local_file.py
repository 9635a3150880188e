"""A file on this machine."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from shardmill.pipelines.sources.base import RawFile
from shardmill.schemas.errors import SourceError


@dataclass(frozen=True)
class LocalFile:
    name: str
    location: str
    size: int
    version: str

    is_remote = False

    @classmethod
    def at(cls, name: str, location: str) -> Self:
        with _explained(location):
            status = os.stat(location)
        if not stat.S_ISREG(status.st_mode):
            raise SourceError(f"{location} is a pipe or a device; save its content to a file first")
        # A name is stored as UTF-8, whatever bytes the file system holds.
        name = os.fsencode(name).decode("utf-8", "backslashreplace")
        return cls(name, location, status.st_size, _version(status))

    def measured(self) -> Self:
        return self

    def can_seek(self) -> bool:
        return True

    @contextlib.contextmanager
    def open(self) -> Iterator[RawFile]:
        with _explained(self.location):
            file = io.FileIO(self.location)
        with file:
            self._refuse_change(file)
            yield _Open(file, self.location)
            self._refuse_change(file)

    def _refuse_change(self, file: io.FileIO) -> None:
        if _version(os.fstat(file.fileno())) != self.version:
            raise SourceError(f"{self.location} changed during the build; build again once it is complete")


class _Open(RawFile):
    def __init__(self, file: io.FileIO, location: str) -> None:
        super().__init__()
        self._file, self._location = file, location

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with _explained(self._location):
            count = self._file.readinto(buffer) or 0
        self.advance(count)
        return count


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


@contextlib.contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"cannot read {location}: {error.strerror or error}") from None
