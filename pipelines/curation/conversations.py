"""The step of --chat: from a record in any of the usual forms to one conversation.

The document that it leaves is JSON: `messages` in OpenAI's form with any `tools` and `chat_template_kwargs`,
or a plain `prompt` and `completion`. So equal conversations are equal documents, whatever form they came in.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.schemas.columns import find_path
from shardmill.schemas.conversations import REASONING_KEYS, BadConversationError, Message, content_text
from shardmill.schemas.records import EMPTY, WHOLE_RECORD, Fields, RecordStatus, Skip, TableRow

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_LISTS = ("messages", "conversations", "conversation")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_KEPT_KEYS = {"name", "tool_call_id", *REASONING_KEYS}
_READ_KEYS = {"role", "from", "content", "value", "weight", "tool_calls", "function_call"}


@dataclass(frozen=True)
class TakeConversation:
    """In place of `TakeText`."""

    column: str
    """That of the messages, if it is not `text`, the default."""
    template_words: frozenset[str]
    """A message keeps a key of its own only if the template spells it. The rest is metadata."""

    @property
    def columns(self) -> Sequence[str]:
        """A table's header is found by the first of these that it names."""
        return [*([self.column] if self.column != "text" else ["instruction", "prompt"]), WHOLE_RECORD]

    @property
    def fingerprint(self) -> str:
        return f"the conversation in {self.column}"

    def __call__(self, fields: Fields) -> Fields | Skip:
        record: Any = fields[WHOLE_RECORD]
        if isinstance(record, Skip):
            return record
        try:
            found = self._conversation(_without_nulls(record) if isinstance(record, TableRow) else record)
            if found is None:
                return _no_conversation(record, self.column)
            return {"text": json.dumps(found, ensure_ascii=False, default=str)} if found else EMPTY
        except (BadConversationError, RecursionError) as error:
            return Skip(RecordStatus.BAD_CONVERSATION, str(error), "--chat")

    def _conversation(self, record: dict[str, Any]) -> dict[str, Any] | None:
        """None for a record of no known form, and nothing for an empty one."""
        values = {str(key).strip().lower(): value for key, value in record.items() if value is not None}
        if self.column != "text":
            found = find_path(record, self.column, lambda value: value if isinstance(value, dict) else {})
            messages = None if isinstance(found, Skip) else self._messages(found[1] or [], self.column)
            if messages and messages[0]["role"] == "assistant" and values.get("prompt"):
                messages = self._prompt(values["prompt"]) + messages
        elif name := next(filter(values.get, _LISTS), None):
            messages = self._messages(values[name], name)
        elif "instruction" in values and values.keys() & {"output", "input"}:
            messages = _alpaca(values)
        elif "prompt" in values and "completion" in values:
            prompt, completion = values["prompt"], values["completion"]
            if not (isinstance(prompt, list) or isinstance(completion, list)):
                for name in filter(lambda name: _is_filled(values.get(name)), ("system", "tools")):
                    raise BadConversationError(
                        f"a plain prompt and completion are joined with no template, so its {name!r} "
                        "would be lost; make messages of them with --transform"
                    )
                pair = {"prompt": _text(prompt, "prompt"), "completion": _text(completion, "completion")}
                return pair if any(pair.values()) else {}
            messages = self._prompt(prompt) + self._messages(_as_turn(completion, "assistant"), "completion")
        else:
            messages = [] if values.keys() & _LISTS else None
        if not messages:
            return None if messages is None else {}
        for name in filter(values.get, _MEDIA):
            raise BadConversationError(f"it has {name!r}, and only text is built")
        if (system := _text(values.get("system"), "system")) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        extras = {
            "tools": _objects(values.get("tools") or [], "tools"),
            "chat_template_kwargs": _parsed(values.get("chat_template_kwargs") or {}, dict, "its settings"),
        }
        return {"messages": messages} | {name: value for name, value in extras.items() if value}

    def _prompt(self, prompt: Any) -> list[Message]:
        messages = self._messages(_as_turn(prompt, "user"), "prompt")
        return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]

    def _messages(self, value: Any, column: str) -> list[Message]:
        messages = []
        for number, given in enumerate(_objects(value, column), 1):
            try:
                messages.append(self._message({key: each for key, each in given.items() if each is not None}))
            except BadConversationError as error:
                raise BadConversationError(f"message {number} of {column!r}: {error}") from None
        return messages

    def _message(self, given: dict[str, Any]) -> Message:
        spelt = str(given.get("role", given.get("from", ""))).strip().lower()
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
            message["tool_calls"] = list(map(_tool_call, _objects(calls, "tool_calls")))
        for key in sorted(given.keys() - _READ_KEYS):
            if key in _KEPT_KEYS or key in self.template_words:
                message[key] = _text(given[key], key) if key in REASONING_KEYS else given[key]
            elif key.endswith(("_call", "_calls")) and given[key]:
                raise BadConversationError(
                    f"the template would leave out its {key!r}; give them as tool_calls"
                )
        if content is None and len(message) == 2:
            raise BadConversationError(f"it has no content, or a null one; it has {list(given)!s:.200}")
        if (weight := given.get("weight", 1)) not in (0, 1):
            raise BadConversationError(f"its weight is {weight!r:.40}, and must be 0 or 1")
        return message | {"weight": 0} if role == "assistant" and not weight else message


