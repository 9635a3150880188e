"""From messages as people store them to OpenAI's form."""

import json
import math
import re
from typing import Any

from shardmill.pipelines.kinds.chat.conventions import (
    ROLES,
    TEXT_PART_KEYS,
    TEXT_PART_TYPES,
    TRAINED_IF,
    UNSUPPORTED_KEYS,
)

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The names that a message's reasoning goes by. The first that it has counts."""
SPEECH_KEYS = {"content", "value", "tool_calls", "function_call"}
_KEPT_KEYS = {"name", "tool_call_id", *REASONING_KEYS}
_READ_KEYS = {"role", "from", "eot", *SPEECH_KEYS, *TRAINED_IF}
_PYTHON_MESSAGES = re.compile(
    r"\s*\[?\{'(role|from|content|value)': .*'(role|from|content|value)': ", re.DOTALL
)


def content_text(message: Message) -> str:
    """Its content is text, a list of text parts, or, beside tool calls, nothing."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class BadConversationError(ValueError):
    """Its message is the cause. It makes a bad record, and never reaches the caller."""


def read_messages(value: Any, column: str, template_words: frozenset[str], unused: set[str]) -> list[Message]:
    """`unused` gets the keys that are metadata."""
    messages = []
    for number, given in enumerate(as_objects(value, column), 1):
        try:
            filled = {key: each for key, each in given.items() if each is not None}
            messages.append(_message(filled, template_words, unused))
        except BadConversationError as error:
            raise BadConversationError(f"message {number} of {column!r}: {error}") from None
    return messages


def _message(given: dict[str, Any], template_words: frozenset[str], unused: set[str]) -> Message:
    spelt = spelt_role(given)
    if not (role := ROLES.get(spelt)):
        cause = f"its role is {spelt!r:.40}" if spelt else f"it has no role, only {list(given)!s:.200}"
        raise BadConversationError(
            f"{cause}. The roles are system, user, assistant and tool; rename others with --transform"
        )
    content, calls = _either(given, "content", "value"), _either(given, "tool_calls", "function_call")
    if spelt == "function_call":  # ShareGPT gives the call a message of its own.
        content, calls = "", content
    message: Message = {
        "role": role,
        "content": None if calls and content is None else _content(content, role),
    }
    if calls:
        if role != "assistant":
            raise BadConversationError(f"a {role} makes no tool calls")
        message["tool_calls"] = list(map(_tool_call, as_objects(calls, "tool_calls")))
    for key in sorted(given.keys() - _READ_KEYS):
        if key in _KEPT_KEYS or key in template_words:
            message[key] = as_text(given[key], key) if key in REASONING_KEYS else given[key]
        elif key.endswith(("_call", "_calls")) and given[key]:
            raise BadConversationError(f"the template would leave out its {key!r}; give them as tool_calls")
        elif key in UNSUPPORTED_KEYS and given[key]:
            raise BadConversationError(
                f"its {key!r} would be left out; convert or remove it with --transform"
            )
        if key not in template_words and key not in REASONING_KEYS:
            unused.add(f"{key} of a message")
    if content is None and len(message) == 2:
        raise BadConversationError(f"it has no content, or a null one; it has {list(given)!s:.200}")
    if given.get("eot") is False:
        raise BadConversationError(
            "its 'eot' is false, but the template ends each turn; join them with --transform"
        )
    return message if _is_trained(given, role) or role != "assistant" else message | {"weight": 0}


def _either(given: dict[str, Any], one: str, other: str) -> Any:
    if given.get(one) and given.get(other) and given[one] != given[other]:
        raise BadConversationError(f"it has both {one!r} and {other!r}; choose one with --transform")
    return given.get(one) or given.get(other) or given.get(one, given.get(other))


def _is_trained(given: dict[str, Any], role: str) -> bool:
    is_trained = True
    for key in sorted(given.keys() & TRAINED_IF.keys()):
        if given[key] not in (0, 1):
            raise BadConversationError(
                f"its {key} is {given[key]!r:.40}, and must be 0 or 1, or true or false"
            )
        # OpenAI takes a weight on any message, and applies it only to the assistant's.
        if given[key] == TRAINED_IF[key] and role != "assistant" and key != "weight":
            raise BadConversationError(
                f"its {key!r} asks to train on what the {role} says. Remove that key with --transform, and "
                "to train on every message pass --train-on all"
            )
        is_trained &= given[key] == TRAINED_IF[key]
    return is_trained


def as_json(value: Any, kinds: Any, name: str) -> Any:
    """Tables often hold JSON as text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, kinds):
        raise BadConversationError(f"expected JSON objects in {name}, and found {value!r:.80}")
    return parsed


def as_objects(value: Any, name: str) -> list[dict[str, Any]]:
    items = as_json(value, (list, dict), repr(name))
    return [items] if isinstance(items, dict) else [as_json(each, dict, repr(name)) for each in items]


def as_text(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas' empty cell
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadConversationError(f"{name!r} holds a {type(value).__name__}, not text")
    return str(value)


def _content(value: Any, role: str) -> Any:
    """Text, or OpenAI's list of text parts."""
    if isinstance(value, list) and all(isinstance(each, dict) and "type" in each for each in value):
        return [{"type": "text", "text": _part_text(part)} for part in value] or ""
    if role == "tool" and isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, "content")


def _part_text(part: dict[str, Any]) -> str:
    if part["type"] not in TEXT_PART_TYPES:
        raise BadConversationError(
            f"it has a part of type {part['type']!r:.40}, and only text parts are built. Reasoning and calls "
            "belong in reasoning_content and tool_calls, where a --transform can put them"
        )
    for key in part.keys() & TRAINED_IF.keys():
        if part[key] not in (None, TRAINED_IF[key]):
            raise BadConversationError(f"a part has its own {key!r}, and only whole messages can be masked")
    for text in map(part.get, TEXT_PART_KEYS):
        if isinstance(text, str):
            return text
    raise BadConversationError(f"a text part needs the key 'text'; this one has {list(part)!s:.200}")


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    if "function" not in call:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: call[key] for key in call.keys() & {"id"}} | {"function": function}
    function = as_json(call["function"], dict, "a tool call")
    if not (function.get("name") and isinstance(function["name"], str)):
        raise BadConversationError("a tool call has no name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    as_json(arguments, dict, "a tool call's arguments")
    if not arguments and (key := next(filter(function.get, ("args", "input")), None)):
        raise BadConversationError(f"a tool call has {key!r}; rename that to 'arguments' with --transform")
    return call | {"type": call.get("type") or "function", "function": function | {"arguments": arguments}}


def stored_messages(value: Any, only_answers: bool = False) -> Any:
    """The messages that a JSON string holds, or a list of the one message given. Anything else is unchanged.

    A completion that does not start with the assistant is text: a dialogue that the model was to write.
    """
    if isinstance(value, dict) and spelt_role(value):
        return [value]
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    if _PYTHON_MESSAGES.match(value):
        raise BadConversationError(f"expected JSON objects, and found {value!r:.80}, as Python prints them")
    try:
        messages = as_objects(value, "")
    except BadConversationError:
        return value
    if not (messages and all(each.keys() & SPEECH_KEYS for each in messages)):
        return value
    first = ROLES.get(spelt_role(messages[0]))
    return messages if first == "assistant" or (first and not only_answers) else value


def spelt_role(message: dict[str, Any]) -> str:
    return str(message.get("role", message.get("from", ""))).strip().lower()
