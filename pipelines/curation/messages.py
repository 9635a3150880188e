"""From messages as people store them to OpenAI's form."""

import json
import math
from typing import Any

from shardmill.schemas.conversations import REASONING_KEYS, BadConversationError, Message

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_KEPT_KEYS = {"name", "tool_call_id", *REASONING_KEYS}
_SPEECH_KEYS = {"content", "value", "tool_calls", "function_call"}
_READ_KEYS = {"role", "from", "weight", *_SPEECH_KEYS}


def read_messages(value: Any, column: str, template_words: frozenset[str]) -> list[Message]:
    messages = []
    for number, given in enumerate(as_objects(value, column), 1):
        try:
            messages.append(
                _message({key: each for key, each in given.items() if each is not None}, template_words)
            )
        except BadConversationError as error:
            raise BadConversationError(f"message {number} of {column!r}: {error}") from None
    return messages


def _message(given: dict[str, Any], template_words: frozenset[str]) -> Message:
    spelt = _spelt_role(given)
    if not (role := _ROLES.get(spelt)):
        cause = f"its role is {spelt!r:.40}" if spelt else f"it has no role, only {list(given)!s:.200}"
        raise BadConversationError(
            f"{cause}. The roles are system, user, assistant and tool; rename others with --transform"
        )
    content, calls = given.get("content", given.get("value")), given.get("tool_calls")
    if spelt == "function_call":  # ShareGPT gives the call a message of its own.
        content, calls = "", content
    calls = calls or given.get("function_call")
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
    if content is None and len(message) == 2:
        raise BadConversationError(f"it has no content, or a null one; it has {list(given)!s:.200}")
    if (weight := given.get("weight", 1)) not in (0, 1):
        raise BadConversationError(f"its weight is {weight!r:.40}, and must be 0 or 1")
    return message | {"weight": 0} if role == "assistant" and not weight else message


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
        for part in value:
            if part["type"] != "text" or not isinstance(part.get("text"), str):
                raise BadConversationError(
                    f"it has a part of type {part['type']!r:.40}, and only text is built"
                )
        return [{"type": "text", "text": part["text"]} for part in value] or ""
    if role == "tool" and isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, "content")


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    if "function" not in call:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: call[key] for key in call.keys() & {"id"}} | {"function": function}
    function = as_json(call["function"], dict, "a tool call")
    if not (function.get("name") and isinstance(function["name"], str)):
        raise BadConversationError("a tool call has no name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    as_json(arguments, dict, "a tool call's arguments")
    return call | {"type": call.get("type") or "function", "function": function | {"arguments": arguments}}


def stored_messages(value: Any, only_answers: bool = False) -> Any:
    """The messages that a JSON string holds. Any other text stays as it is.

    A completion that does not start with the assistant is text: a dialogue that the model was to write.
    """
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    try:
        messages = as_objects(value, "")
    except BadConversationError:
        return value
    if not (messages and all(each.keys() & _SPEECH_KEYS for each in messages)):
        return value
    first = _ROLES.get(_spelt_role(messages[0]))
    return messages if first == "assistant" or (first and not only_answers) else value


def _spelt_role(message: dict[str, Any]) -> str:
    return str(message.get("role", message.get("from", ""))).strip().lower()
