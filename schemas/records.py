"""A record of a corpus, from the reader that finds it to the step that takes its text."""

import enum
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_RECORD_BYTES = 2**30
"""A longer record is refused, so that an endless line or a decompression bomb cannot fill the memory."""


MOST_LOST_SHARE = 0.01
"""Of a corpus, that may be dropped without the user's asking."""

SURROGATE = re.compile("[\ud800-\udfff]")
"""JSON can spell one alone, and no tokenizer takes that."""


class RecordStatus(enum.IntEnum):
    """What became of a record."""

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
    TRANSFORM = 12
    TRANSFORM_ERROR = 13
    WHERE = 14
    WHERE_ERROR = 15
    FRACTION = 16
    CONTAMINATED = 17
    DUPLICATE = 18
    NEAR_DUPLICATE = 19
    BAD_CONVERSATION = 20
    NOTHING_TO_TRAIN = 21
    TOO_LONG = 22
    BAD_PARTITION = 23

    @property
    def reason(self) -> str:
        """Its key in the manifest's `skipped`."""
        return self.name.lower().removesuffix("_error")


ERRORS = (
    RecordStatus.MALFORMED,
    RecordStatus.NOT_TEXT,
    RecordStatus.BAD_ENCODING,
    RecordStatus.TOO_LARGE,
    RecordStatus.DAMAGED_FILE,
    RecordStatus.TRANSFORM_ERROR,
    RecordStatus.WHERE_ERROR,
    RecordStatus.BAD_CONVERSATION,
    RecordStatus.BAD_PARTITION,
)
"""These stop a build, unless it has --on-error skip."""
_UNFILLED = (RecordStatus.EMPTY, RecordStatus.MISSING_TEXT)
LISTED = (RecordStatus.CONTAMINATED, RecordStatus.DUPLICATE, RecordStatus.NEAR_DUPLICATE)
"""A dataset lists each of these records, with its cause."""


@dataclass(frozen=True)
class Skip:
    """Why a record gives no document."""

    status: RecordStatus
    cause: str = ""
    step: str = ""
    """The flag that dropped it, if one did."""
    columns_found: tuple[str, ...] | None = None
    """Only for a record that lacks a column that is needed. A null value is not lacking."""
    remedy: str = ""
    """For such a record, if it is not to name another column for the text."""

    @property
    def is_error(self) -> bool:
        return self.status in ERRORS


EMPTY = Skip(RecordStatus.EMPTY)
TOO_LARGE = Skip(
    RecordStatus.TOO_LARGE, f"a record is limited to {MAX_RECORD_BYTES >> 30} GiB; split this one"
)
BAD_ENCODING = Skip(
    RecordStatus.BAD_ENCODING,
    "these bytes are not UTF-8, or not the --encoding given; name the right one, as in --encoding cp1252",
)

Document = Any
"""Before it is encoded: a string or bytes, whichever its kind uses."""

Fields = dict[str, object]
"""A value for each column that was asked for. Where the record has none to give, it is a `Skip`."""

WHOLE_RECORD = "\0record"
"""Asked for as a column, it gives a dict of all the record's columns."""
CORPUS_COLUMN, FILE_COLUMN, TOKENS_COLUMN = "_corpus", "_file", "_tokens"
"""Expressions have these besides a record's own. Only --partition-by has the last."""


class FolderValue(str):
    """From a folder such as `year=2024`. It has no type, so beside a number it is one."""


class TableRow(dict[str, object]):
    """A whole record of Parquet or Arrow, where a null, however deep, may only be a key of other rows."""


class JsonObject(dict[str, object]):
    """An object that a table stores as JSON, so that its nulls are its own."""


class Record(NamedTuple):
    position: int
    """It differs from every other in its file, and does not depend on how the file was cut into pieces."""
    fields: Fields | Skip
    """A `Skip` if the record cannot be read at all."""
    place: Callable[[], str] | None = None
    """Where a person finds it, if its position does not tell, as inside an archive."""
    member: str | None = None
    """Inside an archive, the path of its file."""


def numbered(records: Iterable[Fields | Skip], first: int = 0) -> Iterator[Record]:
    return map(Record, itertools.count(first), records)


def text_of(fields: Fields | Skip, column: str) -> str | Skip:
    value = fields if isinstance(fields, Skip) else fields[column]
    if isinstance(value, str):
        return value if len(value) <= MAX_RECORD_BYTES else TOO_LARGE
    if isinstance(value, Skip):
        return value
    if value is None:
        return EMPTY
    return decode(value) if isinstance(value, bytes) else not_text(column, type(value).__name__)


def first_text(fields: Fields | Skip, columns: Sequence[str]) -> str | Skip:
    """From the first of `columns` that is filled, since a table gives each row the columns of all."""
    text = text_of(fields, columns[0])
    for column in columns[1:]:
        if text and not (isinstance(text, Skip) and text.status in _UNFILLED):
            break
        later = text_of(fields, column)
        if not (isinstance(later, Skip) and later.status == RecordStatus.MISSING_TEXT):
            text = later
    return text


def not_text(column: str, kind: object) -> Skip:
    cause = f"{column!r} holds a value of type {kind}, not text; set --text-column to the text"
    if kind == "list":
        cause += ", or pass --chat if these are messages"
    return Skip(RecordStatus.NOT_TEXT, cause)


def decode(data: bytes, encoding: str = "utf-8") -> str | Skip:
    try:
        return data.decode(encoding)
    except UnicodeError:
        return BAD_ENCODING
