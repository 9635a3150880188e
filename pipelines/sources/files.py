"""A corpus that is a list of files: which reader each gets."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from shardmill.pipelines.sources.archives.piece import Archive
from shardmill.pipelines.sources.base import Listing, SourceFile, describe_skip
from shardmill.pipelines.sources.formats.choose import FORMATS, is_archive, named_format, reader_for
from shardmill.pipelines.sources.formats.megatron import paired
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.left_out import LeftOut
from shardmill.pipelines.sources.listing.search import Chosen
from shardmill.pipelines.sources.lost_records import FileWatch, LostRecords
from shardmill.pipelines.sources.selection.wanted import require_used
from shardmill.pipelines.sources.tasks import FileTasks, count_tasks, with_size
from shardmill.pipelines.storage.threads import map_in_threads
from shardmill.schemas.errors import SourceError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.quantities import format_size, plural
from shardmill.schemas.records import Skip, first_text

T = TypeVar("T")


def pieces_for(
    chosen: Sequence[Chosen], reading: Reading, unused_flags: Sequence[str] = ()
) -> list[FilePiece]:
    """`unused_flags` have matched no file, and so have to match some member of an archive."""
    unsure = [each.file for each in chosen if each.inside]
    answers = iter(side_by_side(lambda file: is_archive(file, reading), unsure))
    chosen = [each if each.inside and next(answers) else each._replace(inside=None) for each in chosen]
    archives = sum(bool(each.inside) for each in chosen)
    if not archives:
        require_used(unused_flags, ())
    if reading.format and all(each.inside or named_format(each.file.name) for each in chosen):
        reading = dataclasses.replace(reading, format_covers_txt=True)  # It would otherwise be for no file.
    flags = tuple(unused_flags) if archives == 1 else ()
    pieces = [
        Archive(file, reading, argument=argument, wanted=inside, unused_flags=flags)
        if inside
        else reader_for(file, reading)(file, reading, argument=argument)
        for file, inside, argument in chosen
    ]
    return paired(pieces)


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
    left_out: LeftOut | None = None
    corpora: Sequence[tuple[str, int]] = ()

    def __init__(
        self, files: Sequence[FilePiece], reading: Reading, notes: Sequence[str] = (), origin: object = None
    ) -> None:
        self.files, self._reading, self._notes, self._origin = files, reading, notes, origin

    def iter_texts(self) -> Iterator[str]:
        columns, lost, count = self._reading.text_columns, LostRecords(), 0
        for piece in map(with_size, self.files):
            records = enumerate(piece.records(lambda size: None))
            for member, of_file in itertools.groupby(records, lambda each: each[1].member):
                watch = FileWatch(piece, member, columns)
                for index, record in of_file:
                    text, count = first_text(record.fields, columns), count + 1
                    if isinstance(text, Skip):
                        if text.is_error:
                            raise SourceError(describe_skip(text, piece, index, record))
                        watch.meet(text, index, record, lost)
                        continue
                    watch.has_columns = True
                    if text:
                        yield text
                if error := watch.loss():
                    raise error
        lost.refuse_many(lost.count / max(1, count))

    def source_fingerprint(self) -> str:
        """Covers the files' names, and their sizes or origin. The dataset's fingerprint covers content."""
        files = [
            piece.shuffle_name if self._origin else (piece.shuffle_name, piece.file.size)
            for piece in self.files
        ]
        # One archive can give several corpora, as a folder can.
        inside = [piece.wanted for piece in self.files if isinstance(piece, Archive)]
        splits = sorted({each.split for each in inside})
        filters = sorted({name for each in inside for name in each.filter_flags()})
        return fingerprint_of([self._reading.fingerprinted(), self._origin, files, *splits, *filters])

    def listing(self, only_start: bool = False) -> Listing:
        """With `only_start`, a file whose size takes a request is asked only once its turn comes."""
        files = self.files if only_start else measure(self.files)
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
            stamp=fingerprint_of(
                [(piece.file.identity or piece.file.location, piece.argument) for piece in files]
            ),
            notes=notes,
            most_tasks=count_tasks(files),
            text_columns=self._reading.text_columns,
            left_out=self.left_out,
            corpora=self.corpora,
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
