"""From the columns of an Arrow record batch to Python's values."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.pipelines.sources.formats.token_ids import IdsColumn
from shardmill.schemas.fields import find_path, is_missing, parts_of
from shardmill.schemas.records import (
    BAD_ENCODING,
    WHOLE_RECORD,
    Fields,
    JsonObject,
    RecordStatus,
    Skip,
    TableRow,
)

BATCH_ROWS = 1024
_JSON = "extension<arrow.json>"


class Field(NamedTuple):
    path: list[str]
    """Of names in the schema."""
    inside: str = ""
    """The rest of the column's name, which only the values have: of a map, of JSON, or of a time."""


def find_field(schema: pa.Schema, column: str) -> Field | Skip:
    if not isinstance(whole := find_path(schema, column, _children), Skip):
        return Field(whole[0])
    for dot in (at for at, character in enumerate(column) if character == "."):
        if not isinstance(outer := find_path(schema, column[:dot], _children), Skip):
            path, kind = outer
            if pa.types.is_map(kind) or pa.types.is_temporal(kind) or str(kind) == _JSON:
                return Field(path, column[dot + 1 :])
    return whole


def _children(kind: Any) -> Mapping[str, Any]:
    return {field.name: field.type for field in kind} if isinstance(kind, pa.Schema | pa.StructType) else {}


def fields_of_rows(batch: pa.RecordBatch, columns: Sequence[str]) -> Iterator[Fields]:
    values = [_records(batch) if column == WHOLE_RECORD else _values(batch, column) for column in columns]
    return (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))


def _records(batch: pa.RecordBatch) -> Iterator[object]:
    names = batch.schema.names
    for row in zip(*map(_in_python, batch.columns, names), strict=True):
        yield next((value for value in row if type(value) is Skip), None) or TableRow(
            zip(names, row, strict=True)
        )


def _values(batch: pa.RecordBatch, column: str) -> Iterator[object]:
    if isinstance(found := find_field(batch.schema, column), Skip):
        return itertools.repeat(found, batch.num_rows)
    top, *below = found.path
    values = batch.column(batch.schema.names.index(top))
    for name in below:
        values = values.flatten()[values.type.get_field_index(name)]  # Unlike `field`, it keeps outer nulls.
    if isinstance(column, IdsColumn) and _has_only_numbers(values):
        ends = values.offsets.to_numpy()
        return iter(np.split(values.values.to_numpy()[ends[0] : ends[-1]], ends[1:-1] - ends[0]))
    if not found.inside:
        return _in_python(values, column)
    return (_part(each, found.inside, pa.types.is_map(values.type)) for each in _in_python(values, column))


def _has_only_numbers(values: pa.Array) -> bool:
    is_list = pa.types.is_list(values.type) or pa.types.is_large_list(values.type)
    if not (is_list and pa.types.is_integer(values.type.value_type) and len(values)):
        return False
    return bool(len(values.values)) and not (values.null_count or values.values.null_count)


def _part(value: object, name: str, is_map: bool) -> object:
    """As in Arrow, a key that a map lacks is null."""
    if value is None or isinstance(value, Skip):
        return value
    if not isinstance(found := find_path(value, name, parts_of), Skip):
        return found[1]
    return None if is_map and is_missing(found) else found


def _in_python(values: pa.Array, column: str) -> Iterator[object]:
    options = {"maps_as_pydicts": "lossy"} if "map<" in str(values.type) else {}
    parse = _json_parser(values.type)
    for start in range(0, len(values), BATCH_ROWS):
        chunk = values.slice(start, BATCH_ROWS)
        try:
            yield from list(map(parse, chunk.to_pylist(**options)))
        except (ValueError, OverflowError, RecursionError):  # Converting one by one finds the row.
            yield from (_one_in_python(value, column, options, parse) for value in chunk)


def _one_in_python(
    value: pa.Scalar, column: str, options: dict[str, str], parse: Callable[[Any], Any]
) -> object:
    try:
        return parse(value.as_py(**options))
    except UnicodeError:
        return BAD_ENCODING
    except (json.JSONDecodeError, RecursionError) as error:
        return Skip(RecordStatus.MALFORMED, f"{column!r} has the type JSON, and is not valid JSON ({error})")
    except (ValueError, OverflowError) as error:
        cause = f"{column!r} has a value of type {value.type} that Python cannot hold ({error})"
        return Skip(RecordStatus.NOT_TEXT, cause)


def _json_parser(kind: pa.DataType) -> Callable[[Any], Any]:
    """For a value of this type. pyarrow leaves whatever has its JSON type as text, at any depth."""
    if _JSON not in str(kind):
        return lambda value: value
    if str(kind) == _JSON:
        return lambda text: None if text is None else json.loads(text, object_pairs_hook=JsonObject)
    if pa.types.is_struct(kind):
        parsers = {field.name: _json_parser(field.type) for field in kind}
        return lambda value: value and {name: parsers[name](each) for name, each in value.items()}
    if pa.types.is_map(kind):
        parse = _json_parser(kind.item_type)
        return lambda value: value and {key: parse(each) for key, each in value.items()}
    parse = _json_parser(kind.value_type)
    return lambda items: items and list(map(parse, items))
