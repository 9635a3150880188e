"""A file on this machine."""

import contextlib
import functools
import io
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shardmill.pipelines.sources.base import RawFile
from shardmill.schemas.errors import SourceError


@dataclass(frozen=True)
class LocalFile:
    name: str
    location: str
    size: int
    version: str
    _path: str
    """Absolute, since a cluster's workers start elsewhere."""

    is_remote = False

    @classmethod
    def at(cls, name: str, location: str) -> Self:
        with _explained(location):
            status = os.stat(location)
        if not stat.S_ISREG(status.st_mode):
            raise SourceError(f"{location} is a pipe or a device; save its content to a file first")
        # A name is stored as UTF-8, whatever bytes the file system holds.
        name = os.fsencode(name).decode("utf-8", "backslashreplace")
        return cls(name, location, status.st_size, _version(status), os.path.abspath(location))

    @property
    def identity(self) -> str:
        return f"{self._path} {self.version}"

    def measured(self) -> Self:
        return self

    def can_seek(self) -> bool:
        return True

    @contextlib.contextmanager
    def open(self) -> Iterator[RawFile]:
        with _explained(self.location):
            file = io.FileIO(self._path)
        with file:
            self._refuse_change(file)
            yield _Open(file, self.location)
            self._refuse_change(file)

    def _refuse_change(self, file: io.FileIO) -> None:
        if _version(os.fstat(file.fileno())) != self.version:
            raise SourceError(f"{self.location} changed during the build; build again once it is complete")


class LocalTree:
    """This machine's files, as a `Tree`."""

    def __init__(self) -> None:
        self._real_folder = functools.cache(os.path.realpath)

    def exists(self, location: str) -> bool:
        return os.path.lexists(location)

    def is_folder(self, location: str) -> bool:
        return os.path.isdir(location)

    def file(self, name: str, location: str) -> LocalFile:
        return LocalFile.at(name, location)

    def names(self, folder: str) -> list[str]:
        with _explained(folder):
            return os.listdir(folder)

    def read(self, location: str) -> bytes:
        return Path(location).read_bytes()

    def resolve(self, location: str) -> str:
        folder, name = os.path.split(location)
        if os.path.islink(location) or name in ("", ".", ".."):
            return os.path.realpath(location)
        return os.path.join(self._real_folder(folder), name)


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
    # The time of the last change cannot be set, so an edit that restores the other two still shows.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextlib.contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"cannot read {location}: {error.strerror or error}") from None
