"""Jinja expressions and templates over a record's columns, run in Jinja's sandbox.

Each column that the source names, such as `meta.language`, is replaced by a variable before compiling. So the
readers know what to fetch, and a key called `items` or `title` is never taken for a method.
"""

import copy
import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, cast

import jinja2
from jinja2 import meta, nodes
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from shardmill.pipelines.curation.sandbox import NULLS_MET, SANDBOX
from shardmill.pipelines.curation.values import NULL, Null, NullError, as_value
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.records import Fields, Skip, decode

# For a column whose name is no identifier: record["Review Text"].
_RECORD = "record"
_NULL_TESTS, _NULL_FILTERS = {"none", "defined", "undefined"}, {"default", "d"}
_FUNCTIONS = {"range": jinja2.sandbox.safe_range, "namespace": jinja2.utils.Namespace}
_AS_FILTER = {"len": "length", "str": "string"}
_TYPED_LINE_BREAK = re.compile(r"(\\?)\\n")


@dataclass(frozen=True)
class Compiled:
    template: jinja2.Template
    variables: dict[str, str]
    """By column."""
    optional: set[str]
    """The columns whose absence the source itself deals with."""
    alternatives: set[str]
    """Those that stand in for each other, as in `text | default(content)`. A corpus may lack some."""
    is_condition: bool
    is_strict: bool
    """Otherwise a null in a condition takes a template to its `else`."""

    def render(self, fields: Fields) -> str | Skip:
        """A `Skip` if a value that it needs is missing, null or unreadable. Any other failure is raised."""
        nulls_met: list[Null] = []
        values: dict[str, object] = {NULLS_MET: nulls_met}
        for column, variable in self.variables.items():
            value = fields[column]
            if isinstance(value, bytes):
                value = decode(value)
            if isinstance(value, Skip):
                if value.is_error:
                    return value
                value = Null.of_column(column, value)
            values[variable] = Null.of_column(column, None) if as_value(value) is NULL else value
        try:
            text = self.template.render(values)
        except NullError as error:
            return cast(Null, error.args[0]).as_skip()
        if not nulls_met or (text and self.is_condition):
            return text
        skips = [each.as_skip() for each in nulls_met]
        lacking = (each for each in skips if each.columns_found is not None)
        return next(lacking, skips[0] if self.is_strict else text)


@functools.cache
def compile_condition(source: str) -> Compiled:
    """It renders as nothing where the expression is false."""
    try:
        parser = Parser(SANDBOX, source, state="variable")
        test = parser.parse_expression()
        if not parser.stream.eos:
            parser.fail(f"unexpected {parser.stream.current.value!r}")
        for value in _stray_values(test, is_condition=True):
            parser.fail(f"{value!r} by itself is always true; for several values use `lang in ['de', 'fr']`")
        tree = nodes.Template([nodes.If(test, [nodes.Output([nodes.TemplateData("true")])], [], [])])
        return _compile(tree, is_condition=True, is_strict=True)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"--where {source!r} is no Jinja expression: {error.message}. Write it like "
            """'score >= 3 and meta.language == "en"'"""
        ) from None


def _stray_values(node: nodes.Node, is_condition: bool) -> Iterator[Any]:
    """Constants that stand where a condition belongs, as in `lang == 'de' or 'fr'`.

    Where `and` or `or` gives a value, as in `(lang or 'en') == 'en'`, its right side may be a constant.
    """
    if isinstance(node, nodes.And | nodes.Or):
        for each in (node.left, node.right) if is_condition else (node.left,):
            value = isinstance(each, nodes.Const) and each.value
            if value and not (value is True and isinstance(node, nodes.And)):
                yield value
    else:
        is_condition = isinstance(node, nodes.Not)
    for child in node.iter_child_nodes():
        yield from _stray_values(child, is_condition)


@functools.cache
def compile_template(source: str, flag: str = "--template") -> Compiled:
    try:
        tree = SANDBOX.parse(source)
        for text in tree.find_all(nodes.TemplateData):
            text.data = _TYPED_LINE_BREAK.sub(lambda found: r"\n" if found[1] else "\n", text.data)
        return _compile(tree, is_condition=False, is_strict=flag == "--partition-by")
    except jinja2.TemplateSyntaxError as error:
        example = r"{{ title }}\n\n{{ body }}" if flag == "--template" else "{{ _corpus }}/{{ topic }}"
        raise ConfigError(
            f"{flag} {source!r:.200} is no Jinja template: {error.message}. Write it like '{example}'"
        ) from None


def _compile(tree: nodes.Template, is_condition: bool, is_strict: bool) -> Compiled:
    tree.set_lineno(1).set_environment(SANDBOX)
    # Inside an `if`, Jinja would look for a filter or a test only when a record gets there.
    for each in tree.find_all((nodes.Filter, nodes.Test)):
        kind, known = (
            ("filter", SANDBOX.filters) if isinstance(each, nodes.Filter) else ("test", SANDBOX.tests)
        )
        if each.name not in known:
            raise _refusal(f"there is no {kind} {each.name!r}")
    if any(map(tree.find, (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))):
        raise _refusal("it cannot load other templates")
    columns = _Columns(tree, is_condition, is_strict)
    tree = columns.visit(tree)
    if not columns.variables:
        raise _refusal("it names no column")
    tree.set_lineno(1).set_environment(SANDBOX)
    return Compiled(
        SANDBOX.from_string(tree, _FUNCTIONS),
        columns.variables,
        columns.optional,
        columns.alternatives,
        is_condition,
        is_strict,
    )


def _refusal(cause: str) -> jinja2.TemplateSyntaxError:
    return jinja2.TemplateSyntaxError(cause, 1)


def _filtered(value: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, name, list(arguments), [], None, None)


