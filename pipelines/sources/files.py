"""A corpus that is a list of files: which reader each gets."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from shardmill.pipelines.runtime.events import Note, log, warn
from shardmill.pipelines.sources.archives.piece import Archive
from shardmill.pipelines.sources.archives.splits import ArchiveSplit
from shardmill.pipelines.sources.base import Listing, SourceFile, describe_skip
from shardmill.pipelines.sources.folders.doubts import Doubt
from shardmill.pipelines.sources.formats.choose import (
    FORMATS,
    KNOWN_FORMATS,
    advice_for,
    format_of,
    is_archive,
    is_named_archive,
    may_be_tar,
    named_format,
)
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.tasks import FileTasks, count_tasks, with_size
from shardmill.pipelines.storage.threads import map_in_threads
from shardmill.schemas.columns import no_text_column
from shardmill.schemas.errors import SourceError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.quantities import format_size, plural
from shardmill.schemas.records import RecordStatus, Skip, text_of

T = TypeVar("T")


def piece_for(file: SourceFile, reading: Reading) -> FilePiece:
    """For a file that is no archive."""
    reader = format_of(file.name, reading)
    if reader is None:
        raise SourceError(
            f"the name of {file.location} does not tell its format: {advice_for(file.measured())}.\n"
            f"By their names, {KNOWN_FORMATS}"
        )
    return reader(file, reading)


def find_archives(files: Sequence[SourceFile], reading: Reading, known: Mapping[str, bool]) -> set[str]:
    """Their names. `known` has the answer, by location, for files that have been looked into."""
    unsure = [file for file in files if may_be_tar(file.name) and file.location not in known]
    answers = side_by_side(lambda file: is_archive(file.measured(), reading), unsure)
    found = {file.name for file, answer in zip(unsure, answers, strict=True) if answer}
    return found | {file.name for file in files if is_named_archive(file.name) or known.get(file.location)}


def pieces_for(
    files: Sequence[SourceFile],
    archives: Collection[str],
    reading: Reading,
    split: str,
    of_split: Collection[str],
) -> list[FilePiece]:
    """`archives` are names. `of_split` has the locations of the files that are known to be in `split`."""
    if reading.format and all(file.name in archives or named_format(file.name) for file in files):
        reading = dataclasses.replace(reading, format_covers_txt=True)  # It would otherwise be for no file.
    return [
        Archive(
            file,
            reading,
            split=ArchiveSplit.of(split, file, file.location in of_split),
            is_alone=len(files) == 1,
        )
        if file.name in archives
        else piece_for(file, reading)
        for file in files
    ]


def side_by_side(ask: Callable[[SourceFile], T], files: Sequence[SourceFile]) -> list[T]:
    """`ask` for each file, in threads where that takes requests."""
    return map_in_threads(ask, files, 8 if any(file.is_remote for file in files) else 1)


class HubDataset(NamedTuple):
    name: str
    revision: str | None
    licenses: Sequence[str] = ()


class FileSource:
    on_hub: HubDataset | None = None
    revision: str | None = None
    """The commit that a Hub dataset is pinned to."""

    def __init__(
        self, files: Sequence[FilePiece], reading: Reading, notes: Sequence[str] = (), origin: object = None
    ) -> None:
        self.files, self._reading, self._notes, self._origin = files, reading, notes, origin

    def iter_texts(self) -> Iterator[str]:
        for note in self._notes:
            if isinstance(note, Doubt):
                warn(note)
        has_text, files_without_text = False, []
        for piece in map(with_size, self.files):
            file_has_text, missing = False, None
            for index, record in enumerate(piece.records(lambda size: None)):
                text = text_of(record.fields, piece.reading.column)
                if not isinstance(text, Skip):
                    if text:
                        has_text = file_has_text = True
                        yield text
                elif text.is_error:
                    raise SourceError(describe_skip(text, piece, index, record))
                elif text.status == RecordStatus.MISSING_TEXT:
                    missing = missing or describe_skip(text, piece, index, record)
            if missing and not file_has_text:
                files_without_text.append(missing)
        if files_without_text and not has_text:
            raise no_text_column(files_without_text[0])
        if files_without_text:
            count = plural(len(files_without_text), "file")
            log(Note(f"{count} gave no text, as in {files_without_text[0]}", warning=True))

    def source_fingerprint(self) -> str:
        """Covers the files' names, and their sizes or origin. The dataset's fingerprint covers content."""
        files = [piece.name if self._origin else (piece.name, piece.file.size) for piece in self.files]
        # One archive can give several corpora, as a folder can.
        splits = sorted({piece.split_name for piece in self.files if isinstance(piece, Archive)})
        return fingerprint_of([self._reading.fingerprinted(), self._origin, files, *splits])

    def _fingerprinted_parts(self) -> Iterator[object]:
        """What stands for it in the fingerprint of a user's code that holds or extends it."""
        own = {"files", "revision", "on_hub", "_reading", "_notes", "_origin"}
        yield from (type(self), FileSource.source_fingerprint(self))
        yield [piece.file.identity for piece in self.files]
        yield {name: each for name, each in vars(self).items() if name not in own}

    def listing(self, only_start: bool = False) -> Listing:
        """It also gives the warnings about the files.

        With `only_start`, a file whose size takes a request is asked only once its turn comes.
        """
        files = list(map(_limited, self.files)) if only_start else measure(self.files)
        known = all(piece.file.size is not None for piece in files)
        size = sum(piece.size for piece in files) if known else None
        kinds = collections.Counter(piece.format_name for piece in files)
        found = ", ".join(plural(count, f"{kind} file") for kind, count in kinds.items())
        notes = [f"Reading {found}" + (f", {format_size(size)}" if size else "")]
        notes += self._notes
        if (wanted := self._reading.format) and (others := _read_by_name(files, wanted)):
            notes.append(
                f"Reading {len(others):,} as their names say, not as --format {wanted}, such as {others[0]}"
            )
        for piece in files:
            if piece.file.size is not None and not piece.file.identity:
                notes.append(
                    f"{piece.file.location} comes with no ETag or date, so its tokens cannot be cached"
                )
                break
        return Listing(
            tasks=FileTasks(files),
            size=size,
            stamp=fingerprint_of([piece.file.identity or piece.file.location for piece in files]),
            notes=notes,
            most_tasks=count_tasks(files),
            text_column=self._reading.column,
            unstamped=next((piece.file.location for piece in files if not piece.file.identity), None),
        )


def _read_by_name(files: Sequence[FilePiece], wanted: str) -> list[str]:
    others = (piece for piece in files if not isinstance(piece, Archive))
    return [piece.file.location for piece in others if piece.format_name != FORMATS[wanted].format_name]


def measure(files: Sequence[FilePiece]) -> Sequence[FilePiece]:
    """`files`, with the sizes that take a request asked for side by side."""
    if all(piece.file.size is not None for piece in files):
        return files
    measured = side_by_side(
        lambda file: file if file.size is not None else file.measured(), [piece.file for piece in files]
    )
    return [dataclasses.replace(piece, file=file) for piece, file in zip(files, measured, strict=True)]


def _limited(piece: FilePiece) -> FilePiece:
    return dataclasses.replace(piece, is_limited=True) if isinstance(piece, Archive) else piece
