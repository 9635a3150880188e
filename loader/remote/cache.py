"""A size-bounded folder of shards that every process of a machine shares.

Nothing in it is ever held: a file that is evicted while mapped stays readable, so no process waits for
another to finish reading, and none can deadlock. The only locks are the kernel's, which end with their
process.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from shardmill.loader.shard import map_file
from shardmill.schemas.manifest import Checksum, ShardFile

# Only such names are ever deleted, so a cache_dir that holds other things is safe.
_ENTRY = re.compile(r"[0-9a-f]{32}-(\d+)\.(shard|partial)")
# A file that its reader has done with is made to look this much older, so it goes before any other.
_RELEASED_SECONDS = 7 * 86_400


@contextlib.contextmanager
def _locked(path: Path, flags: int = os.O_CREAT, wait: bool = True) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing alone would leave the lock to a forked worker.
        os.close(descriptor)


class ShardCache:
    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self.size = folder, size

    def map(self, file: ShardFile, download: Callable[[Path], None]) -> pa.Buffer:
        while True:
            self.fetch(file, download)
            with contextlib.suppress(FileNotFoundError):  # Evicted this very moment.
                data = map_file(self._path(file))
                if str(Checksum(data)) == file.checksum:
                    return data
                with _locked(self.folder / "lock"):  # It was damaged while it lay here.
                    self._path(file).unlink()

    def fetch(self, file: ShardFile, download: Callable[[Path], None]) -> None:
        """Return once the file is here. If another process is fetching it, wait for that one."""
        path = self._path(file)
        partial = path.with_suffix(".partial")
        self.folder.mkdir(parents=True, exist_ok=True)
        while True:
            with contextlib.ExitStack() as downloading:
                with _locked(self.folder / "lock"):
                    with contextlib.suppress(FileNotFoundError):
                        if path.stat().st_size == file.size:
                            return os.utime(path)
                    descriptor = self._reserve(partial, file.size, downloading)
                if descriptor is not None:
                    downloading.callback(self._abandon, partial, descriptor)
                    download(partial)
                    os.fsync(descriptor)
                    with _locked(self.folder / "lock"):
                        partial.replace(path)
                    return None
            time.sleep(0.05)

    def release(self, file: ShardFile) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path(file), (time.time(), time.time() - _RELEASED_SECONDS))

    def _path(self, file: ShardFile) -> Path:
        return self.folder / f"{hashlib.sha256(file.checksum.encode()).hexdigest()[:32]}-{file.size}.shard"

    def _abandon(self, partial: Path, descriptor: int) -> None:
        with _locked(self.folder / "lock"), contextlib.suppress(FileNotFoundError):
            if os.path.samestat(partial.stat(), os.fstat(descriptor)):
                partial.unlink()

    def _reserve(self, partial: Path, size: int, downloading: contextlib.ExitStack) -> int | None:
        """Make room, and lock `partial`. None if it is being fetched, or downloads fill the cache."""
        whole, used = [], 0
        for entry in os.scandir(self.folder):
            if not (match := _ENTRY.fullmatch(entry.name)):
                continue
            if match[2] == "shard":
                whole.append((entry.stat().st_mtime, entry.path, int(match[1])))
                continue
            try:
                with _locked(Path(entry.path), wait=False):
                    os.unlink(entry.path)  # Its process was killed.
            except BlockingIOError:
                used += int(match[1])
        if partial.exists() or used + size > self.size:
            return None
        used += sum(each for _, _, each in whole)
        for _, path, freed in sorted(whole):
            if used + size <= self.size:
                break
            os.unlink(path)
            used -= freed
        return downloading.enter_context(_locked(partial))
