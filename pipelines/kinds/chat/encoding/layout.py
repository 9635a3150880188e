"""Learn how a template lays out a turn, from what it makes of a few made-up conversations."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardmill.pipelines.kinds.chat.encoding.marks import render_marked, unsure
from shardmill.pipelines.kinds.chat.encoding.template import ChatTemplate
from shardmill.pipelines.kinds.chat.messages import BadConversationError, Message, content_text

_ARGUMENTS = {"city": "Oslo"}
_USER = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_REASONED = _ANSWER | {"reasoning_content": "Thought"}
_RESULT = {"role": "tool", "content": "Result", "name": "weather", "tool_call_id": "call00001"}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Asks.", "parameters": _SCHEMA}}
]
# What a template means as one token, even where the tokenizer has none for it.
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


def _call(arguments: object) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Opening(NamedTuple):
    header: str
    """What stands before each of the assistant's turns."""
    prompt: str
    """That, and whatever else the model is given when it is asked to answer, such as `<think>`."""


class TurnLayout:
    """Of one template with one set of variables. Each part is learnt when a conversation first needs it.

    A *unit* below is a token of the template, a word, or any other character.
    """

    def __init__(self, template: ChatTemplate, variables: dict[str, Any], tokens: str) -> None:
        """`tokens` is a pattern for the tokenizer's added tokens."""
        self._template, self._variables = template, variables
        self._token = re.compile(f"{tokens}|{_TAG}")
        self._unit = re.compile(rf"{self._token.pattern}|\w+|.", re.DOTALL)

    def adapt(self, message: Message) -> Message:
        """With its content and its calls' arguments in a form that the template takes."""
        content, calls = message["content"], message.get("tool_calls")
        if content is None and self._takes_no_content:
            message = _without_content(message)
        elif not self._takes_text:
            message = message if isinstance(content, list) else _in_parts(message)
        elif not isinstance(content, str) and not (content and message["role"] in self._roles_with_parts):
            message = message | {"content": content_text(message)}
        return message | {"tool_calls": list(map(self._adapt_call, calls))} if calls else message

    @functools.cached_property
    def after_user(self) -> Opening:
        answers = ([_ANSWER], [_ANSWER, _USER, _ANSWER], [_REASONED], [_call(_ARGUMENTS)])
        return self._opening([_USER], answers)

    @functools.cached_property
    def after_tool(self) -> Opening:
        answers = ([_ANSWER], [_ANSWER, _USER, _ANSWER], [_REASONED], [_call(_ARGUMENTS)])
        return self._opening([_USER, _call(_ARGUMENTS), _RESULT], answers)

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        """The tokens that end an answer. GLM has none of its own, and stops at the user's header."""
        middle, last = self._answer_ends
        shared = _shared(middle, last)
        has_header = any(unit.isalnum() for unit in last[len(shared) :])  # Some always ask for an answer.
        if self._tokens(shared) and not has_header:
            return (self._tokens(shared)[-1],)
        stops = tuple(dict.fromkeys(self._tokens(middle)[:1] + self._tokens(last)[:1]))
        if not stops:
            raise unsure("the template ends the assistant's turn with no token; add eos_token to it there")
        return stops

    @functools.cached_property
    def ends_last_turn(self) -> bool:
        return bool(self._tokens(self._answer_ends[1]))

    @functools.cached_property
    def call_stops(self) -> tuple[str, ...]:
        """The tokens that end a turn with tool calls."""
        last = self._after(1, [_USER, _call(_ARGUMENTS)])
        middle = self._after(1, [_USER, _call(_ARGUMENTS), _RESULT, _ANSWER])
        shared = _shared(middle, last)
        if not self.ends_last_turn:
            return (*self.stops, *self._tokens(middle[len(shared) :])[:1])
        return self.stops if set(self.stops) & set(last) else (*self.stops, *self._tokens(shared)[-1:])

    def final_tokens(self) -> list[str]:
        """Those at which generating has to stop. gpt-oss goes on after the first of `stops`."""
        with contextlib.suppress(BadConversationError):  # Not every template takes calls.
            return list(dict.fromkeys([self.stops[-1], self.call_stops[-1]]))
        return [self.stops[-1]]

    def boundary_tokens(self) -> set[str]:
        """Those that stand between the user's text and the assistant's, either way."""
        return set(self._tokens([*self._after(0, [_USER, _ANSWER, _USER, _ANSWER]), *self._answer_ends[0]]))

    @functools.cached_property
    def _answer_ends(self) -> tuple[list[str], list[str]]:
        return self._after(1, [_USER, _ANSWER, _USER, _ANSWER]), self._after(1, [_USER, _ANSWER])

    def _opening(self, before: list[Message], answers: tuple[list[Message], ...]) -> Opening:
        prompt = self._after(len(before) - 1, before, add_generation_prompt=True)
        header = functools.reduce(_shared, self._between(before, answers), prompt)
        # The header stands alone where it can, since another role may end its turn otherwise.
        closing = _shared(header, self._after(len(before) - 1, before))
        first_token = next((at for at, unit in enumerate(header) if self._token.fullmatch(unit)), 0)
        start = len(closing) if "".join(header[len(closing) :]).strip() else first_token
        if not "".join(header[start:]).strip():
            raise unsure("the template gives the assistant's turn no header")
        return Opening("".join(header[start:]), "".join(prompt[start:]))

    def _between(self, before: list[Message], answers: tuple[list[Message], ...]) -> Iterator[list[str]]:
        yield self._after(len(before) - 1, before + answers[0])
        for answer in answers[1:]:
            with contextlib.suppress(BadConversationError):  # Not every template takes every kind.
                yield self._after(len(before) - 1, before + answer)

    def _after(self, number: int, messages: list[Message], **variables: Any) -> list[str]:
        """The units that follow this message's text, up to the end of the next text."""
        has_calls = any("tool_calls" in each for each in messages)
        render = functools.partial(self._render, tools=_TOOLS if has_calls else None, **variables)
        text, marks, _ = render_marked(render, list(map(self.adapt, messages)))
        own = [mark.places[0] for mark in marks if mark.message == number and mark.places]
        if not own:
            raise unsure(f"the template leaves out what the {messages[number]['role']} says")
        later = [mark.places[0] for mark in marks if mark.message > number and mark.places]
        return self._unit.findall(text, max(own), min(later, default=len(text)))

    def _render(self, messages: list[Message], **variables: Any) -> str:
        return self._template.render(messages, self._variables | variables)

    def _try(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._render(messages, **variables)
        except BadConversationError:
            return ""

    def _tokens(self, units: list[str]) -> list[str]:
        return list(filter(self._token.fullmatch, units))

    @functools.cached_property
    def _takes_text(self) -> bool:
        """The templates of some vision models take only parts."""
        return "Question" in self._try([_USER]) or "Question" not in self._try([_in_parts(_USER)])

    @functools.cached_property
    def _takes_no_content(self) -> bool:
        call = _without_content(self.adapt(_call(_ARGUMENTS)))
        return "Oslo" in self._try([self.adapt(_USER), call], tools=_TOOLS)

    @functools.cached_property
    def _roles_with_parts(self) -> set[str]:
        system = {"role": "system", "content": "Rules"}
        endings = ([_USER], [_USER, _ANSWER], [_USER, self.adapt(_call(_ARGUMENTS)), _RESULT])
        trials = [(each[-1], self._try([*each[:-1], _in_parts(each[-1])])) for each in endings]
        trials.append((system, self._try([_in_parts(system), _USER])))
        # One that does not know them prints the list, keys and all.
        return {
            message["role"]
            for message, text in trials
            if message["content"] in text and not re.search("""["']text["']: """, text)
        }

    @functools.cached_property
    def _argument_forms(self) -> tuple[type, ...]:
        """Most templates want a dict, and would quote JSON text a second time. Some want that text."""
        of_dict, of_text = (
            self._try([_USER, _call(each)], tools=_TOOLS) for each in (_ARGUMENTS, json.dumps(_ARGUMENTS))
        )
        if of_dict == of_text:
            return dict, str
        wants_text = json.dumps(_ARGUMENTS) in of_text and (
            "Oslo" not in of_dict or str(_ARGUMENTS) in of_dict
        )
        return (str,) if wants_text else (dict,)

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        given = call["function"]["arguments"]
        if isinstance(given, self._argument_forms):
            return call
        arguments = json.loads(given) if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": content_text(message)}]}


def _without_content(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "content"}


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [
        unit
        for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    ]
