"""An archive as one file of the corpus, whose records are those of its members.

Which members are read depends on all their names, and on a card that may come last. So an archive is gone
through twice: once for the names, and once for the records.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardmill.pipelines.sources.archives.members import BrokenError, Member, members_of
from shardmill.pipelines.sources.base import Advance, SourceFile
from shardmill.pipelines.sources.formats.choose import advice_for, is_archive, may_be_archive, reader_for
from shardmill.pipelines.sources.formats.columnar import Arrow, Parquet
from shardmill.pipelines.sources.formats.flat_ids import FlatIds
from shardmill.pipelines.sources.formats.lines import WholeText
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.formats.streams import compression_of
from shardmill.pipelines.sources.left_out import report_left_out
from shardmill.pipelines.sources.selection.cards import front_matter
from shardmill.pipelines.sources.selection.rule import (
    Selection,
    UnknownFormatError,
    is_description,
    select_files,
)
from shardmill.pipelines.sources.selection.wanted import Wanted, require_used
from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import format_size
from shardmill.schemas.records import MAX_RECORD_BYTES, TOO_LARGE, Fields, Record, RecordStatus, Skip

MAX_DEPTH = 4
"""Of archives in archives, with the outermost."""
# Text shrinks some 3 to 20 times. An archive is a bomb if it is past both of these.
MAX_RATIO = 500
FREE_BYTES = 2 * MAX_RECORD_BYTES
# What a member costs besides its bytes, so that endless empty ones end too.
_MEMBER_BYTES = 2**12
_MOST_DESCRIPTION_BYTES = 2**26
_ANY_FILE = Wanted()


class _BombError(Exception):
    pass


@dataclass(frozen=True)
class Archive(FilePiece):
    """It is read by one task. A position is a record's number, counted through all the members."""

    format_name = "archive"
    record_name = "record"

    wanted: Wanted = _ANY_FILE
    unused_flags: tuple[str, ...] = ()
    """Those that can match nothing in the corpus but its members."""

    @property
    def identity(self) -> str | None:
        return super().identity and f"{super().identity} {self.wanted}"

    def _read(self, advance: Advance) -> Iterator[Record]:
        records = _ArchiveReader(self, advance).records()
        return (Record(number, *record[1:]) for number, record in enumerate(records))


def select_members(
    archive: SourceFile,
    wanted: Wanted,
    reading: Reading,
    meet: Callable[[Member], None] = lambda member: None,
    advance: Advance = lambda size: None,
) -> Selection:
    """As far as damage allows, which reading the archive reports."""
    sizes, descriptions, links, uses = {}, {}, [], collections.Counter[str]()
    with contextlib.suppress(BrokenError):
        for member in members_of(archive, advance):
            meet(member)
            if not member.is_file:
                links.append((member.location, 0))
                continue
            if member.name in sizes:
                uses[member.name] += 1
            sizes[member.name] = member.size
            if is_description(member.name):
                descriptions[member.name] = _description(member)
    try:
        selection = select_files(sizes, descriptions.__getitem__, wanted, reading, archive.location)
    except UnknownFormatError as error:
        raise SourceError(f"{error}\nTo read {error.path}: {_advice_for(archive, error.path)}") from None
    selection.refuse_card_units(reading, archive.location)
    if repeated := uses.keys() & selection.files.keys():
        raise SourceError(
            f"{archive.location} holds {min(repeated)[-300:]} more than once, as after `tar -u`, so its "
            "documents would be stored twice. Unpack the archive, which leaves the last"
        )
    selection.left_out.count("a link, or no regular file", links)
    return selection


def _description(member: Member) -> bytes:
    try:
        with member.open() as file:
            content = file.read(min(member.size, _MOST_DESCRIPTION_BYTES)) or b""
    except BrokenError as error:
        raise SourceError(f"{member.location}: {error}. It may say which files are held out") from None
    return front_matter(content) if member.name.endswith(".md") else content


