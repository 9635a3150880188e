"""JSON Lines, and JSON: an array of records, one record, or an object that wraps an array of them."""

import codecs
import dataclasses
import io
import json
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from shardmill.pipelines.sources.formats.json_record import Columns, describe_error, record_parser
from shardmill.pipelines.sources.formats.json_scanner import JsonScanner, ValueTooLargeError
from shardmill.pipelines.sources.formats.lines import Lines, read_lines
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.formats.streams import BUFFER_BYTES, open_content, take_head
from shardmill.schemas.errors import SourceError
from shardmill.schemas.fields import AS_RECORDS, fields_in, find_column, is_missing, missing_column
from shardmill.schemas.quantities import plural
from shardmill.schemas.records import (
    EMPTY,
    TOO_LARGE,
    WHOLE_RECORD,
    Fields,
    Record,
    RecordStatus,
    Skip,
    numbered,
    text_of,
)

# These positions start past any byte, which tells `place` that they are no lines.
_FIRST_ITEM = 2**62
_FIRST_OBJECT = 2**62 + 2**61
_DEEPEST_WRAPPING = 3
# Where no column tells an object that wraps the records from a record that holds a list, its key does.
_WRAPPING_KEYS = {"data", "rows", "records", "items", "examples", "documents", "instances"}
_NAMED_AS_LINES = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)


class JsonLines(Lines):
    format_name = "JSON Lines"

    def _line_parser(self) -> Callable[[bytes], Fields | Skip]:
        # A name that gives a format wins over --format.
        how = "named .json" if _NAMED_AS_LINES.search(self.name) else "read with --format json"
        return record_parser(
            self.reading.columns, f". A file that is one JSON array, or is pretty-printed, must be {how}"
        )


class Json(JsonLines):
    """`.json` is used for lines, arrays and objects, so the file's start decides. Only lines are cut."""

    format_name = "JSON"

    def _line_parser(self) -> Callable[[bytes], Fields | Skip]:
        return record_parser(self.reading.columns)

    def _can_cut(self) -> bool:
        if not super()._can_cut():
            return False
        with open_content(self.file, lambda size: None, span=(0, BUFFER_BYTES)) as stream:
            return _is_lines(stream.read(BUFFER_BYTES))

    def _parse(self, stream: io.BufferedReader) -> Iterator[Record]:
        if self.start:
            return super()._parse(stream)
        head, stream = take_head(stream, BUFFER_BYTES)
        if self.stop or _is_lines(head):
            return self._first_lines(stream)
        scanner = JsonScanner(stream)
        records = _values(scanner, self.reading, self.file.location)
        return numbered(records, _FIRST_ITEM if scanner.peek() == "[" else _FIRST_OBJECT)

    def _first_lines(self, stream: io.BufferedReader) -> Iterator[Record]:
        """A file of one line may be an object that wraps the records."""
        parse, is_first = record_parser(self.reading.columns), True
        for position, line in read_lines(stream, 0, self.stop):
            fields = TOO_LARGE if line is None else parse(line)
            if is_first and line and line.strip():
                is_first = False
                if not stream.peek(1).strip():
                    inner = _only_object(line, fields, self.reading, self.file.location)
                    if isinstance(inner, dict | Skip):
                        yield Record(position, inner)
                    else:
                        yield from numbered(inner, _FIRST_OBJECT)
                    continue
            yield Record(position, fields)

    def place(self, index: int, position: int) -> str:
        if position >= _FIRST_OBJECT:
            return f"{self.file.location}, record {position - _FIRST_OBJECT + 1}"
        if position >= _FIRST_ITEM:
            return f"{self.file.location}, item {position - _FIRST_ITEM + 1} of the array"
        return super().place(index, position)


def _is_lines(head: bytes) -> bool:
    """Whether a file that starts so has a record on each line, even if the first of them is broken."""
    lines = filter(None, map(bytes.strip, head.removeprefix(codecs.BOM_UTF8).splitlines()))
    first, second = next(lines, b""), next(lines, b"")
    if not (first.startswith(b"{") and second):
        return not first.startswith(b"[")
    try:
        json.loads(first.decode("utf-8", "replace"))
    except json.JSONDecodeError as error:
        goes_on = error.pos == len(error.doc)
        return not (goes_on and (first.endswith((b"{", b"[")) or not second.startswith(b"{")))
    except (ValueError, RecursionError):
        pass
    return True


def _values(scanner: JsonScanner, reading: Reading, location: str) -> Iterator[Fields | Skip]:
    """Of an array, or of objects that follow one another, as `jq` prints them."""
    parse = record_parser(reading.columns)
    try:
        if scanner.peek() == "[":
            yield from (EMPTY if item == b"null" else parse(item) for item in scanner.items())
            if scanner.peek():
                raise ValueError("more follows its end")
            return
        value = scanner.value()
        fields = parse(value)
        if not scanner.peek():
            inner = _only_object(value, fields, reading, location)
            yield from [inner] if isinstance(inner, dict | Skip) else inner
            return
        yield fields
        while scanner.peek():
            yield parse(scanner.value())
    except ValueTooLargeError:
        yield Skip(RecordStatus.DAMAGED_FILE, f"{TOO_LARGE.cause}, or save the records as JSON Lines")
    except (ValueError, RecursionError) as error:
        yield Skip(
            RecordStatus.DAMAGED_FILE,
            f"the JSON is malformed or cut short here ({describe_error(error)}), so the rest of it "
            "cannot be read; mend the file",
        )


