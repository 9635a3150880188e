"""An archive as one file of the corpus, whose records are those of its members."""

import array
import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.pipelines.events import note, warn
from shardmill.pipelines.sources.archives.members import BrokenError, Member
from shardmill.pipelines.sources.archives.peek import Peek
from shardmill.pipelines.sources.archives.splits import ArchiveSplit, MemberChoice
from shardmill.pipelines.sources.archives.walk import BombError, Walk
from shardmill.pipelines.sources.base import MAX_RECORD_BYTES, TOO_LARGE, Advance, Fate, Record, Skip
from shardmill.pipelines.sources.folders.clutter import ABOUT, UNKNOWN
from shardmill.pipelines.sources.folders.doubts import held_out_doubt, without_compression
from shardmill.pipelines.sources.folders.split_names import ALL
from shardmill.pipelines.sources.formats.choose import Reader, advice_for, format_of
from shardmill.pipelines.sources.formats.columnar import Arrow, Parquet
from shardmill.pipelines.sources.formats.lines import WholeText
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.formats.streams import compression_of
from shardmill.pipelines.terminal import one_line
from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import plural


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
        return enumerate(_ArchiveReader(self, advance).texts())


class _ArchiveReader:
    def __init__(self, archive: Archive, advance: Advance) -> None:
        self._archive, self._reading = archive, archive.reading
        self._walk = Walk(archive.file, archive.reading, advance)
        self._choice = MemberChoice(archive.file, archive.reading, archive.split)
        self._names_read = array.array("q")  # Their hashes, as there may be millions.
        self._doubtful: list[str] = []  # the first few
        self._doubtful_count = self._repeats_told = 0
        self._last_with_text: Member | None = None
        self._advice = ""
        self._is_damaged = False

    def texts(self) -> Iterator[str | Skip]:
        if self._archive.is_limited:
            self._look_ahead()
        try:
            for text in self._walk.run(self._visit):
                yield self._count_damage(text) if isinstance(text, BrokenError) else text
        except BombError as error:
            yield Skip(Fate.TOO_LARGE, str(error), self._archive.file.location)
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
                f"{self._archive.file.location}. If a card there sets the splits, unpack the archive"
            )

    def _visit(self, path: str, member: Member, is_clutter: bool) -> Iterator[str | Skip]:
        if is_clutter:
            member.check_name()
            self._choice.check_card(member)
        elif not (reader := format_of(member.name, self._reading)):
            member.check_name()
            self._walk.passed_over.add(UNKNOWN, member.label)
            if member.size and not (self._advice or self._names_read):
                self._advice = _advice_for(member)
        elif reason := self._choice.reason_to_leave(path):
            self._walk.passed_over.add(reason, member.label)
        else:
            self._names_read.append(_name_hash(path))
            if self._choice.is_doubtful(path):
                self._doubtful, self._doubtful_count = (
                    [*self._doubtful, member.location][:3],
                    self._doubtful_count + 1,
                )
                if self._archive.is_limited and self._doubtful_count == 1:
                    warn(held_out_doubt(self._doubtful, 1))
            yield from self._texts_of(member, reader)

    def _texts_of(self, member: Member, reader: Reader) -> Iterator[str | Skip]:
        is_compressed = compression_of(member.name)
        if reader in (Parquet, Arrow) and member.size <= MAX_RECORD_BYTES:
            member.hold()
        if reader is WholeText and member.size > MAX_RECORD_BYTES and not is_compressed:
            yield dataclasses.replace(TOO_LARGE, place=member.location)
            return
        piece = reader(member, self._reading)
        for index, (position, text) in enumerate(piece.records(lambda size: None)):
            if isinstance(text, str):
                self._last_with_text = member
            elif text.fate != Fate.EMPTY:
                text = Skip(text.fate, text.cause, text.place or piece.place(index, position))
            if is_compressed:  # The archive states only its packed size.
                self._walk.count(_unpacked_size(text))
            yield text

    def _count_damage(self, error: BrokenError) -> Skip:
        place, self._is_damaged = error.place, True
        if error.taints and self._last_with_text and self._last_with_text.is_within(error.file):
            # A checksum comes after the data, so what was read so far may be wrong as well.
            raise SourceError(f"{place}: {error}. No part of it can be trusted")
        return Skip(Fate.DAMAGED_FILE, str(error), place)

    def _report(self) -> None:
        location, passed_over = self._archive.file.location, self._walk.passed_over
        if self._names_read or self._is_damaged:
            for line in passed_over.notes() if set(passed_over.counts) - {ABOUT} else ():
                note(f"{location}: {line}")
            for doubt in passed_over.doubts():
                warn(f"{location}: {doubt}")
            if self._doubtful_count > (1 if self._archive.is_limited else 0):
                warn(held_out_doubt(self._doubtful, self._doubtful_count))
            self._warn_of_repeats(self._names_read)
            return
        problem = self._choice.problem() or f"{location} has no file to read"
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
            "documents may come twice; unpack the archive, and keep one of each"
        )


def _name_hash(path: str) -> int:
    return hash(without_compression(path))


def _advice_for(member: Member) -> str:
    try:
        return f"For {member.label}: {advice_for(member.head())}"
    except BrokenError as error:
        if error.file is not member:
            raise
        return f"For {member.label}: {error}"  # It is no part of the corpus, so nothing is lost.


def _unpacked_size(text: str | Skip) -> int:
    if isinstance(text, str):
        return len(text) + 1
    return MAX_RECORD_BYTES if text.fate == Fate.TOO_LARGE else 1
