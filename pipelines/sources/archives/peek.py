"""What the launcher learns from an archive's first members."""

import contextlib
import os
from typing import NamedTuple

from shardmill.pipelines.sources.archives.walk import BombError, Walk
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.folders.tree import Tree
from shardmill.pipelines.sources.formats.choose import format_of, head_of, is_zip
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.formats.streams import starts_tar

_FEW_FILES = 8
_MOST_FILES = 10_000
_MOST_BYTES = 2**26


class Peek(NamedTuple):
    files: list[tuple[str, int]]
    """Paths and sizes."""
    is_all: bool
    is_damaged: bool = False


def first_files(archive: SourceFile, reading: Reading, most: int = _MOST_FILES) -> Peek:
    """The members that are no clutter, as far as they are cheap to list. The build reports damage."""
    files: list[tuple[str, int]] = []
    size = 0
    can_skip = is_zip(archive.name) or (archive.name.lower().endswith(".tar") and not archive.is_remote)
    with contextlib.suppress(BombError):
        for found in Walk(archive, reading).files():
            if not isinstance(found, tuple):
                break
            files.append(found)
            size += found[1]
            if len(files) >= most or (size > _MOST_BYTES and not can_skip):
                return Peek(files, is_all=False)
        else:
            return Peek(files, is_all=True)
    return Peek(files, is_all=False, is_damaged=True)


def reason_to_pass_over(archive: SourceFile, tree: Tree, reading: Reading) -> str | None:
    """For an archive that lies among plain files."""
    peek = first_files(archive, reading, _FEW_FILES)
    if peek.is_damaged and not peek.files:
        head = head_of(archive)
        is_other_file = head is not None and not (head.startswith(b"PK") or starts_tar(head))
        return "no archive, though named so" if is_other_file else None
    readable = [(path, size) for path, size in peek.files if format_of(path, reading)]
    if readable and not _are_beside(archive, tree, readable):  # So most archives need no long look.
        return None
    peek = peek if peek.is_all else first_files(archive, reading)
    readable = [(path, size) for path, size in peek.files if format_of(path, reading)]
    if not readable:
        return "an archive with no file of a known format" if peek.is_all else None
    return "an archive that is unpacked beside it" if _are_beside(archive, tree, readable) else None


def _are_beside(archive: SourceFile, tree: Tree, files: list[tuple[str, int]]) -> bool:
    """In the archive's folder, or in one that is named after it."""

    def is_in(root: str, path: str, size: int) -> bool:
        location = os.path.join(root, path)
        return tree.is_file(location) and tree.file(path, location).size == size

    folder, name = os.path.split(archive.location)
    roots = {folder, *(os.path.join(folder, name.rsplit(".", dots)[0]) for dots in (1, 2))}
    return any(all(is_in(root, *file) for file in files) for root in roots)