def _lacks_column(fields: Fields | Skip, column: str) -> bool:
    return is_missing(text_of(fields, column))


def _only_object(
    data: bytes, fields: Fields | Skip, reading: Reading, location: str
) -> Iterator[Fields | Skip] | Fields | Skip:
    """What a file of one object gives. `fields` are what the object gives as a record."""
    columns = reading.columns
    choices = [each for each in reading.text_columns if each in columns] or [columns[0]]
    if not (column := next((each for each in choices if not _lacks_column(fields, each)), None)):
        return _unwrap(data, fields, choices, columns)
    text = text_of(fields, column)
    if (isinstance(text, str) or text == EMPTY) and not column.startswith("."):
        _refuse_inner_texts(data, text if isinstance(text, str) else "", column, location)
    return fields


def _load(data: bytes) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(data.decode("utf-8-sig", "surrogateescape"))
    return record


def _refuse_inner_texts(data: bytes, text: str, column: str, location: str) -> None:
    """An object's own text may only describe its records. A transcript's, though, repeats its segments."""
    if b"[" not in data:
        return
    try:
        arrays = list(_arrays_of_objects(_load(data)))
    except (ValueError, RecursionError):
        return  # msgspec passes over values that json refuses, such as huge numbers.
    for path, items in arrays:
        texts = [
            inner for item in items if isinstance(inner := text_of(fields_in(item, [column]), column), str)
        ]
        if any(inner.strip() not in text for inner in texts):
            raise SourceError(
                f"{location} has a {column!r} of its own, and {plural(len(texts), 'record')} in "
                f"{'.'.join(path)!r} with other texts. Only one or the other can be read.\n"
                f"To read the records: --text-column {shlex.quote('.'.join((*path, column)))}\n"
                f"To read the object's own: --text-column {shlex.quote(f'.{column}')}"
            )


def _unwrap(
    data: bytes, own: Fields | Skip, choices: list[str], columns: Columns
) -> Iterator[Fields | Skip] | Fields | Skip:
    """The records in an object such as `{"data": [...]}`, or else its `own` fields.

    They are those that have one of the `choices`.
    """
    wrapper = _load(data)
    findings = [(_find_records(wrapper, each), each) for each in choices]
    found, column = next((each for each in findings if not is_missing(each[0])), findings[0])
    if is_missing(found) and WHOLE_RECORD in columns:
        paths = [path for path, _ in _arrays_of_objects(wrapper)]
        if len(paths) == 1 and paths[0][-1].lower() in _WRAPPING_KEYS:
            found = paths[0], column
    if isinstance(found, Skip):
        return found if found.is_error or isinstance(own, Skip) else own | {column: found}
    path, inner = found
    parse = record_parser(tuple(inner if each == column else each for each in columns))
    scanner = JsonScanner(io.BytesIO(data))
    for key in path:
        scanner.enter(key)
    records = (EMPTY if item == b"null" else parse(item) for item in scanner.items())
    return (each if isinstance(each, Skip) else each | {column: each[inner]} for each in records)


def _find_records(wrapper: dict[str, Any], column: str) -> tuple[tuple[str, ...], str] | Skip:
    """The keys that lead to the one array whose items have the column, and the column's name in them."""
    arrays = dict(_arrays_of_objects(wrapper))
    matches = []
    for path, items in arrays.items():
        inner = column.removeprefix(".".join(path) + ".")
        if not all(_lacks_column(fields_in(item, [inner]), inner) for item in items):
            matches.append((path, inner))
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = [".".join((*path, inner)) for path, inner in matches[:30]]
        return Skip(
            RecordStatus.MALFORMED, f"several arrays hold records; set --text-column to one of {choices}"
        )
    names = [key for key in wrapper if (key,) not in arrays]
    names += [".".join((*path, key)) for path, items in arrays.items() for key in items[0]]
    missing = missing_column(names, column)
    if _is_pandas_table(wrapper, column):
        cause = (
            f'if pandas wrote this with orient="split" or "index", {AS_RECORDS}. As it is, {missing.cause}'
        )
        return dataclasses.replace(missing, cause=cause)
    return missing


def _is_pandas_table(wrapper: dict[str, Any], column: str) -> bool:
    rows = [value for value in wrapper.values() if isinstance(value, dict)]
    is_by_index = len(rows) == len(wrapper) > 1 and all(
        isinstance(find_column(row, column), str) for row in rows
    )
    return is_by_index or {"columns", "data"} <= wrapper.keys()


def _arrays_of_objects(
    record: dict[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], list[dict[str, Any]]]]:
    for key, value in record.items():
        if isinstance(value, dict) and len(path) < _DEEPEST_WRAPPING:
            yield from _arrays_of_objects(value, (*path, key))
        elif isinstance(value, list) and (items := [item for item in value if isinstance(item, dict)]):
            yield (*path, key), items
