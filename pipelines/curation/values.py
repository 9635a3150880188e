"""The values of expressions, and their comparison, where plain Jinja would give a wrong answer in silence.

There `"3" == 3` is false, `"n/a" | float` is 0.0, `"False"` is true, and null is printed as `None`. A CSV
file has only text, so each of those would keep or drop the wrong records.
"""

import datetime
import decimal
import numbers
import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jinja2

from shardmill.schemas.records import FolderValue, RecordStatus, Skip

TEXT_REMEDY = (
    "Every value of a CSV or TSV file is text: convert it, as in `score | float >= 3`, or compare it with "
    'text, as in `label == "1"`'
)
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "lteq": operator.le,
    "gt": operator.gt,
    "gteq": operator.ge,
}


class UnlikeValuesError(ValueError):
    """Its message has the remedy."""


class Null(jinja2.StrictUndefined):
    """A null, or a value that is missing. Parquet makes null of what JSON leaves out."""

    column_lacking: Skip | None = None

    @classmethod
    def of_column(cls, column: str, lacking: Skip | None) -> Self:
        null = cls(f"{column!r} is null")
        null.column_lacking = lacking
        return null

    def as_skip(self) -> Skip:
        """For a record that needs this value. Jinja gives a name only to a key that it did not find."""
        columns_found = () if isinstance(self._undefined_name, str) else None
        return self.column_lacking or Skip(
            RecordStatus.MISSING_TEXT, self._undefined_message, "", columns_found
        )

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __getitem__(self, key: object) -> Self:  # type: ignore[override]
        return self

    def _refuse(self) -> NoReturn:
        raise NullError(self)

    __str__ = __iter__ = _refuse


class NullError(Exception):
    """Its argument is a `Null` that was to be printed, or looped over."""


NULL = Null("a value is null")


def as_value(value: Any) -> Any:
    return NULL if value is None or (isinstance(value, float) and value != value) else value  # pandas' null


def same_precision(left: Any, right: Any) -> tuple[Any, Any]:
    """Beside a decimal, 0.8 means 0.8, and not the nearest binary number."""
    if isinstance(left, decimal.Decimal) and isinstance(right, float):
        return left, decimal.Decimal(repr(right))
    if isinstance(left, float) and isinstance(right, decimal.Decimal):
        return decimal.Decimal(repr(left)), right
    return left, right


def compare(left: Any, name: str, right: Any) -> bool | Null:
    if isinstance(right := as_value(right), Null):
        return right
    left, right = as_numbers(left, right)
    if name in ("in", "notin"):
        is_in = _is_among(left, right) if isinstance(right, list | tuple) else left in right
        return is_in if isinstance(is_in, Null) else is_in == (name == "in")
    if cause := _mismatch(left, right):
        raise UnlikeValuesError(cause)
    if isinstance(left, str) and name not in ("eq", "ne"):
        _require_same_as_numbers(left, name, right)
    return _OPERATORS[name](*same_precision(left, right))


def as_numbers(left: Any, right: Any) -> tuple[Any, Any]:
    """A folder's value is a number beside one."""
    return _beside(left, right), _beside(right, left)


def _beside(value: Any, other: Any) -> Any:
    if isinstance(value, FolderValue) and _NUMBER.fullmatch(value):
        others = other if isinstance(other, list | tuple) else [other]
        if any(isinstance(each, numbers.Number) for each in others):
            return float(value) if set(value) & set(".eE") else int(value)
    return value


def _is_among(value: object, items: list[Any] | tuple[Any, ...]) -> bool | Null:
    known = [each for each in items if not (each is None or isinstance(each, Null))]
    if any(operator.eq(*same_precision(value, each)) for each in known):
        return True
    if known and all(_mismatch(value, each) for each in known):
        raise UnlikeValuesError(_mismatch(value, known[0]))
    return next((each for each in items if isinstance(each, Null)), False)


def _require_same_as_numbers(left: str, name: str, right: str) -> None:
    """As text, "10" is less than "3"."""
    are_numbers = _NUMBER.fullmatch(left) and _NUMBER.fullmatch(right)
    if are_numbers and _OPERATORS[name](float(left), float(right)) != _OPERATORS[name](left, right):
        raise UnlikeValuesError(
            f"{left!r:.40} and {right!r:.40} are in another order as text than as numbers; to compare "
            "numbers, write it like `score | float >= 3`"
        )


def _mismatch(left: object, right: object) -> str | None:
    """Why the two could never be equal, whatever their values."""
    if type(left) is type(right) or any(
        isinstance(left, kind) and isinstance(right, kind) for kind in (numbers.Number, str, dict)
    ):
        return None
    text, other = (left, right) if isinstance(left, str) else (right, left)
    if isinstance(text, str) and isinstance(other, bool):
        return f'the text {text!r:.40} is compared with {other}; write it like `flag | lower == "true"`'
    if isinstance(text, str) and isinstance(other, numbers.Number):
        return f"the text {text!r:.40} is compared with the number {other}. {TEXT_REMEDY}"
    if isinstance(left, list) or isinstance(right, list):
        remedy = 'to look for an item of a list, write it like `"de" in langs`'
    elif isinstance(left, datetime.date) or isinstance(right, datetime.date):
        remedy = 'write it like `date.year >= 2024` or `date | string >= "2024-06"`'
    else:
        remedy = "name a key of an object, as in `meta.lang`, or convert the value, as in `id | string`"
    shown = (f"the {type(each).__name__} {each!s:.40}" for each in (left, right))
    return f"{' is compared with '.join(shown)}; {remedy}"


def truth(value: object) -> object:
    if isinstance(value, str) and value.lower() in ("false", "0"):
        raise UnlikeValuesError(
            f'the text {value!r} would count as true. Compare it with text, as in `flag | lower == "true"`'
        )
    return value


def to_float(value: Any, default: float | None = None) -> Any:
    """An empty cell is a table's null."""
    if isinstance(value, str) and not value.strip():
        value = NULL
    if isinstance(value := as_value(value), Null):
        return value if default is None else default
    try:
        return as_value(float(value))
    except (TypeError, ValueError):
        if default is not None:
            return default
        remedy = "To take such values for 0, write `| float(0)` or `| int(0)`"
        if _NUMBER.fullmatch(str(value).replace(",", ".")):
            remedy = 'If that is a decimal comma, write `| replace(",", ".") | float`'
        raise UnlikeValuesError(f"{value!r:.40} is no number. {remedy}") from None


def to_int(value: Any, default: int | None = None, base: int = 10) -> Any:
    try:
        return int(value, base) if isinstance(value, str) else int(value)
    except (TypeError, ValueError, jinja2.UndefinedError):
        number = to_float(value, default)
        return number if isinstance(number, Null) else int(number)


def printed(value: object) -> object:
    if isinstance(value, list | tuple | dict):
        remedy = "name one of its keys, or add" if isinstance(value, dict) else "add `| join(' ')` or"
        raise UnlikeValuesError(f"{value!r:.40} would be stored as Python writes it; {remedy} `| tojson`")
    return as_value(value)
