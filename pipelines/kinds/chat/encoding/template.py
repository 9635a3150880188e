"""Run a model's chat template as transformers does, without transformers."""

import datetime
import functools
import json
import re
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from shardmill.pipelines.kinds.chat.messages import REASONING_KEYS, BadConversationError, Message
from shardmill.schemas.errors import TokenizerError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0"))


class _Generation(Extension):
    """`{% generation %}` only renders its body. Every template is masked in the same way, with it or not."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Jinja's would let a template give it methods, such as `__html__`, that run outside the sandbox."""

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace takes no name such as {name!r}")
        super().__setitem__(name, value)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """The same result for `message.role` and `loop.first`, whose checks would take most of the time."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
_SANDBOX.filters["tojson"] = _to_json
# The class `dict` itself has methods that would change a message.
_SANDBOX.globals |= {
    "raise_exception": _raise,
    "namespace": _Namespace,
    "dict": lambda *a, **k: dict(*a, **k),
}
del _SANDBOX.filters["random"], _SANDBOX.globals["lipsum"]  # A record must give the same text every time.


class ChatTemplate:
    def __init__(self, source: str) -> None:
        try:
            self._template, tree = _SANDBOX.from_string(source), _SANDBOX.parse(source)
        except jinja2.TemplateSyntaxError as error:
            raise TokenizerError(
                f"the chat template is not valid Jinja: {error.message}, in line {error.lineno}"
            ) from None
        self._globals = dict(self._template.globals)
        self.endings = _constants_given(tree, {"endswith"})
        """What it looks for at the end of a text, such as `/nothink`."""
        cut_at = _constants_given(tree, {"endswith", "split", "rsplit", "partition", "replace"})
        self.switches = sorted(filter(re.compile(r"\s*[^\w\s]+\w").match, cut_at), key=len, reverse=True)
        """The tags and flags that it takes out of a text, such as `</think>`."""

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        values = {**self._globals, **variables, "messages": list(map(_with_aliases, messages))}
        try:
            # `Template.render` would copy the globals twice more, which a short template notices.
            return "".join(self._template.root_render_func(self._template.new_context(values, shared=True)))
        except MemoryError:
            raise
        except Exception as error:
            raise BadConversationError(f"the chat template raised {error!s:.300}") from None


def _constants_given(tree: nodes.Template, functions: set[str]) -> tuple[str, ...]:
    """The texts that a template passes first to these methods or filters."""
    methods = ((getattr(call.node, "attr", ""), call.args) for call in tree.find_all(nodes.Call))
    filters = ((each.name, each.args) for each in tree.find_all(nodes.Filter))
    firsts = (arguments[0] for name, arguments in (*methods, *filters) if name in functions and arguments)
    return tuple(
        each.value
        for each in firsts
        if isinstance(each, nodes.Const) and isinstance(each.value, str) and each.value
    )


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> ChatTemplate:
    return ChatTemplate(source)


def default_variables(date: str) -> dict[str, Any]:
    """Those that `apply_chat_template` gives every template, with the clock stopped at `date`."""
    now = datetime.datetime.fromisoformat(date)
    return {"tools": None, "documents": None, "add_generation_prompt": False} | {
        "strftime_now": lambda format: now.strftime(format)
    }


def _with_aliases(message: Message) -> Message:
    for key in REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message
