"""A corpus that is a list of files: which reader each gets, and how they are cut into tasks."""

import collections
import math
import os
from collections.abc import Iterable, Iterator, Sequence

from shardmill.pipelines.sources.base import Listing, Piece, Skip, Task
from shardmill.pipelines.sources.lines import JsonLines, TextLines, WholeText
from shardmill.pipelines.sources.parquet import Parquet
from shardmill.pipelines.sources.piece import FilePiece
from shardmill.pipelines.sources.streams import DECOMPRESSORS, SourceFile
from shardmill.pipelines.storage import fingerprint_of
from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import format_size, plural

FORMATS: dict[str, type[FilePiece]] = {
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": JsonLines,
    ".parquet": Parquet,
    ".txt": TextLines,
    ".text": TextLines,
}
KNOWN_FORMATS = (
    f"shardmill reads {', '.join(FORMATS)}, plain or as {', '.join(DECOMPRESSORS)}, "
    "and any text file with --text-unit file"
)

# What opening a file costs, counted as bytes, so that a task of tiny files is no slower than others.
_OPENING_BYTES = 4096


def format_of(name: str, text_unit: str) -> type[FilePiece] | None:
    """The reader for a file, by the last suffix before that of its compression."""
    stem, suffix = os.path.splitext(name.lower())
    reader = FORMATS.get(os.path.splitext(stem)[1] if suffix in DECOMPRESSORS else suffix)
    return WholeText if text_unit == "file" and reader in (None, TextLines) else reader


def task_size(corpus_bytes: int) -> int:
    """Bytes to a task. Growing as the root gives a small corpus many tasks, and a large one large parts."""
    return min(max(math.isqrt(corpus_bytes * 2**17), 2**18), 2**28)


def group_into_tasks(pieces: Iterable[Piece], task_bytes: int) -> Iterator[Task]:
    task: list[Piece] = []
    load = 0
    for piece in pieces:
        if task and load + piece.size > task_bytes:
            yield tuple(task)
            task, load = [], 0
        task.append(piece)
        load += piece.size + _OPENING_BYTES
    if task:
        yield tuple(task)


class FileSource:
    def __init__(
        self, files: Sequence[SourceFile], text_column: str, text_unit: str, notes: Sequence[str] = ()
    ) -> None:
        self._notes = notes
        self._reading = [text_column, text_unit]
        self._files: list[FilePiece] = []
        for file in files:
            reader = format_of(file.name, text_unit)
            if reader is None:
                raise SourceError(f"the name of {file.location} does not tell its format; {KNOWN_FORMATS}")
            self._files.append(reader(file, text_column, file.size))

    def iter_texts(self) -> Iterator[str]:
        for piece in self._files:
            for index, (position, text) in enumerate(piece.records(lambda size: None)):
                if not isinstance(text, Skip):
                    if text:
                        yield text
                elif text.is_error:
                    raise SourceError(f"{piece.place(index, position)}: {text.cause}")

    def source_fingerprint(self) -> str:
        """Covers the files' names and sizes. The dataset's own fingerprint covers their content."""
        return fingerprint_of([self._reading, [(piece.name, piece.size) for piece in self._files]])

    def listing(self) -> Listing:
        size = sum(piece.size for piece in self._files)
        task_bytes = task_size(size)
        pieces = (
            piece for whole in self._files for piece in (whole.cut(task_bytes) if whole.size else [whole])
        )
        kinds = collections.Counter(piece.format_name for piece in self._files)
        found = " and ".join(plural(count, f"{kind} file") for kind, count in kinds.items())
        return Listing(
            tasks=group_into_tasks(pieces, task_bytes),
            size=size,
            stamp=fingerprint_of([piece.file.version for piece in self._files]),
            notes=[f"Reading {found}, {format_size(size)}", *self._notes],
        )
