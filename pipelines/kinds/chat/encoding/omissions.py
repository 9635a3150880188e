"""Notice what a chat template leaves out of a conversation, wherever it cuts."""

import bisect
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from shardmill.pipelines.kinds.chat.encoding.marks import CALL, CONTENT, REASONING, Mark, Marked
from shardmill.pipelines.kinds.chat.messages import BadConversationError, Message

_REMEDY = "Pass a template that shows it, with --chat-template FILE, or change the records with --transform"
# The generation prompt often has the opening tag, so a first block may lack it.
_INLINE_REASONING = re.compile(r"(?:<think>|\A(?:(?!<think>).)*?(?=</think>)).*?</think>", re.DOTALL)
_WORD = re.compile(r"\w+")


def check_omissions(messages: list[Message], marked: Marked, switches: Sequence[str]) -> bool:
    """Raises for any text that is not there whole, but for the reasoning of turns that have been answered.

    Many templates drop that, as they do when the model is served. The result says whether this one has.
    """
    rendering, has_dropped_reasoning = _Rendering(marked, switches), False
    missing = [mark for mark in marked.marks if not rendering.shows(mark, mark.text)]
    shown = {mark[:3] for mark in marked.marks if mark.places} if missing else set()
    for mark in missing:
        message = messages[mark.message]
        if mark.kind == REASONING and not mark.places and mark[:3] in shown:
            continue  # A message may have the same reasoning under two names.
        is_reasoning = mark.kind == REASONING or (
            (mark.kind, message["role"]) == (CONTENT, "assistant")
            and rendering.shows(mark, _INLINE_REASONING.sub(" ", mark.text))
        )
        if not (is_reasoning and any(each["role"] != "tool" for each in messages[mark.message + 1 :])):
            raise BadConversationError(
                f"the chat template leaves out {_describe(mark, message, is_reasoning)}. {_REMEDY}"
            )
        has_dropped_reasoning = True
    return has_dropped_reasoning


def require_tools(tools: list[Any], text: str, render: Callable[[list[Any]], str]) -> None:
    """`text` is what `render` gives for them. Messages may name a tool too, so each is renamed."""
    renamed = [_renamed(tool, f"Zq{number}x") for number, tool in enumerate(tools)]
    other = render(renamed)
    for number, (tool, changed) in enumerate(zip(tools, renamed, strict=True)):
        if changed != tool and other.count(f"Zq{number}x") <= text.count(f"Zq{number}x"):
            raise BadConversationError(
                f"the chat template leaves out tool {number + 1} of its 'tools'. {_REMEDY}"
            )


def _renamed(tool: dict[str, Any], ending: str) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _renamed(tool["function"], ending)}
    return tool | {"name": f"{tool['name']}{ending}"} if "name" in tool else tool


class _Rendering:
    def __init__(self, marked: Marked, switches: Sequence[str]) -> None:
        self._text, self._marks, self._switches = marked.text, marked.marks, switches

    def shows(self, mark: Mark, said: str) -> bool:
        """Whether `said` leads up to the mark. A template may escape or respace it, but keeps its words."""
        if any(self._text.endswith(said.lstrip(), 0, place) for place in mark.places):
            return True
        for switch in self._switches:
            said = said.replace(switch, " ")
        words = _WORD.findall(said)
        return any(_has_words(self._text, words, self._start(mark, place), place) for place in mark.places)

    def _start(self, mark: Mark, place: int) -> int:
        """Where the last text of another message ends."""
        before = range(bisect.bisect_left(self._ends, (place,)) - 1, -1, -1)
        return next((self._ends[at][0] for at in before if self._ends[at][1] != mark.message), 0)

    @functools.cached_property
    def _ends(self) -> list[tuple[int, int]]:
        return sorted((place, mark.message) for mark in self._marks for place in mark.places)


def _has_words(text: str, words: list[str], start: int, stop: int) -> bool:
    for word in words:
        for form in (word, json.dumps(word)[1:-1]):
            if (at := text.find(form, start, stop)) >= 0:
                start = at + len(form)
                break
        else:
            return False
    return True


def _describe(mark: Mark, message: Message, is_reasoning: bool) -> str:
    number = f"message {mark.message + 1}"
    if is_reasoning:
        return f"the reasoning of {number}"
    if mark.kind == CALL:
        return f"a tool call of {number}"
    if mark.places:
        return f"a part of {number}"
    return (
        f"the text beside the tool call of {number}"
        if "tool_calls" in message
        else f"{number}, the {message['role']}'s"
    )
