"""What a source is, and what reading one yields."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, runtime_checkable

from shardmill.pipelines.sources.left_out import LeftOut
from shardmill.schemas.errors import SourceError
from shardmill.schemas.records import Fields, Record, Skip

Advance = Callable[[int], None]
"""Called with each number of bytes read, for the progress display."""


class Piece(Protocol):
    """Consecutive records of one file. Pieces are pickled and sent to workers."""

    @property
    def name(self) -> str:
        """The file's name in the dataset. No two files share one."""

    @property
    def shuffle_name(self) -> str:
        """With a record's position, it decides the record's place in the shuffle."""

    @property
    def size(self) -> int:
        """About how many bytes reading the piece takes, or 0 if unknown."""

    @property
    def identity(self) -> str | None:
        """The same only while the records are. None if that cannot be known, so that nothing is cached."""

    def records(self, advance: Advance, columns: Sequence[str] = ()) -> Iterator[Record]:
        """Their fields are `columns`, of which the first is likeliest to be there. By default, the text's."""

    def path_columns(self, member: str | None = None) -> Fields:
        """Those that all its records have, or all those of one member of an archive."""

    def place(self, index: int, position: int) -> str:
        """Where a person finds the piece's record number `index`, such as `a.jsonl, line 7`."""


def describe_skip(skip: Skip, piece: Piece, index: int, record: Record) -> str:
    return f"{record.place() if record.place else piece.place(index, record.position)}: {skip.cause}"


ReadTask = tuple[Piece, ...]
"""What one Tokenize task reads."""

Span = tuple[int, int]
"""From one byte to before another."""


class SourceFile(Protocol):
    """A file on this machine or another."""

    @property
    def name(self) -> str:
        """Its path below what the user gave, free of hosts. Its suffixes give the format."""

    @property
    def location(self) -> str:
        """Where it is, for messages. It holds no secret."""

    @property
    def size(self) -> int | None: ...

    @property
    def identity(self) -> str | None:
        """Changes when the content may have changed, and is None if that cannot be known."""

    @property
    def is_remote(self) -> bool: ...

    def measured(self) -> "SourceFile":
        """The same file with its size, if that can be had."""

    def can_seek(self) -> bool:
        """Whether reading from the middle is cheap."""

    def open(self) -> AbstractContextManager["RawFile"]: ...


class RawFile(io.RawIOBase):
    """An open `SourceFile`, which tells `advance` how much is read. A read is short only at the end."""

    def __init__(self) -> None:
        self.advance: Advance = lambda size: None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def expect(self, spans: Sequence[Span]) -> None:
        """Say which bytes will be read, in order, so that they can be fetched ahead."""


def position_after_seek(offset: int, whence: int, position: int, size: int) -> int:
    """Where `seek(offset, whence)` leads from `position`."""
    target = offset + (0, position, size)[whence]
    if target < 0:
        raise io.UnsupportedOperation("negative position")
    return target


def changed_error(location: str, when: str = "") -> SourceError:
    """For a file that is no longer the one that was listed. `when` says when to build again."""
    return SourceError(f"{location} changed during the build; build again {when}".rstrip())


class Listing(NamedTuple):
    """A source as the job sees it."""

    tasks: Iterator[ReadTask]
    """In the corpus's order. It can be pickled half-way."""
    size: int | None
    """Bytes in all, where known."""
    stamp: str
    """Changes when the content may have changed. It is never part of the dataset."""
    notes: list[str]
    text_columns: tuple[str, ...] = ("text",)
    left_out: LeftOut | None = None
    corpora: Sequence[tuple[str, int]] = ()
    """Each DATASET, and the number of the files before it."""
    most_tasks: int = 1
    """About how many there are, where the files tell."""
    unstamped: str | None = None
    """A file whose changes the stamp would miss."""
    runs_users_code: bool = False
    """Whether a plug-in or a subclass gives the records."""


@runtime_checkable
class TextSource(Protocol):
    """A corpus. It is pickled and read in a worker process.

    It may also have a method `split()`, which yields objects that each have `iter_texts()` for a stretch of
    the corpus, in order, and perhaps a `name`. Those are read in parallel.
    """

    def iter_texts(self) -> Iterator[str]:
        """Every document, in the same order each time."""

    def source_fingerprint(self) -> str:
        """Names the corpus in the manifest. It holds no path, time or secret."""
