"""What a source is, and what reading one yields."""

import enum
from collections.abc import Callable, Iterator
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


@dataclass(frozen=True)
class Skip:
    """Stands in for a record that has no text to give."""

    fate: Fate
    cause: str = ""

    @property
    def is_error(self) -> bool:
        return self.fate not in (Fate.EMPTY, Fate.MISSING_TEXT)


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

    def records(self, advance: Advance) -> Iterator[Record]: ...

    def place(self, index: int, position: int) -> str:
        """Where a person finds the piece's record number `index`, such as `a.jsonl, line 7`."""


Task = tuple[Piece, ...]


class Listing(NamedTuple):
    """A source as the job sees it."""

    tasks: Iterator[Task]
    """In the corpus's order."""
    size: int | None
    """Bytes in all, where known."""
    stamp: str
    """Changes when the content may have changed. It is never part of the dataset."""
    notes: list[str]


@runtime_checkable
class TextSource(Protocol):
    """A corpus."""

    def iter_texts(self) -> Iterator[str]:
        """Every document, in the same order each time."""

    def source_fingerprint(self) -> str:
        """Names the corpus in the manifest. It holds no path, time or secret."""
