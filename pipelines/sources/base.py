"""What a source is, and what reading one yields."""

import enum
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

MAX_RECORD_BYTES = 2**30
"""A longer record is refused, so that an endless line or a decompression bomb cannot fill the memory."""


class Fate(enum.IntEnum):
    """What became of a record. The names, in lower case, are the keys of the manifest's `skipped`."""

    STORED = 0
    EMPTY = 1
    MISSING_TEXT = 2
    NO_TOKENS = 3
    MALFORMED = 4
    NOT_TEXT = 5
    BAD_ENCODING = 6
    TOO_LARGE = 7
    DAMAGED_FILE = 8
    VALIDATION = 9
    VALIDATION_COPY = 10
    PAST_LIMIT = 11


ERRORS = (Fate.MALFORMED, Fate.NOT_TEXT, Fate.BAD_ENCODING, Fate.TOO_LARGE, Fate.DAMAGED_FILE)


@dataclass(frozen=True)
class Skip:
    """Stands in for a record that has no text to give."""

    fate: Fate
    cause: str = ""
    place: str = ""
    """Where it stands, if `Piece.place` cannot tell, as inside an archive."""

    @property
    def is_error(self) -> bool:
        return self.fate in ERRORS


EMPTY = Skip(Fate.EMPTY)
TOO_LARGE = Skip(Fate.TOO_LARGE, f"a record is limited to {MAX_RECORD_BYTES >> 30} GiB; split this one")

Record = tuple[int, str | Skip]
"""A position, and what stands there. Positions differ within a file, and ignore how it was cut."""

Advance = Callable[[int], None]
"""Called with each number of bytes read, for the progress display."""


class Piece(Protocol):
    """Consecutive records of one file. Pieces are pickled and sent to workers."""

    @property
    def name(self) -> str:
        """The file's name in the dataset. No two files share one."""

    @property
    def size(self) -> int:
        """About how many bytes reading the piece takes, or 0 if unknown."""

    @property
    def is_first(self) -> bool:
        """Whether the file starts here."""

    @property
    def identity(self) -> str | None:
        """The same only while the records are. None if that cannot be known, so that nothing is cached."""

    def records(self, advance: Advance) -> Iterator[Record]: ...

    def place(self, index: int, position: int) -> str:
        """Where a person finds the piece's record number `index`, such as `a.jsonl, line 7`."""


def describe_skip(skip: Skip, piece: Piece, index: int, position: int) -> str:
    return f"{skip.place or piece.place(index, position)}: {skip.cause}"


Task = tuple[Piece, ...]

Span = tuple[int, int]
"""From one byte to before another."""


class SourceFile(Protocol):
    """A file on this machine or another."""

    @property
    def name(self) -> str:
        """Short, unique in the source, and free of folders and hosts. Its suffixes give the format."""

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


class Listing(NamedTuple):
    """A source as the job sees it."""

    tasks: Iterator[Task]
    """In the corpus's order."""
    size: int | None
    """Bytes in all, where known."""
    stamp: str
    """Changes when the content may have changed. It is never part of the dataset."""
    notes: list[str]
    unstamped: str | None = None
    """A file whose changes the stamp would miss."""
    stamp_without_code: str | None = None
    """The stamp that version 0.1 gave a plug-in or a subclass, which did not cover its code."""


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