def _no_conversation(record: dict[str, Any], column: str) -> Skip:
    if not any(record.values()):
        return EMPTY
    forms = "'messages', 'conversations', 'instruction' with 'output', or 'prompt' with 'completion'"
    found = ", ".join(repr(str(name)[:40]) for name in list(record)[:30])
    wanted = forms if column == "text" else repr(column)
    return Skip(RecordStatus.MISSING_TEXT, f"--chat looks for {wanted}; the columns found are {found}")


def _without_nulls(value: Any) -> Any:
    """A table gives every row the keys of all rows, even in a tool call's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parsed(value: Any, kinds: Any, name: str) -> Any:
    """Tables often hold JSON as text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, kinds):
        raise BadConversationError(f"expected JSON objects in {name}, and found {value!r:.80}")
    return parsed


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    items = _parsed(value, (list, dict), repr(name))
    return [items] if isinstance(items, dict) else [_parsed(each, dict, repr(name)) for each in items]


def _text(value: Any, name: str) -> str:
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
    return _text(value, "content")


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    if "function" not in call:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: call[key] for key in call.keys() & {"id"}} | {"function": function}
    function = _parsed(call["function"], dict, "a tool call")
    if not (function.get("name") and isinstance(function["name"], str)):
        raise BadConversationError("a tool call has no name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    _parsed(arguments, dict, "a tool call's arguments")
    return call | {"type": call.get("type") or "function", "function": function | {"arguments": arguments}}


def _is_filled(value: Any) -> bool:
    return bool(value) and value == value  # pandas' empty cell is NaN.


def _as_turn(value: Any, role: str) -> Any:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _alpaca(values: dict[str, Any]) -> list[Message]:
    instruction, more, output = (_text(values.get(name), name) for name in ("instruction", "input", "output"))
    if not more and _is_filled(values.get("context")):
        raise BadConversationError("its 'context' would be left out; name that column 'input'")
    history = _parsed(values.get("history") or [], list, "'history'")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadConversationError("'history' must hold pairs of a question and its answer")
    pairs = [*history, ("\n\n".join(filter(None, (instruction, more))), output)]
    return [
        {"role": role, "content": _text(text, "history")}
        for pair in filter(any, pairs)
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def spoken_text(document: str, with_system: bool) -> str:
    """What the messages say, without the roles, keys and tools that most conversations share."""
    conversation = json.loads(document)
    if "messages" not in conversation:
        return str(conversation["prompt"] + "\n\n" + conversation["completion"])
    messages = [
        each
        for each in conversation["messages"]
        if with_system or each["role"] not in ("system", "developer")
    ]
    return "\n\n".join(text for message in messages for text in _texts(message))


def _texts(message: Message) -> Iterator[str]:
    yield next(filter(None, map(message.get, REASONING_KEYS)), "")
    yield content_text(message)
    for call in message.get("tool_calls", ()):
        arguments = _parsed(call["function"]["arguments"], dict, "")
        yield from map(str, (call["function"]["name"], *arguments.values()))
