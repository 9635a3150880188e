"""Go through an archive and those inside it, as through a folder: pass over clutter, and refuse bombs."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from shardmill.pipelines.sources.archives.members import BrokenError, Member, members_of
from shardmill.pipelines.sources.base import Advance, SourceFile
from shardmill.pipelines.sources.folders.clutter import CACHE, PassedOver, clutter_kind
from shardmill.pipelines.sources.folders.doubts import MAP_CACHE
from shardmill.pipelines.sources.folders.tables import table_at, table_refusal
from shardmill.pipelines.sources.formats.choose import is_archive, is_zip, may_be_tar
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.schemas.quantities import format_size
from shardmill.schemas.records import MAX_RECORD_BYTES

MAX_DEPTH = 4
"""Of archives in archives, with the outermost."""
# Text shrinks some 3 to 20 times. An archive is a bomb if it is past both of these.
MAX_RATIO = 500
FREE_BYTES = 2 * MAX_RECORD_BYTES
# What a member costs besides its bytes, so that endless empty ones end too.
_MEMBER_BYTES = 2**12


class BombError(Exception):
    pass


T = TypeVar("T")

Visitor = Callable[[Member, bool], Iterable[T]]
"""Gets a member, and whether it is clutter."""


class Walk:
    def __init__(
        self,
        archive: SourceFile,
        reading: Reading,
        advance: Advance = lambda size: None,
        is_leaf: Callable[[Member], bool] = lambda member: False,
    ) -> None:
        """An inner archive for which `is_leaf` holds is visited like any other member, and not entered."""
        self._archive, self._reading, self._advance, self._is_leaf = archive, reading, advance, is_leaf
        self._read_bytes = self._unpacked_bytes = 0
        self.passed_over = PassedOver()

    def run(self, visit: Visitor[T]) -> Iterator[T | BrokenError]:
        """What `visit` gives for each member that is no archive, and any damage. A bomb raises."""
        return self._enter(self._archive, 1, visit)

    def paths(self, with_clutter: bool = False) -> Iterator[str]:
        """Of the members that are no archives, as far as damage allows."""
        found = self.run(lambda member, is_clutter: [member.path] if with_clutter or not is_clutter else [])
        return (path for path in found if isinstance(path, str))

    def count(self, size: int) -> None:
        """So many more bytes come out of the archive."""
        self._unpacked_bytes += size
        packed = self._archive.size or self._read_bytes
        if self._unpacked_bytes > max(FREE_BYTES, MAX_RATIO * packed):
            raise BombError(
                f"{format_size(packed)} unpack to over {format_size(self._unpacked_bytes)}, as in a "
                "decompression bomb; leave the archive out, or unpack it if you trust it"
            )

    def _note_read(self, size: int) -> None:
        self._read_bytes += size
        self._advance(size)

    def _enter(self, archive: SourceFile, depth: int, visit: Visitor[T]) -> Iterator[T | BrokenError]:
        if depth > MAX_DEPTH and isinstance(archive, Member):
            raise BombError(
                f"{archive.label!r} is an archive inside {MAX_DEPTH} others, as in a decompression bomb; "
                "leave the archive out, or unpack it if you trust it"
            )
        try:
            if isinstance(archive, Member) and is_zip(archive.name) and archive.size <= MAX_RECORD_BYTES:
                archive.hold()
            for member in members_of(archive, self._note_read):
                try:
                    yield from self._meet(member, depth, visit)
                except BrokenError as error:
                    error.met_at = error.met_at or member
                    if error.file is not member:
                        raise
                    yield error
        except BrokenError as error:
            if error.file is not archive:
                raise
            yield error

    def _meet(self, member: Member, depth: int, visit: Visitor[T]) -> Iterable[T | BrokenError]:
        self.count(member.size + _MEMBER_BYTES)
        if kind := table_at(member.name):
            raise table_refusal(f"{member.location} is part of", kind)
        if reason := self._clutter_kind(member):
            self.passed_over.add(reason, member.label)
            return visit(member, True)
        is_inner = is_archive(member.head() if may_be_tar(member.name) else member, self._reading)
        if is_inner and not self._is_leaf(member):
            return self._enter(member, depth + 1, visit)
        return visit(member, False)

    def _clutter_kind(self, member: Member) -> str | None:
        if not member.is_file:
            return "a link, or no regular file"
        if MAP_CACHE.search(member.name):
            return CACHE
        return next(
            filter(None, (clutter_kind(name, self._reading) for name in member.name.split("/"))), None
        )
