"""How files are cut and grouped into tasks.

The cache keeps tokens by task. So a file's cuts depend on that file alone, and a group's ends on the files at
them: editing, adding or removing a file leaves the other tasks as they were.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from shardmill.pipelines.sources.base import ReadTask, SourceFile
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.formats.streams import compression_of
from shardmill.schemas.hashing import derive_key

MAX_PIECE_BYTES = 2**28
# Hosts limit the number of requests, and a task makes at least one.
MIN_REMOTE_PIECE_BYTES = 2**26
# Up to this many files, the smallest is a task of its own.
UNGROUPED_FILES = 256
GROUP_BYTES, REMOTE_GROUP_BYTES = 2**22, 2**26
# What opening a file costs, counted as bytes, so that a task of tiny files is no slower than others.
_OPENING_BYTES, _REMOTE_OPENING_BYTES = 2**12, 2**18


def piece_size(file: SourceFile) -> int:
    """Growing as the root gives a modest file several tasks, and a large one large parts."""
    least = MIN_REMOTE_PIECE_BYTES if file.is_remote else 1
    return min(max(math.isqrt((file.size or 0) * 2**22), least), MAX_PIECE_BYTES)


class FileTasks(Iterator[ReadTask]):
    """No file is looked at before it is needed. Unlike a generator, this can be pickled half-way."""

    def __init__(self, files: Iterable[FilePiece]) -> None:
        self._files = collections.deque(files)
        self._makes_groups = len(self._files) > UNGROUPED_FILES
        self._ready: collections.deque[ReadTask] = collections.deque()

    def __next__(self) -> ReadTask:
        group: list[FilePiece] = []
        while self._files and not self._ready:
            whole = with_size(self._files.popleft())
            share = _share_of_group(whole.file) if self._makes_groups else 1
            if share > 1 / 4:
                self._ready.extend((piece,) for piece in whole.cut(piece_size(whole.file)))
            else:
                group.append(whole)
                if derive_key("group", whole.file.name) < share * 2**64:
                    break
        if not (group or self._ready):
            raise StopIteration
        return tuple(group) or self._ready.popleft()


def count_tasks(files: Sequence[FilePiece]) -> int:
    """About as many as `FileTasks` gives, or more. It opens no file."""
    shares = 0.0
    for whole in files:
        share = _share_of_group(whole.file) if len(files) > UNGROUPED_FILES else 1
        is_cut = whole.size and not compression_of(whole.name)
        shares += share if share <= 1 / 4 else -(-whole.size // piece_size(whole.file)) if is_cut else 1
    return math.ceil(shares)


def with_size(piece: FilePiece) -> FilePiece:
    return piece if piece.file.size is not None else dataclasses.replace(piece, file=piece.file.measured())


def _share_of_group(file: SourceFile) -> float:
    if file.size is None:
        return 1
    if file.is_remote:
        return (file.size + _REMOTE_OPENING_BYTES) / REMOTE_GROUP_BYTES
    return (file.size + _OPENING_BYTES) / GROUP_BYTES
