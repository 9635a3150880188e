"""How files are cut and grouped into tasks.

The cache keeps tokens by task. So a file's cuts depend on that file alone, and a group's ends on the files at
them: editing, adding or removing a file leaves the other tasks as they were.
"""

import math
from collections.abc import Iterable, Iterator

from shardmill.pipelines.sources.base import SourceFile, Task
from shardmill.pipelines.sources.formats.piece import FilePiece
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


def cut_into_tasks(files: Iterable[FilePiece], count: int) -> Iterator[Task]:
    """`files` are `count` whole ones. None is looked at before it is needed."""
    group: list[FilePiece] = []
    for whole in files:
        share = _share_of_group(whole.file) if count > UNGROUPED_FILES else 1
        if share > 1 / 4:
            if group:
                yield tuple(group)
                group = []
            yield from ((piece,) for piece in whole.cut(piece_size(whole.file)))
            continue
        group.append(whole)
        if derive_key("group", whole.name) < share * 2**64:
            yield tuple(group)
            group = []
    if group:
        yield tuple(group)


def _share_of_group(file: SourceFile) -> float:
    if file.size is None:
        return 1
    if file.is_remote:
        return (file.size + _REMOTE_OPENING_BYTES) / REMOTE_GROUP_BYTES
    return (file.size + _OPENING_BYTES) / GROUP_BYTES
