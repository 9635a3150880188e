"""A corpus that is a list of files: which reader each gets."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool

from shardmill.pipelines.fingerprint import fingerprint_of
from shardmill.pipelines.sources.base import Listing, Skip, SourceFile
from shardmill.pipelines.sources.formats.columnar import Arrow, Parquet
from shardmill.pipelines.sources.formats.delimited import Csv, Tsv
from shardmill.pipelines.sources.formats.json_files import Json, JsonLines
from shardmill.pipelines.sources.formats.lines import TextLines, WholeText
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.formats.streams import DECOMPRESSORS, compression_of, suffix_of
from shardmill.pipelines.sources.tasks import cut_into_tasks
from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import format_size, plural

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


def format_of(name: str, text_unit: str) -> type[FilePiece] | None:
    """The reader for a file, by the last suffix before that of its compression."""
    compression = compression_of(name) or ""
    reader = FORMATS.get(suffix_of(name[: len(name) - len(compression)]))
    return WholeText if text_unit == "file" and reader in (None, TextLines) else reader


def piece_for(file: SourceFile, reading: Reading) -> FilePiece:
    reader = format_of(file.name, reading.text_unit)
    if reader is None:
        raise SourceError(f"the name of {file.location} does not tell its format; {KNOWN_FORMATS}")
    return reader(file, reading)


class FileSource:
    revision: str | None = None
    """The commit that a Hub dataset is pinned to."""

    def __init__(
        self, files: Sequence[FilePiece], reading: Reading, notes: Sequence[str] = (), origin: object = None
    ) -> None:
        self.files, self._reading, self._notes, self._origin = files, reading, notes, origin

    def iter_texts(self) -> Iterator[str]:
        for piece in map(_measured, self.files):
            for index, (position, text) in enumerate(piece.records(lambda size: None)):
                if not isinstance(text, Skip):
                    if text:
                        yield text
                elif text.is_error:
                    raise SourceError(f"{piece.place(index, position)}: {text.cause}")

    def source_fingerprint(self) -> str:
        """Covers the files' names, and their sizes or origin. The dataset's fingerprint covers content."""
        files = [piece.name if self._origin else (piece.name, piece.file.size) for piece in self.files]
        return fingerprint_of([dataclasses.astuple(self._reading), self._origin, files])

    def listing(self, only_start: bool = False) -> Listing:
        """With `only_start`, a file whose size takes a request is asked only once its turn comes."""
        files = self.files if only_start else measure(self.files)
        known = all(piece.file.size is not None for piece in files)
        size = sum(piece.size for piece in files) if known else None
        kinds = collections.Counter(piece.format_name for piece in files)
        found = " and ".join(plural(count, f"{kind} file") for kind, count in kinds.items())
        notes = [f"Reading {found}" + (f", {format_size(size)}" if size else ""), *self._notes]
        for piece in files:
            if piece.file.size is not None and not piece.file.identity:
                notes.append(
                    f"{piece.file.location} comes with no ETag or date, so its tokens cannot be cached"
                )
                break
        return Listing(
            tasks=cut_into_tasks(map(_measured, files), len(files)),
            size=size,
            stamp=fingerprint_of([piece.file.identity or piece.file.location for piece in files]),
            notes=notes,
            unstamped=next((piece.file.location for piece in files if not piece.file.identity), None),
        )


def measure(files: Sequence[FilePiece]) -> Sequence[FilePiece]:
    """`files`, with the sizes that take a request asked for side by side."""
    if all(piece.file.size is not None for piece in files):
        return files
    with ThreadPool(8) as threads:  # Unlike an executor's, its threads do not outlive Ctrl-C.
        return list(threads.imap(_measured, files))


def _measured(piece: FilePiece) -> FilePiece:
    return piece if piece.file.size is not None else dataclasses.replace(piece, file=piece.file.measured())