class _Columns(NodeTransformer):
    """Replaces columns by variables, and comparisons by those of the sandbox."""

    def __init__(self, tree: nodes.Template, is_condition: bool, is_strict: bool) -> None:
        self._is_condition, self._is_strict = is_condition, is_strict
        self._free = meta.find_undeclared_variables(tree)
        self._assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
        self.variables: dict[str, str] = {}
        self.optional: set[str] = set()
        self.alternatives: set[str] = set()

    def _column(self, node: nodes.Node | None) -> str | None:
        match node:
            case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=str(key))) if (
                name == _RECORD
            ):
                return key if _RECORD in self._free else None
            case (
                nodes.Getitem(node=parent, arg=nodes.Const(value=str(key)))
                | nodes.Getattr(node=parent, attr=key)
            ):
                return (outer := self._column(parent)) and f"{outer}.{key}"
            case nodes.Name(name=name) if name in self._free - self._assigned:
                return name
        return None

    def _columns_in(self, node: nodes.Node) -> set[str]:
        return {column for each in (node, *node.find_all(nodes.Expr)) if (column := self._column(each))}

    def _may_lack(self, node: nodes.Node | None) -> None:
        if column := self._column(node):
            self.optional.add(column)

    def _falls_back(self, first: nodes.Node | None, second: nodes.Node) -> None:
        self._may_lack(first)
        on_each_side = [self._columns_in(side) for side in (first, second) if side]
        if all(on_each_side):
            self.alternatives.update(*on_each_side)

    def _holds(self, node: nodes.Expr, expected: bool = True, guarded: Collection[str] = ()) -> nodes.Expr:
        """Whether a condition is `expected`. With each `not` moved inwards, unknown can count as false.

        Of a column that its branches use, the `guarded`, an `if` asks only whether it has a value.
        """
        match node:
            case nodes.Not():
                return self._holds(node.node, not expected, guarded)
            case nodes.And() | nodes.Or():
                join = nodes.And if isinstance(node, nodes.And) == expected else nodes.Or
                return join(*(self._holds(each, expected, guarded) for each in (node.left, node.right)))
            case nodes.Compare() if len(node.ops) > 1:
                return self._holds(_in_pairs(node), expected)
        has_default = isinstance(node, nodes.Filter) and node.name in _NULL_FILTERS
        column = self._column(cast(nodes.Filter, node).node if has_default else node)
        value = _filtered(node, "truth") if column and column not in guarded else node
        if (self._is_strict and column not in guarded) or isinstance(node, nodes.Compare | nodes.Test):
            return _filtered(self.visit(value), "holds", nodes.Const(expected))
        self._may_lack(node)  # To a template, as in {% if not title %}, a null is as good as empty.
        return cast(nodes.Expr, self.visit(value)) if expected else nodes.Not(self.visit(value))

    def visit(self, node: nodes.Node) -> Any:
        if column := self._column(node):
            if column == "null":
                raise _refusal("null is spelt none")
            variable = self.variables.setdefault(column, f"column_{len(self.variables)}")
            return nodes.Name(variable, "load")
        match node:
            case nodes.Name(name=name) if name in self._free:  # As in {% set text = text | trim %}.
                self.variables[name] = name
            case nodes.Call():
                return self._call(node)
            case nodes.Compare():
                return self.visit(_in_pairs(node) if len(node.ops) > 1 else _comparison(node))
            case nodes.Not():
                return self._holds(node)
            case nodes.Concat():
                return self.visit(_filtered(node.nodes[0], "concatenated", *node.nodes[1:]))
            case nodes.If() | nodes.CondExpr():
                test, node.test = cast(nodes.Expr, node.test), nodes.Const(None)
                guarded = () if self._is_condition else self._columns_in(node)
                self.generic_visit(node)
                node.test = self._holds(test, guarded=guarded)
                return node
            case nodes.Test(name=name) if name in _NULL_TESTS:
                self._may_lack(node.node)
            case nodes.Filter(name=name) if name in _NULL_FILTERS:
                self._falls_back(node.node, next(iter(node.args), nodes.Const("")))
            case nodes.Or():
                self._falls_back(node.left, node.right)
        return self.generic_visit(node)

    def _call(self, call: nodes.Call) -> nodes.Node:
        """What is called is no column."""
        function, call.node = call.node, nodes.Const(None)
        if isinstance(function, nodes.Getattr):
            function.node = self.visit(function.node)
        elif not isinstance(function, nodes.Name):
            function = self.visit(function)
        elif function.name in self._free - _FUNCTIONS.keys():
            as_filter = _AS_FILTER.get(function.name, function.name)
            remedy = f"; it is a filter, as in `text | {as_filter}`" if as_filter in SANDBOX.filters else ""
            raise _refusal(f"there is no function {function.name}(){remedy}")
        self.generic_visit(call)
        call.node = function
        return call


def _in_pairs(chain: nodes.Compare) -> nodes.Expr:
    """`1 < score < 3` as two comparisons."""
    lefts = [chain.expr, *(copy.deepcopy(each.expr, {id(SANDBOX): SANDBOX}) for each in chain.ops)]
    pairs: list[nodes.Expr] = [
        nodes.Compare(left, [each]) for left, each in zip(lefts, chain.ops, strict=False)
    ]
    return functools.reduce(nodes.And, pairs)


def _comparison(pair: nodes.Compare) -> nodes.Expr:
    (right,) = pair.ops
    for one, other in ((pair.expr, right.expr), (right.expr, pair.expr)):
        if right.op in ("eq", "ne") and isinstance(other, nodes.Const) and other.value is None:
            is_null = nodes.Test(one, "none", [], [], None, None)
            return is_null if right.op == "eq" else nodes.Not(is_null)
    return _filtered(pair.expr, "compare", nodes.Const(right.op), right.expr)
