"""A corpus that is a list of files: which reader each gets, and how they are cut into tasks."""

import collections
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.pool import ThreadPool

from shardmill.pipelines.sources.base import Listing, Piece, Skip, SourceFile, Task
from shardmill.pipelines.sources.formats.columnar import Arrow, Parquet
from shardmill.pipelines.sources.formats.delimited import Csv, Tsv
from shardmill.pipelines.sources.formats.json_files import Json, JsonLines
from shardmill.pipelines.sources.formats.lines import TextLines, WholeText
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.formats.streams import DECOMPRESSORS
from shardmill.pipelines.storage import fingerprint_of
from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import format_size, plural
from shardmill.schemas.urls import absolute

FORMATS: dict[str, type[FilePiece]] = {
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": Json,
    ".parquet": Parquet,
    ".arrow": Arrow,
    ".feather": Arrow,
    ".csv": Csv,
    ".tsv": Tsv,
    ".txt": TextLines,
    ".text": TextLines,
}
KNOWN_FORMATS = (
    f"shardmill reads {', '.join(FORMATS)}, plain or as {', '.join(DECOMPRESSORS)}, "
    "and any text file with --text-unit file"
)

MAX_TASK_BYTES = 2**28
# Hosts limit the number of requests, and a task makes at least one.
MIN_REMOTE_TASK_BYTES = 2**26
# What opening a file costs, counted as bytes, so that a task of tiny files is no slower than others.
OPENING_BYTES = 4096


def format_of(name: str, text_unit: str) -> type[FilePiece] | None:
    """The reader for a file, by the last suffix before that of its compression."""
    stem, suffix = os.path.splitext(name.lower())
    reader = FORMATS.get(os.path.splitext(stem)[1] if suffix in DECOMPRESSORS else suffix)
    return WholeText if text_unit == "file" and reader in (None, TextLines) else reader


def piece_for(file: SourceFile, reading: Reading) -> FilePiece:
    reader = format_of(file.name, reading.text_unit)
    if reader is None:
        raise SourceError(f"the name of {file.location} does not tell its format; {KNOWN_FORMATS}")
    return reader(file, reading)


def task_size(corpus_bytes: int) -> int:
    """Bytes to a task. Growing as the root gives a small corpus many tasks, and a large one large parts."""
    return min(max(math.isqrt(corpus_bytes * 2**17), 2**18), MAX_TASK_BYTES)


def group_into_tasks(pieces: Iterable[Piece], task_bytes: int) -> Iterator[Task]:
    task: list[Piece] = []
    load = 0
    for piece in pieces:
        if task and load + piece.size > task_bytes:
            yield tuple(task)
            task, load = [], 0
        task.append(piece)
        load += piece.size + OPENING_BYTES
        if load >= task_bytes:  # At once, so that no file is looked at before it is needed.
            yield tuple(task)
            task, load = [], 0
    if task:
        yield tuple(task)


class FileSource:
    def __init__(
        self, files: Sequence[FilePiece], reading: Reading, notes: Sequence[str] = (), origin: object = None
    ) -> None:
        self._files, self._reading, self._notes, self._origin = files, reading, notes, origin

    def iter_texts(self) -> Iterator[str]:
        for piece in map(_measured, self._files):
            for index, (position, text) in enumerate(piece.records(lambda size: None)):
                if not isinstance(text, Skip):
                    if text:
                        yield text
                elif text.is_error:
                    raise SourceError(f"{piece.place(index, position)}: {text.cause}")

    def source_fingerprint(self) -> str:
        """Covers the files' names, and their sizes or origin. The dataset's fingerprint covers content."""
        files = [piece.name if self._origin else (piece.name, piece.file.size) for piece in self._files]
        return fingerprint_of([dataclasses.astuple(self._reading), self._origin, files])

    def listing(self, only_start: bool = False) -> Listing:
        """With `only_start`, a file whose size takes a request is asked only once its turn comes."""
        files = self._files if only_start else measure(self._files)
        known = all(piece.file.size is not None for piece in files)
        size = sum(piece.size for piece in files) if known else None
        task_bytes = MAX_TASK_BYTES if size is None else task_size(size)
        if any(piece.file.is_remote for piece in files):
            task_bytes = max(task_bytes, MIN_REMOTE_TASK_BYTES)
        pieces = (piece for whole in map(_measured, files) for piece in whole.cut(task_bytes))
        kinds = collections.Counter(piece.format_name for piece in files)
        found = " and ".join(plural(count, f"{kind} file") for kind, count in kinds.items())
        return Listing(
            tasks=group_into_tasks(pieces, task_bytes),
            size=size,
            stamp=fingerprint_of([(absolute(piece.file.location), piece.file.version) for piece in files]),
            notes=[f"Reading {found}" + (f", {format_size(size)}" if size else ""), *self._notes],
        )


def measure(files: Sequence[FilePiece]) -> Sequence[FilePiece]:
    """`files`, with the sizes that take a request asked for side by side."""
    if all(piece.file.size is not None for piece in files):
        return files
    with ThreadPool(8) as threads:  # Unlike an executor's, its threads do not outlive Ctrl-C.
        return list(threads.imap(_measured, files))


def _measured(piece: FilePiece) -> FilePiece:
    return piece if piece.file.size is not None else dataclasses.replace(piece, file=piece.file.measured())
