"""`Storage` on a file system."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from shardmill.pipelines.storage.threads import map_in_threads
from shardmill.schemas.errors import BuildError
from shardmill.schemas.io.mapping import map_or_read_span

_WRITE_TRIES = 3
_FLUSHING_THREADS = 16
# Mapping a file costs more than copying fewer bytes than these.
_MAPPED_BYTES = 2**18


class Disk:
    def read(self, location: str) -> bytes:
        return Path(location).read_bytes()

    def read_spans(self, spans: Sequence[tuple[str, int, int]]) -> list[memoryview]:
        sizes = [stop - start for _, start, stop in spans]
        # One block for all the small ones, which the kernel can give in huge pages.
        free = np.empty(sum(size for size in sizes if size < _MAPPED_BYTES), np.uint8).data
        found = []
        for (location, start, stop), size in zip(spans, sizes, strict=True):
            if size < _MAPPED_BYTES:
                found.append(_read_into(free[:size], location, start))
                free = free[size:]
            else:
                found.append(map_or_read_span(Path(location), start, stop))
        return found

    def write(self, location: str, chunks: Iterable[bytes | memoryview], staging: str | None = None) -> None:
        chunks = list(chunks)
        for tries_left in reversed(range(_WRITE_TRIES)):
            try:
                _write(Path(location), chunks, staging)
                return
            except OSError as error:
                # Another build may have tidied the folder away, if no lock keeps it out.
                if not (isinstance(error, FileNotFoundError) and tries_left):
                    raise _unwritable(location, error) from None

    def flush(self, locations: Sequence[str], evict: bool = False) -> None:
        # A file system serves flushes that wait together with one write of its journal.
        map_in_threads(lambda each: _flush(each, evict), locations, min(len(locations), _FLUSHING_THREADS))

    def size(self, location: str) -> int | None:
        try:
            return os.stat(location).st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        for parent, _, names in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                sizes[path[len(folder) + 1 :]] = self.size(path) or 0
        return sizes

    def folders(self, folder: str) -> list[str]:
        return next(os.walk(folder), ("", [], []))[1]

    def transfer(self, pairs: Sequence[tuple[str, str]]) -> None:
        for source, target in pairs:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            Path(source).replace(target)

    def delete(self, locations: Sequence[str]) -> None:
        for location in locations:
            Path(location).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def prune(self, folders: Iterable[str]) -> None:
        for folder in folders:
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _read_into(buffer: memoryview, location: str, start: int) -> memoryview:
    """The part of `buffer` that the file fills."""
    descriptor, filled = os.open(location, os.O_RDONLY), 0
    try:
        while filled < len(buffer) and (count := os.preadv(descriptor, [buffer[filled:]], start + filled)):
            filled += count
    finally:
        os.close(descriptor)
    return buffer[:filled]


def _flush(location: str, evict: bool) -> None:
    with open(location, "rb") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            raise _unwritable(location, error) from None
        if evict and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write(path: Path, chunks: Sequence[bytes | memoryview], staging: str | None) -> None:
    partial = Path(staging or path.parent, f"{uuid.uuid4().hex}.partial")
    try:
        for folder in {path.parent, partial.parent}:
            folder.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            file.writelines(chunks)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _unwritable(location: str, error: OSError) -> BuildError:
    return BuildError(
        f"cannot write {location}: {error.strerror}. Mend that, and the same command goes on from "
        "what is finished; or choose another --out or --cache-dir"
    )
