"""A dataset in a folder of this machine's file system."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.schemas.errors import DatasetError
from shardmill.schemas.files import ShardFile
from shardmill.schemas.io.flaws import checksum_flaw, size_flaw
from shardmill.schemas.io.mapping import UnmappedFile, map_or_open, map_or_read
from shardmill.schemas.manifest import Manifest


class LocalFolder:
    most_open = 256

    def __init__(
        self, path: str | os.PathLike[str], verify_checksums: bool, manifest: Manifest | None
    ) -> None:
        self._path = Path(os.path.expanduser(path)).absolute()
        self.location = str(self._path)
        self.manifest = manifest or Manifest.read(self._path)
        self._verify_checksums = verify_checksums
        # By a shard's path: how its file stood when it was last mapped, and when it passed its checksum.
        self._mapped: dict[str, tuple[int, int, int]] = {}
        self._verified: dict[str, tuple[int, int, int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": {}, "_verified": {}}  # Another process may be on another machine.

    def check(self, files: Sequence[ShardFile]) -> None:
        """One listing finds a missing file, with no call for each."""
        listed = set()
        for folder in {file.path.rpartition("/")[0] for file in files}:
            try:
                listed |= {f"{folder}/{name}" for name in os.listdir(self._path / folder)}
            except OSError:  # Looking at each file then says what is wrong, if anything.
                continue
        self.check_sizes([file for file in files if file.path not in listed])

    def check_sizes(self, files: Sequence[ShardFile]) -> None:
        for file in files:
            self._check_size(file)

    def map(self, file: ShardFile) -> pa.Buffer | UnmappedFile:
        self._mapped[file.path] = _signature(self._check_size(file))
        return map_or_open(self._path / file.path)

    def verify(self, file: ShardFile, data: pa.Buffer | UnmappedFile) -> None:
        if self._verify_checksums and self._verified.get(file.path) != self._mapped[file.path]:
            if flaw := checksum_flaw(file, data):
                raise self._damaged(file.path, flaw)
            self._verified[file.path] = self._mapped[file.path]

    def has_changed(self, file: ShardFile) -> bool:
        """A file that was deleted, or renamed over, lives on unchanged in its map."""
        try:
            now, before = _signature(os.stat(f"{self.location}/{file.path}")), self._mapped[file.path]
        except FileNotFoundError:
            return False
        return now[0] == before[0] and now != before

    def release(self, file: ShardFile) -> None:
        pass

    def read(self, path: str, most_bytes: int) -> pa.Buffer:
        try:
            return map_or_read(self._path / path)
        except FileNotFoundError:
            raise self._damaged(path, "is missing") from None

    def _check_size(self, file: ShardFile) -> os.stat_result:
        try:
            status = os.stat(f"{self.location}/{file.path}")
        except (FileNotFoundError, NotADirectoryError):
            raise self._damaged(file.path, "is missing, but the manifest lists it") from None
        if flaw := size_flaw(file, status.st_size):
            raise self._damaged(file.path, flaw)
        return status

    def _damaged(self, path: str, flaw: str) -> DatasetError:
        return DatasetError(f"{self._path / path} {flaw}; copy it again")


def _signature(status: os.stat_result) -> tuple[int, int, int]:
    # Not the mtime, which `cp -p` and `rsync --inplace` set back.
    return status.st_ino, status.st_size, status.st_ctime_ns
