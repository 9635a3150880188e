"""An archive as one file of the corpus, whose records are those of its members."""

import array
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.pipelines.runtime.events import HELD_OUT, REPEATS, note, warn
from shardmill.pipelines.runtime.terminal import one_line
from shardmill.pipelines.sources.archives.members import BrokenError, Member
from shardmill.pipelines.sources.archives.peek import Peek
from shardmill.pipelines.sources.archives.splits import ArchiveSplit, MemberChoice
from shardmill.pipelines.sources.archives.walk import BombError, Walk
from shardmill.pipelines.sources.base import Advance
from shardmill.pipelines.sources.folders.clutter import ABOUT, UNKNOWN
from shardmill.pipelines.sources.folders.doubts import held_out_doubt, without_compression
from shardmill.pipelines.sources.folders.split_names import ALL
from shardmill.pipelines.sources.formats.choose import Reader, advice_for, format_of
from shardmill.pipelines.sources.formats.columnar import Arrow, Parquet
from shardmill.pipelines.sources.formats.lines import WholeText
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.formats.streams import compression_of
from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import plural
from shardmill.schemas.records import MAX_RECORD_BYTES, TOO_LARGE, Fields, Record, RecordStatus, Skip, text_of


@dataclass(frozen=True)
class Archive(FilePiece):
    """It is read by one task. A position is a record's number, counted through all the members."""

    format_name = "archive"
    record_name = "record"

    split: ArchiveSplit | None = None
    """None reads every member."""
    is_alone: bool = False
    """Whether it is the whole corpus, so that having nothing to read is an error."""
    is_limited: bool = False
    """Whether the build may end before the archive does."""

    @property
    def split_name(self) -> str:
        return self.split.name if self.split else ALL

    @property
    def identity(self) -> str | None:
        return super().identity and f"{super().identity} {self.split}"

    def _read(self, advance: Advance) -> Iterator[Record]:
        records = _ArchiveReader(self, advance).records()
        return (Record(number, fields, place) for number, (_, fields, place) in enumerate(records))


class _Tally:
    """The members that one warning is about. It gets the first few, and their number."""

    def __init__(self, tell: Callable[[list[str], int], None], is_limited: bool) -> None:
        self._tell, self._is_limited = tell, is_limited
        self._first: list[str] = []
        self._count = self._told = 0

    def add(self, member: str) -> None:
        self._first, self._count = [*self._first, member][:3], self._count + 1
        if self._is_limited and not self._told:  # The archive's end may never be reached.
            self.tell()

    def tell(self) -> None:
        if self._count > self._told:
            self._told = self._count
            self._tell(self._first, self._count)


def _warn_of_held_out(members: list[str], count: int) -> None:
    warn(held_out_doubt(members, count), HELD_OUT)


def _warn_of_no_text(causes: list[str], count: int) -> None:
    warn(f"{plural(count, 'member')} of an archive gave no text. {causes[0]}")


