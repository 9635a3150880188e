"""Find the text in a record, whatever its format."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from shardmill.pipelines.sources.base import EMPTY, MAX_RECORD_BYTES, TOO_LARGE, Fate, Skip
from shardmill.schemas.errors import SourceError

T = TypeVar("T")

AS_RECORDS = 'save it with to_json(path, orient="records", lines=True)'
BAD_ENCODING = Skip(
    Fate.BAD_ENCODING,
    "these bytes are not UTF-8, or not the --encoding given; name the file's with --encoding",
)


def find_column(names: Collection[str], wanted: str) -> str | Skip:
    """`wanted` among `names`: as spelt, or else in another letter case."""
    if wanted in names:
        return wanted
    matches = [name for name in names if name.strip().casefold() == wanted.casefold()]
    if len(matches) == 1:
        return matches[0]
    if matches:
        return Skip(Fate.MALFORMED, f"the columns {matches} could all be {wanted!r}; set --text-column")
    return missing_column(names, wanted)


def missing_column(names: Collection[str], wanted: str) -> Skip:
    found = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
    return Skip(Fate.MISSING_TEXT, f"there is no column {wanted!r}; the columns found are {found}")


def no_text_column(cause: str) -> SourceError:
    """For a corpus without any text. `cause` lists the columns that a file has."""
    return SourceError(f"no document has any text.\n{cause}; set --text-column to one of them")


def find_path(fields: T, wanted: str, children: Callable[[T], Mapping[str, T]]) -> tuple[list[str], T] | Skip:
    """The names that lead to `wanted`, and what is there. A dot goes a level down, unless a name has it."""
    path: list[str] = []
    while True:
        named = children(fields)
        name = find_column(named, wanted)
        if isinstance(name, str):
            return [*path, name], named[name]
        head, dot, wanted = wanted.partition(".")
        parent = find_column(named, head) if dot else name
        if isinstance(parent, Skip):
            return name
        if not children(named[parent]):
            return missing_column(named, f"{head}.{wanted}")
        path.append(parent)
        fields = named[parent]


def text_in(record: object, column: str) -> str | Skip:
    """The text of a record that has been parsed into Python's types."""
    if not isinstance(record, dict):
        kind = type(record).__name__
        return Skip(Fate.MALFORMED, f'expected an object such as {{"{column}": "..."}}, found a {kind}')
    found = find_path(record, column, lambda value: value if isinstance(value, dict) else {})
    if isinstance(found, Skip):
        return found
    if _is_whole_column(found[1], record):
        cause = f"{column!r} holds a whole column, as pandas' to_json() writes by default; {AS_RECORDS}"
        return Skip(Fate.NOT_TEXT, cause)
    return as_text(found[1], column)


def _is_whole_column(value: object, record: dict[str, object]) -> bool:
    """Whether its keys label rows: they are numbers, or every other column has the same."""
    if not (value and isinstance(value, dict)):
        return False
    is_shared = all(isinstance(other, dict) and other.keys() == value.keys() for other in record.values())
    return is_shared and (len(record) > 1 or all(str(key).isdecimal() for key in value))


def as_text(value: object, column: str) -> str | Skip:
    if isinstance(value, str):
        return value if len(value) <= MAX_RECORD_BYTES else TOO_LARGE
    if value is None:
        return EMPTY
    if isinstance(value, bytes):
        return decode(value)
    return not_text(column, type(value).__name__)


def not_text(column: str, kind: object) -> Skip:
    return Skip(
        Fate.NOT_TEXT, f"{column!r} holds a value of type {kind}, not text; set --text-column to the text"
    )


def decode(data: bytes, encoding: str = "utf-8") -> str | Skip:
    try:
        return data.decode(encoding)
    except UnicodeError:
        return BAD_ENCODING
