"""Jinja's sandbox, in which null follows SQL: whatever is done with it gives null, which is not true.

Only `default` and the tests `none`, `defined`, `true` and `false` see it.
"""

import datetime
import decimal
import functools
import json
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardmill.pipelines.curation import values
from shardmill.pipelines.curation.values import NULL, Null, NullError, as_value

_LAZY = (Iterator, KeysView, ValuesView, ItemsView)

NULLS_MET = "nulls met"
"""The variable, which no expression can spell, that lists the nulls which left a condition unknown."""


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    intercepted_unops = frozenset(ImmutableSandboxedEnvironment.default_unop_table)

    def getattr(self, obj: Any, attribute: str) -> Any:
        return _unless_null(super().getattr, obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _unless_null(super().getitem, obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _unless_null(
            self.binop_table[operator], *values.same_precision(*values.as_numbers(left, as_value(right)))
        )

    def call_unop(self, context: Context, operator: str, arg: Any) -> Any:
        return _unless_null(self.unop_table[operator], arg)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        call = functools.partial(super().call, context, **options)
        if isinstance(function, Null | types.BuiltinMethodType):
            return _unless_null(call, function, *arguments)
        return call(function, *arguments)  # A macro may test for null.

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        raise SecurityError(f"the attribute {attribute!r} of a {type(obj).__name__} is unsafe")


def _unless_null(function: Callable[..., Any], subject: Any, *arguments: Any) -> Any:
    """Among the arguments, None is the constant `none`, which some functions take."""
    for each in (as_value(subject), *arguments):
        if isinstance(each, Null):
            return each
    try:
        result = function(subject, *arguments)
        # As an iterator, the result of `select` would be true even if it is empty.
        return list(result) if isinstance(result, _LAZY) else as_value(result)
    except (TypeError, jinja2.UndefinedError, NullError) as error:  # An item may be null, as under `max`.
        lists = (each for each in (subject, *arguments) if isinstance(each, list))
        nulls = (each for items in lists for each in map(as_value, items) if isinstance(each, Null))
        if (null := next(nulls, None)) is None and isinstance(error, TypeError):
            raise
        return NULL if null is None else null


def _passing_null(function: Any) -> Callable[..., Any]:
    given_by_jinja = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        bound = functools.partial(function, *arguments[:given_by_jinja], **options)
        return _unless_null(bound, *arguments[given_by_jinja:])

    return wrapper


@jinja2.pass_context
def _holds(context: Context, value: object, expected: bool) -> bool:
    """Null is neither true nor false."""
    if isinstance(value := as_value(value), Null):
        context[NULLS_MET].append(value)
        return False
    return bool(value) == expected


def _of_text(function: Any) -> Callable[..., Any]:
    """A filter that would take a list for the text that Python writes for it."""
    subject = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        values.printed(arguments[subject])
        return function(*arguments, **options)

    return wrapper


@jinja2.pass_environment
def _join(environment: jinja2.Environment, items: Any, d: str = "", attribute: str | None = None) -> str:
    if isinstance(items, dict):
        raise values.UnlikeValuesError(
            f"join would take only the keys of {items!r:.40}; name the keys that you want, or use `| tojson`"
        )
    items = map(make_attrgetter(environment, attribute), items)
    return str(d).join(str(values.printed(each)) for each in items)


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own is for HTML, and escapes quotes and every letter beyond ASCII."""
    return json.dumps(value, ensure_ascii=False, indent=indent, sort_keys=True, default=_json_value)


def _json_value(value: Any) -> Any:
    """Of the types that Parquet has, and JSON lacks."""
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


def _as_test(name: str) -> Callable[[Any, Any], Any]:
    return lambda left, right: values.compare(left, name, right)


SANDBOX = _Sandbox(undefined=Null, keep_trailing_newline=True, finalize=values.printed)
SANDBOX.globals.clear()  # `range` and `namespace` are also the names of columns.
del SANDBOX.filters["random"]  # A record must give the same text every time.
SANDBOX.filters |= {
    "compare": values.compare,
    "truth": values.truth,
    "concatenated": lambda *parts: "".join(str(values.printed(each)) for each in parts),
    "join": _join,
    "tojson": _to_json,
    "from_json": lambda text: json.loads(text) if isinstance(text, str) else text,
}
for _name in ("trim", "upper", "lower", "title", "capitalize", "replace"):
    SANDBOX.filters[_name] = _of_text(SANDBOX.filters[_name])
for _test, _name in {"eq": "eq", "==": "eq", "equalto": "eq", "ne": "ne", "!=": "ne", "in": "in"}.items():
    SANDBOX.tests[_test] = _as_test(_name)
for _functions in (SANDBOX.filters, SANDBOX.tests):
    for _name in _functions.keys() - {"default", "d", "defined", "undefined", "true", "false"}:
        _functions[_name] = _passing_null(_functions[_name])
SANDBOX.filters |= {"holds": _holds, "float": values.to_float, "int": values.to_int}
SANDBOX.tests["none"] = lambda value: isinstance(as_value(value), Null)
