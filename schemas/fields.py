"""Find the columns of a record, whatever its format."""

import datetime
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from shardmill.schemas.records import WHOLE_RECORD, Fields, RecordStatus, Skip

T = TypeVar("T")

AS_RECORDS = 'save it with to_json(path, orient="records", lines=True)'
_TIME_PARTS = ("year", "month", "day", "hour", "minute", "second", "days")


def find_column(names: Collection[str], wanted: str) -> str | Skip:
    """`wanted` among `names`: as spelt, or else in another letter case."""
    if wanted in names:
        return wanted
    matches = [name for name in names if str(name).strip().casefold() == wanted.casefold()]
    if len(matches) == 1:
        return matches[0]
    if matches:
        return Skip(
            RecordStatus.MALFORMED, f"the columns {matches} could all be {wanted!r}; set --text-column"
        )
    return missing_column(names, wanted)


def missing_column(names: Collection[str], wanted: str) -> Skip:
    return lacking(f"there is no column {wanted!r}", names)


def lacking(problem: str, names: Collection[str]) -> Skip:
    """For a record that has the columns `names`, and not one that is needed."""
    found = tuple(str(name)[:40] for name in itertools.islice(names, 30))
    cause = f"{problem}; the columns found are {', '.join(map(repr, found)) or 'none'}"
    return Skip(RecordStatus.MISSING_TEXT, cause, columns_found=found)


def find_path(fields: T, wanted: str, children: Callable[[T], Mapping[str, T]]) -> tuple[list[str], T] | Skip:
    """The names that lead to `wanted`, and what is there. A dot goes a level down, unless a name has it."""
    path: list[str] = []
    while True:
        named = children(fields)
        name = find_column(named, wanted)
        if isinstance(name, str):
            return [*path, name], named[name]
        head, dot, wanted = wanted.partition(".")
        if dot and not head:  # As in jq, .text is the record's own.
            continue
        parent = find_column(named, head) if dot else name
        if isinstance(parent, Skip):
            return name
        if named[parent] is None:  # All that is inside a null is null.
            return [*path, parent], named[parent]
        if not children(named[parent]):
            return missing_column(named, f"{head}.{wanted}")
        path.append(parent)
        fields = named[parent]


def parts_of(value: Any) -> Mapping[str, Any]:
    """What a dot can name in a value of Python's."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return {name: getattr(value, name) for name in _TIME_PARTS if hasattr(value, name)}
    return value if isinstance(value, dict) else {}


def fields_in(record: object, columns: Sequence[str]) -> Fields | Skip:
    """Of a record that has been parsed into Python's types. The first column is the text's."""
    if columns[0] == WHOLE_RECORD:  # It is asked for alone, so any value will do.
        return {WHOLE_RECORD: record}
    if not isinstance(record, dict):
        kind = type(record).__name__
        return Skip(
            RecordStatus.MALFORMED, f'expected an object such as {{"{columns[0]}": "..."}}, found a {kind}'
        )
    fields: Fields = {}
    for column in columns:
        if column == WHOLE_RECORD:
            fields[column] = record
        elif column in record:
            fields[column] = record[column]
        else:
            found = find_path(record, column, parts_of)
            fields[column] = found if isinstance(found, Skip) else found[1]
    if _is_whole_column(fields[columns[0]], record):
        cause = f"{columns[0]!r} holds a whole column, as pandas' to_json() writes by default; {AS_RECORDS}"
        fields[columns[0]] = Skip(RecordStatus.NOT_TEXT, cause)
    return fields


def only_text(text: object, text_column: str, columns: Sequence[str]) -> Fields | Skip:
    """The fields of a record that is nothing but its text."""
    if len(columns) == 1 and columns[0] == text_column:
        return {text_column: text}
    return text if isinstance(text, Skip) else fields_in({text_column: text}, columns)


def is_missing(value: object) -> bool:
    """Whether a field says that its record has no such column."""
    return isinstance(value, Skip) and value.status == RecordStatus.MISSING_TEXT


def _is_whole_column(value: object, record: dict[str, object]) -> bool:
    """Whether its keys label rows: they are numbers, or every other column has the same."""
    if not (value and isinstance(value, dict)):
        return False
    is_shared = all(isinstance(other, dict) and other.keys() == value.keys() for other in record.values())
    return is_shared and (len(record) > 1 or all(str(key).isdecimal() for key in value))
