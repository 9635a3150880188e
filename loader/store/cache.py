"""A size-bounded folder of shards that every process of a machine shares.

Nothing in it is ever held: a file that is evicted while mapped stays readable, so no process waits for
another to finish reading, and none can deadlock. The only locks are the kernel's, which end with their
process. A download holds the lock of an empty `.partial` file, and writes to an `.incoming` file beside that,
since a storage library may delete the file that it is given.

Where the file system has no locks, each process downloads under a name of its own and renames that into
place. Rows are as safe, since every file's checksum is checked as it is opened. But a download cannot be
told from a killed one except by its age, and the cache's size is kept only roughly.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from shardmill.loader.store.file_locks import NoLocksError, is_locked, locked, wait_until_unlocked
from shardmill.schemas.files import ShardFile
from shardmill.schemas.io.flaws import checksum_flaw
from shardmill.schemas.io.mapping import UnmappedFile, map_or_open, map_or_read

# Only such names are ever deleted, so a cache_dir that holds other things is safe.
_ENTRY = re.compile(r"[0-9a-f]{32}-(\d+)\.(shard|partial|[0-9a-f]{32}\.partial)")
# A file that its reader has done with is made to look this much older, so it goes before any other.
_RELEASED_SECONDS = 7 * 86_400
# Without locks, a download that has not grown for this long is not waited for.
_STALLED_SECONDS = 2
# And after this long it is deleted. A live one that is retrying pauses for up to two minutes.
_ABANDONED_SECONDS = 300
_POLL_SECONDS = 0.05
# Without maps, files up to this size are read whole. A window can span more of them than a process may open.
_SMALL_BYTES = 2**20


class _Entry(NamedTuple):
    modified: float
    path: Path
    size: int
    """Once it is whole."""
    kind: str
    """What follows the first dot of its name."""


@functools.cache
def _warn_once(folder: Path, cause: str) -> None:
    logging.getLogger("shardmill").warning(
        "cannot lock files in %s (%s), so processes that share this cache may download a shard twice, and "
        "exceed cache_size for a time. The rows are the same. To avoid it, put cache_dir on a local disk",
        folder,
        cause,
    )


class ShardCache:
    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self.size = folder, size
        self._has_locks = True

    def check_locks(self) -> None:
        """Call it before workers start, so that they need not each find out and warn."""
        # The lock may be taken. Any other failure is raised when a file is fetched.
        with contextlib.suppress(OSError), self._noting_refusal():
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder / "lock", wait=False):
                pass

    def map(self, file: ShardFile, download: Callable[[Path], None]) -> pa.Buffer | UnmappedFile:
        path = self._path(file)
        while True:
            self.fetch(file, download)
            with contextlib.suppress(FileNotFoundError):  # Evicted this very moment.
                data = map_or_read(path) if file.size <= _SMALL_BYTES else map_or_open(path, keep_open=True)
                if not checksum_flaw(file, data):
                    return data
                path.unlink()  # It was damaged while it lay here.

    def fetch(self, file: ShardFile, download: Callable[[Path], None]) -> None:
        """Return once the file is here. If another process is fetching it, wait for that one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._has_locks:
            with self._noting_refusal():
                return self._fetch_with_locks(file, download)
        return self._fetch_without_locks(file, download)

    def release(self, file: ShardFile) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path(file), (time.time(), time.time() - _RELEASED_SECONDS))

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except NoLocksError as error:
            self._has_locks = False
            _warn_once(self.folder, str(error))

    def _fetch_with_locks(self, file: ShardFile, download: Callable[[Path], None]) -> None:
        path = self._path(file)
        partial, incoming = path.with_suffix(".partial"), path.with_suffix(".incoming")
        while True:
            with contextlib.ExitStack() as downloading:
                with locked(self.folder / "lock"):
                    if self._touch(file):
                        return
                    is_coming = is_locked(partial)
                    descriptor = None if is_coming else self._reserve(partial, file.size, downloading)
                if descriptor is not None:
                    downloading.callback(self._abandon, partial, descriptor)
                    download(incoming)
                    with incoming.open("r+b") as written:
                        os.fsync(written)
                    with locked(self.folder / "lock"):
                        incoming.replace(path)
                        partial.unlink(missing_ok=True)
                    return
            if is_coming:
                wait_until_unlocked(partial)
            else:
                time.sleep(_POLL_SECONDS)

    def _fetch_without_locks(self, file: ShardFile, download: Callable[[Path], None]) -> None:
        path = self._path(file)
        if not self._touch(file):
            self._wait_while_growing(path)
        if self._touch(file):
            return
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        partial.touch()  # First, so that others count it.
        try:
            self._evict(self._entries(), self.size)
            download(partial)
            partial.replace(path)
        except FileNotFoundError:
            if partial.exists():
                raise
            return  # Another process was faster, or took this download for abandoned. `map` asks again.
        finally:
            partial.unlink(missing_ok=True)
        for needless in self._downloads_of(path):
            needless.unlink(missing_ok=True)
        # Downloads that ran side by side may have overfilled the cache.
        self._evict([entry for entry in self._entries() if entry.path != path], self.size - file.size)

    def _wait_while_growing(self, path: Path) -> None:
        """Wait for other downloads of this file, as long as one of them gets further."""
        sizes: dict[Path, int] = {}
        deadline = 0.0
        while downloads := self._downloads_of(path):
            for partial in downloads:
                with contextlib.suppress(FileNotFoundError):
                    if (size := partial.stat().st_size) > sizes.get(partial, -1):
                        sizes[partial], deadline = size, time.monotonic() + _STALLED_SECONDS
            if path.exists() or time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)

    def _downloads_of(self, path: Path) -> list[Path]:
        """Those that were begun without a lock."""
        return list(self.folder.glob(f"{path.stem}.{'[0-9a-f]' * 32}.partial"))

    def _touch(self, file: ShardFile) -> bool:
        """Whether the file is here. If so, it is now the last to be evicted."""
        with contextlib.suppress(FileNotFoundError):
            if self._path(file).stat().st_size == file.size:
                os.utime(self._path(file))
                return True
        return False

    def _path(self, file: ShardFile) -> Path:
        return self.folder / f"{hashlib.sha256(file.checksum.encode()).hexdigest()[:32]}-{file.size}.shard"

    def _abandon(self, partial: Path, descriptor: int) -> None:
        with locked(self.folder / "lock"), contextlib.suppress(FileNotFoundError):
            if os.path.samestat(partial.stat(), os.fstat(descriptor)):
                _delete_download(partial)

    def _reserve(self, partial: Path, size: int, downloading: contextlib.ExitStack) -> int | None:
        """Make room, and lock `partial`. None if it is being fetched, or downloads fill the cache."""
        entries = [
            entry for entry in self._entries() if entry.kind != "partial" or not _delete_if_killed(entry.path)
        ]
        # A download without a lock may be a killed one, so it is no reason to wait.
        if (
            partial.exists()
            or size + sum(each.size for each in entries if each.kind == "partial") > self.size
        ):
            return None
        self._evict(entries, self.size - size)
        return downloading.enter_context(locked(partial))

    def _entries(self) -> list[_Entry]:
        """The oldest first. Abandoned downloads are deleted on the way, where no lock would show them."""
        entries = []
        for found in os.scandir(self.folder):
            if not (match := _ENTRY.fullmatch(found.name)):
                continue
            with contextlib.suppress(FileNotFoundError):
                entry = _Entry(found.stat().st_mtime, Path(found.path), int(match[1]), match[2])
                goes_by_age = entry.kind != "shard" and not (entry.kind == "partial" and self._has_locks)
                if goes_by_age and entry.modified < time.time() - _ABANDONED_SECONDS:
                    _delete_download(entry.path)
                else:
                    entries.append(entry)
        return sorted(entries)

    @staticmethod
    def _evict(entries: list[_Entry], most_bytes: int) -> None:
        used = sum(entry.size for entry in entries)
        for entry in entries:
            if used > most_bytes and entry.kind == "shard":
                entry.path.unlink(missing_ok=True)
                used -= entry.size


def _delete_if_killed(partial: Path) -> bool:
    """Whether nobody held the download's lock, and so it was deleted."""
    if is_locked(partial):
        return False
    _delete_download(partial)
    return True


def _delete_download(partial: Path) -> None:
    partial.with_suffix(".incoming").unlink(missing_ok=True)
    partial.unlink(missing_ok=True)
