"""From the bytes of one JSON object to its fields."""

import functools
import json
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import UNSET

from shardmill.schemas.fields import fields_in
from shardmill.schemas.records import EMPTY, WHOLE_RECORD, Fields, RecordStatus, Skip, decode

Columns = tuple[str, ...]
"""The first is the text's."""


def describe_error(error: Exception) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)


@functools.cache
def record_parser(columns: Columns, remedy: str = "") -> Callable[[bytes], Fields | Skip]:
    """`remedy` is added where a line may be part of a file that is not JSON Lines."""

    def thorough(line: bytes) -> Fields | Skip:
        """Reads what msgspec refuses and Python writes (NaN, lone surrogates), and explains the rest."""
        text = decode(line, "utf-8-sig")
        if isinstance(text, Skip):
            return text
        if not text.strip():
            return EMPTY
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            return Skip(
                RecordStatus.MALFORMED,
                f"this is not one whole JSON object ({describe_error(error)}): {text.strip()[:60]!r}; "
                f"mend or remove the line{remedy}",
            )
        found = fields_in(record, columns)
        if isinstance(record, list) and isinstance(found, Skip):
            return Skip(found.status, found.cause + remedy)
        return found

    try:
        quick = _quick_parser(columns)
    except ValueError:  # msgspec takes no key that needs escapes.
        return thorough

    def parse(line: bytes) -> Fields | Skip:
        try:
            return quick(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError, LookupError):
            return thorough(line)

    return parse


def _quick_parser(columns: Columns) -> Callable[[bytes], Fields | Skip]:
    """It raises for whatever is unusual. Only these columns are built, so other keys may hold anything."""
    if WHOLE_RECORD in columns:
        whole = msgspec.json.Decoder(dict[str, Any])
        return lambda line: fields_in(whole.decode(line), columns)
    keys = list(dict.fromkeys([*columns, *(column.partition(".")[0] for column in columns)]))
    names = {key: f"field_{number}" for number, key in enumerate(keys)}
    kinds = [(names[columns[0]], str)] if len(keys) == 1 else [(name, Any, UNSET) for name in names.values()]
    renamed = {name: str(key) for key, name in names.items()}
    record = msgspec.defstruct("Record", kinds, rename=renamed, gc=False)
    decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(record)
    if len(keys) == 1:
        return lambda line: {keys[0]: decoder.decode(line).field_0}
    paths = [
        (column, names[column], names[column.split(".")[0]], column.split(".")[1:]) for column in columns
    ]

    def parse(line: bytes) -> Fields:
        values, fields = decoder.decode(line), Fields()
        for column, name, top, below in paths:
            if (value := getattr(values, name)) is UNSET:
                value = functools.reduce(_child, below, getattr(values, top))
            if value is UNSET or (type(value) is dict and not fields):  # That may be a whole column.
                raise LookupError
            fields[column] = value
        return fields

    return parse


def _child(value: Any, key: str) -> Any:
    return value[key] if type(value) is dict else UNSET