def _advice_for(archive: SourceFile, name: str) -> str:
    try:
        members = members_of(archive, lambda size: None)
        with next(member for member in members if member.name == name).held() as member:
            return advice_for(member)
    except BrokenError as error:
        raise SourceError(f"{error.place}: {error}") from None


class _ArchiveReader:
    def __init__(self, archive: Archive, advance: Advance) -> None:
        self._archive, self._reading, self._advance = archive, archive.reading, advance
        self._listed_bytes = self._unpacked_bytes = 0
        self._last_read: Member | None = None

    def records(self) -> Iterator[Record]:
        """Their positions are those within each member."""
        try:
            yield from self._enter(self._archive.file, self._archive.wanted, depth=1)
        except _BombError as error:
            cause = (
                f"{error}, as in a decompression bomb; leave the archive out, or unpack it if you trust it"
            )
            yield Record(0, Skip(RecordStatus.TOO_LARGE, cause), lambda: self._archive.file.location)

    def _enter(self, archive: SourceFile, wanted: Wanted, depth: int) -> Iterator[Record]:
        if depth > MAX_DEPTH:
            raise _BombError(f"it has an archive inside {MAX_DEPTH} others")
        selection = select_members(archive, wanted, self._reading, self._meet, self._count_listed)
        report_left_out(selection.left_out)
        if depth == 1 and not selection.inside:
            require_used(self._archive.unused_flags, selection.used_flags)
        try:
            for member in members_of(archive, self._advance):
                try:
                    if member.is_file and member.name in selection.files:
                        yield from self._visit(member, selection, depth)
                    else:
                        member.check_name()
                except BrokenError as error:
                    error.met_at = error.met_at or member
                    if error.file is not member:
                        raise
                    yield self._count_damage(error)
        except BrokenError as error:
            if error.file is not archive:
                raise
            yield self._count_damage(error)

    def _visit(self, member: Member, selection: Selection, depth: int) -> Iterator[Record]:
        with contextlib.ExitStack() as stack:
            if may_be_archive(member.name):
                stack.enter_context(member.held())
                if is_archive(member, self._reading):
                    yield from self._enter(member, selection.inside[member.name], depth + 1)
                    return
            reader, is_compressed = reader_for(member, self._reading), compression_of(member.name)
            if reader is WholeText and member.size > MAX_RECORD_BYTES and not is_compressed:
                yield Record(0, TOO_LARGE, lambda: member.location)
                return
            if reader in (Parquet, Arrow, FlatIds):
                stack.enter_context(member.held())
            piece, path = reader(member, self._reading), f"{self._archive.name}/{member.path}"
            for index, (position, fields, place, _) in enumerate(piece.records(lambda size: None)):
                if not isinstance(fields, Skip):
                    self._last_read = member
                if is_compressed:  # The archive states only its packed size.
                    self._count_unpacked(_unpacked_size(fields))
                yield Record(position, fields, place or functools.partial(piece.place, index, position), path)

    def _meet(self, member: Member) -> None:
        self._count_unpacked(member.size + _MEMBER_BYTES)

    def _count_listed(self, size: int) -> None:
        self._listed_bytes += size

    def _count_unpacked(self, size: int) -> None:
        self._unpacked_bytes += size
        packed = self._archive.file.size or self._listed_bytes
        if self._unpacked_bytes > max(FREE_BYTES, MAX_RATIO * packed):
            raise _BombError(f"{format_size(packed)} unpack to over {format_size(self._unpacked_bytes)}")

    def _count_damage(self, error: BrokenError) -> Record:
        place = error.place
        if error.taints and self._last_read and self._last_read.is_within(error.file):
            # A checksum comes after the data, so what was read so far may be wrong as well.
            raise SourceError(f"{place}: {error}. No part of it can be trusted")
        return Record(0, Skip(RecordStatus.DAMAGED_FILE, str(error)), lambda: place)


def _unpacked_size(fields: Fields | Skip) -> int:
    if isinstance(fields, Skip):
        return MAX_RECORD_BYTES if fields.status == RecordStatus.TOO_LARGE else 1
    return 1 + sum(len(str(value)) for value in fields.values() if not isinstance(value, Skip))