class _ArchiveReader:
    def __init__(self, archive: Archive, advance: Advance) -> None:
        self._archive, self._reading = archive, archive.reading
        self._walk = Walk(archive.file, archive.reading, advance)
        self._choice = MemberChoice(archive.file, archive.reading, archive.split, archive.is_limited)
        self._names_read = array.array("q")  # Their hashes, as there may be millions.
        self._doubtful = _Tally(_warn_of_held_out, archive.is_limited)
        self._without_text = _Tally(_warn_of_no_text, archive.is_limited)
        self._repeats_told = 0
        self._last_with_text: Member | None = None
        self._advice = ""
        self._is_damaged = False

    def records(self) -> Iterator[Record]:
        """Their positions are those within each member."""
        if self._archive.is_limited:
            self._look_ahead()
        try:
            for found in self._walk.run(self._visit):
                yield self._count_damage(found) if isinstance(found, BrokenError) else found
        except BombError as error:
            yield Record(0, Skip(RecordStatus.TOO_LARGE, str(error)), lambda: self._archive.file.location)
            return
        self._report()

    def _look_ahead(self) -> None:
        """For what the end of the archive would otherwise show: a card, and a name that comes twice."""
        peek = Peek(self._archive.file, self._reading)
        with contextlib.suppress(BrokenError):  # Reading reports it.
            for member, _ in peek.members():
                self._choice.check_card(member)
        self._warn_of_repeats(
            array.array("q", (_name_hash(path) for path, _ in peek.files if format_of(path, self._reading)))
        )
        if self._archive.split and not (peek.is_all or peek.is_damaged):
            warn(
                f"the limit may end the build before it meets a dataset card (README.md) late in "
                f"{self._archive.file.location}. If a card there sets the splits, unpack the archive",
                HELD_OUT,
            )

    def _visit(self, member: Member, is_clutter: bool) -> Iterator[Record]:
        if is_clutter:
            member.check_name()
            self._choice.check_card(member)
        elif not (reader := format_of(member.name, self._reading)):
            member.check_name()
            self._walk.passed_over.add(UNKNOWN, member.label)
            if member.size and not (self._advice or self._names_read):
                self._advice = _advice_for(member)
        elif reason := self._choice.reason_to_leave(member.path):
            self._walk.passed_over.add(reason, member.label)
        else:
            self._names_read.append(_name_hash(member.path))
            if self._choice.is_doubtful(member.path):
                self._doubtful.add(member.location)
            yield from self._records_of(member, reader)

    def _records_of(self, member: Member, reader: Reader) -> Iterator[Record]:
        is_compressed = compression_of(member.name)
        if reader in (Parquet, Arrow) and member.size <= MAX_RECORD_BYTES:
            member.hold()
        if reader is WholeText and member.size > MAX_RECORD_BYTES and not is_compressed:
            yield Record(0, TOO_LARGE, lambda: member.location)
            return
        piece, missing = reader(member, self._reading), None
        for index, (position, fields, place) in enumerate(piece.records(lambda size: None)):
            text = _content_of(fields, self._reading)
            if isinstance(text, str):
                self._last_with_text = member
            elif text.status == RecordStatus.MISSING_TEXT:
                missing = missing or text.cause
            if is_compressed:  # The archive states only its packed size.
                self._walk.count(_unpacked_size(text))
            yield Record(position, fields, place or functools.partial(piece.place, index, position))
        if missing and self._last_with_text is not member:
            self._without_text.add(f"{member.location}: {missing}")

    def _count_damage(self, error: BrokenError) -> Record:
        place, self._is_damaged = error.place, True
        if error.taints and self._last_with_text and self._last_with_text.is_within(error.file):
            # A checksum comes after the data, so what was read so far may be wrong as well.
            raise SourceError(f"{place}: {error}. No part of it can be trusted")
        return Record(0, Skip(RecordStatus.DAMAGED_FILE, str(error)), lambda: place)

    def _report(self) -> None:
        location, passed_over = self._archive.file.location, self._walk.passed_over
        if self._names_read or self._is_damaged:
            for line in passed_over.notes() if set(passed_over.counts) - {ABOUT} else ():
                note(f"{location}: {line}")
            for doubt in passed_over.doubts():
                warn(f"{location}: {doubt}")
            self._doubtful.tell()
            if self._last_with_text:  # Or else the build says it of the whole archive.
                self._without_text.tell()
            self._warn_of_repeats(self._names_read)
            return
        problem = self._choice.problem(self._archive.is_alone) or f"{location} has no file to read"
        message = "\n".join(filter(None, [problem, *passed_over.notes(), self._advice]))
        if self._archive.is_alone:
            raise SourceError(message)
        warn(message)

    def _warn_of_repeats(self, hashes: "array.array[int]") -> None:
        ordered = np.sort(np.frombuffer(hashes, np.int64))
        repeated = ordered[1:][ordered[1:] == ordered[:-1]].tolist()
        if len(repeated) <= self._repeats_told:
            return
        self._repeats_told, wanted = len(repeated), set(repeated)
        paths = Walk(self._archive.file, self._reading).paths()
        path = next(path for path in paths if _name_hash(path) in wanted)
        warn(
            f"{self._archive.file.location} holds {one_line(path[-300:])} more than once, as after `tar -u` "
            f"or beside a compressed copy ({plural(len(repeated), 'repeat')} in all). Every copy is read, so "
            "documents may come twice; unpack the archive, and keep one of each",
            REPEATS,
        )


def _name_hash(path: str) -> int:
    return hash(tuple(map(without_compression, path.split("/"))))


def _advice_for(member: Member) -> str:
    try:
        return f"For {member.label}: {advice_for(member.head())}"
    except BrokenError as error:
        if error.file is not member:
            raise
        return f"For {member.label}: {error}"  # It is no part of the corpus, so nothing is lost.


def _content_of(fields: Fields | Skip, reading: Reading) -> str | Skip:
    """Its text or, for steps that make one, all that they are given."""
    if isinstance(fields, Skip) or not reading.wanted:
        return text_of(fields, reading.column)
    values = [value for value in fields.values() if not isinstance(value, Skip)]
    return "".join(map(str, values)) if values else text_of(fields, reading.columns[0])


def _unpacked_size(text: str | Skip) -> int:
    if isinstance(text, str):
        return len(text) + 1
    return MAX_RECORD_BYTES if text.status == RecordStatus.TOO_LARGE else 1
