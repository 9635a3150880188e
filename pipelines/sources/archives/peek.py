"""What can be learnt from an archive's first members, without reading it through."""

import collections
import contextlib
import functools
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardmill.pipelines.sources.archives.members import BrokenError, Member
from shardmill.pipelines.sources.archives.walk import BombError, Walk
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.folders.doubts import Doubt, repeat_doubt
from shardmill.pipelines.sources.folders.tree import Tree
from shardmill.pipelines.sources.formats.choose import format_of, is_zip
from shardmill.pipelines.sources.formats.piece import Reading

_FEW_FILES = 8
_MOST_FILES = 10_000
_MOST_BYTES = 2**26
_COMPARED_BYTES = 2**16
# The whole of a file that Git LFS has not fetched is such a pointer.
_LFS_POINTER = b"version https://git-lfs"


class Peek:
    """Goes through the members as far as that is cheap. The build, not this, reports damage."""

    def __init__(self, archive: SourceFile, reading: Reading, most: int = _MOST_FILES) -> None:
        self._archive, self._reading, self._most = archive, reading, most
        self.files: list[tuple[str, int]] = []
        """The paths and sizes of the members so far that are no clutter."""
        self.is_all = self.is_damaged = False

    def members(
        self, is_leaf: Callable[[Member], bool] = lambda member: False
    ) -> Iterator[tuple[Member, bool]]:
        """Each with whether it is clutter. An inner archive is entered unless `is_leaf` says otherwise."""
        archive, size = self._archive, 0
        can_skip = is_zip(archive.name) or (archive.name.lower().endswith(".tar") and not archive.is_remote)
        with contextlib.suppress(BombError):
            for found in Walk(archive, self._reading, is_leaf=is_leaf).run(lambda *given: [given]):
                if isinstance(found, BrokenError):
                    break
                member, is_clutter = found
                yield member, is_clutter
                if not is_clutter:
                    self.files.append((member.path, member.size))
                    size += member.size
                if len(self.files) >= self._most or (size > _MOST_BYTES and not can_skip):
                    return
            else:
                self.is_all = True
                return
        self.is_damaged = True


def first_files(archive: SourceFile, reading: Reading, most: int = _MOST_FILES) -> Peek:
    peek = Peek(archive, reading, most)
    collections.deque(peek.members(), maxlen=0)
    return peek


class Verdict(NamedTuple):
    reason: str | None = None
    """For passing the archive over."""
    doubt: Doubt | None = None
    copies: Sequence[tuple[str, str]] = ()
    """The location of each file that is also one of its members, and that member's path."""


class Neighbours:
    """The files that were found with some archives, and that may have been unpacked from them."""

    def __init__(self, trees: Mapping[str, Tree], reading: Reading) -> None:
        """`trees` is by location."""
        self._trees, self._reading = trees, reading
        self._by_name: dict[str, list[str]] = collections.defaultdict(list)
        for location in trees:
            self._by_name[os.path.basename(location)].append(location)
        self._by_size = functools.cache(self._measure)

    def judge(self, archive: SourceFile) -> Verdict:
        """A damaged archive is never passed over, since what it lacks cannot be known."""
        peek, has_new = Peek(archive, self._reading), False
        copies: list[tuple[str, str]] = []
        try:
            for member, is_clutter in peek.members(lambda member: bool(self._copy_of(member, True))):
                if is_clutter:
                    continue
                if copy := self._copy_of(member, compare=len(copies) < _FEW_FILES):
                    copies.append((copy, member.path))
                elif format_of(member.name, self._reading) and not self._is_beside(archive, member):
                    has_new = True
                if has_new and len(peek.files) >= _FEW_FILES:  # So most archives need no long look.
                    break
        except BrokenError:
            peek.is_damaged = True
        if peek.is_damaged and _head(archive).startswith(_LFS_POINTER):
            doubt = Doubt(f"{archive.location} is not read, as it was never downloaded; run `git lfs pull`")
            return Verdict("a Git LFS pointer", doubt)
        if not copies:
            is_useless = peek.is_all and not any(format_of(path, self._reading) for path, _ in peek.files)
            return Verdict("an archive with no file of a known format" if is_useless else None)
        if has_new or peek.is_damaged:
            return Verdict(None, copy_doubt(archive, copies[0][0]), copies)
        unsure = Doubt(
            f"{archive.location} is not read, as its first members are unpacked, such as {copies[0][0]}. "
            "The rest were not compared; if the unpacking may have stopped early, give only the archive"
        )
        return Verdict("an archive that is unpacked beside it", None if peek.is_all else unsure, copies)

    def _copy_of(self, member: Member, compare: bool) -> str | None:
        """A file of its name and size. With `compare`, it also starts with the same bytes."""
        name = posixpath.basename(member.name)
        files = self._by_size(name).get(member.size, []) if member.size and name in self._by_name else []
        same = (file for file in files if not compare or _head(file) == _head(member.head()))
        return next((file.location for file in same), None)

    def _measure(self, name: str) -> dict[int | None, list[SourceFile]]:
        files = collections.defaultdict(list)
        for location in self._by_name[name]:
            file = self._trees[location].file(name, location)
            files[file.size].append(file)
        return files

    def _is_beside(self, archive: SourceFile, member: Member) -> bool:
        """Whether it was unpacked and then passed over, as a saved dataset's other splits are."""
        tree, (folder, name) = self._trees[archive.location], os.path.split(archive.location)
        roots = {folder, *(os.path.join(folder, name.rsplit(".", dots)[0]) for dots in (1, 2))}
        places = (os.path.join(root, member.name) for root in roots)
        unread = (place for place in places if place not in self._trees and tree.is_file(place))
        return not member.size or any(tree.file(name, place).size == member.size for place in unread)


def copy_doubt(archive: SourceFile, copy: str) -> Doubt:
    return repeat_doubt(f"{copy} is also in the archive {archive.location}")


def _head(file: SourceFile) -> bytes:
    with file.open() as raw:
        raw.expect([(0, min(_COMPARED_BYTES, file.size or 0))])
        return raw.read(_COMPARED_BYTES) or b""
