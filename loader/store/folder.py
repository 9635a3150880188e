"""Where a reader's files come from."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import pyarrow as pa

from shardmill.schemas.errors import DatasetError
from shardmill.schemas.io.mapping import UnmappedFile, map_or_open, map_or_read
from shardmill.schemas.manifest import Manifest, ShardFile


class Folder(Protocol):
    location: str
    """For messages. It holds no secret."""
    manifest: Manifest
    most_open: int
    """How many shards a reader may keep mapped."""

    def check(self, files: Sequence[ShardFile]) -> None:
        """Raise now about a missing or short file, if that is cheap to find."""

    def map(self, file: ShardFile) -> pa.Buffer | UnmappedFile:
        """The second where the file system refuses to map it."""

    def release(self, file: ShardFile) -> None:
        """The reader has done with it."""

    def read(self, path: str, most_bytes: int) -> pa.Buffer:
        """Any file, unchecked and past any cache."""


@runtime_checkable
class CachedFolder(Folder, Protocol):
    """A remote one, whose files pass through a cache."""

    cache_size: int

    def expect(self, files: Iterable[ShardFile], most_open: int, spare_files: int, afresh: bool) -> None:
        """Fetch these in order, in a thread, while at most `spare_files` wait unread."""


class LocalFolder:
    most_open = 256

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(os.path.expanduser(path)).absolute()
        self.location = str(self._path)
        self.manifest = Manifest.read(self._path)

    def check(self, files: Sequence[ShardFile]) -> None:
        for file in files:
            file.check_size(self._path)

    def map(self, file: ShardFile) -> pa.Buffer | UnmappedFile:
        file.check_size(self._path)
        return map_or_open(self._path / file.path)

    def release(self, file: ShardFile) -> None:
        pass

    def read(self, path: str, most_bytes: int) -> pa.Buffer:
        try:
            return map_or_read(self._path / path)
        except FileNotFoundError:
            raise DatasetError(f"{self._path / path} is missing; copy it again") from None


def open_folder(data: str | os.PathLike[str], **remote_options: Any) -> Folder:
    if "://" not in os.fspath(data):
        return LocalFolder(data)
    from shardmill.loader.store.remote import RemoteFolder

    return RemoteFolder(os.fspath(data), **remote_options)
