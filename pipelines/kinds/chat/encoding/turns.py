"""Find the stretches of a rendered conversation that the model must produce."""

import bisect
from collections.abc import Iterable

from shardmill.pipelines.kinds.chat.encoding.layout import TurnLayout
from shardmill.pipelines.kinds.chat.encoding.marks import CALL, CONTENT, Marked, unsure
from shardmill.pipelines.kinds.chat.messages import BadConversationError, Message

CharacterRange = tuple[int, int]
"""From one character to before another."""


def find_turns(
    layout: TurnLayout, messages: list[Message], marked: Marked, trained: Iterable[int]
) -> list[CharacterRange]:
    """Of these messages: from after each one's header through the token that ends it."""
    text, spans, earliest = marked.text, list[CharacterRange](), 0
    ends: list[list[int]] = [[] for _ in range(len(messages) + 1)]  # of each message's texts
    for mark in marked.marks:
        ends[mark.message] += mark.places[:1]  # A tool's result may repeat the name of its call.
    places = sorted((place, mark.message) for mark in marked.marks for place in mark.places)
    answered = {mark.message for mark in marked.marks if mark.kind in (CONTENT, CALL)}
    for number in trained:
        own, before = ends[number], ends[number - 1]
        if own and number not in answered:
            raise BadConversationError(f"message {number + 1} has reasoning, but no answer")
        header, prompt = (
            layout.after_tool if number and messages[number - 1]["role"] == "tool" else layout.after_user
        )
        first = min(own, default=len(text))
        if before and max(before) <= first:
            at = text.find(header, max(before), first)
        else:
            at = text.rfind(header, earliest, first) if own else text.find(header, earliest)
        if at < 0:
            raise unsure(f"message {number + 1} lacks the header {header!r}")
        start = at + len(prompt if text.startswith(prompt, at, first) else header)
        earliest, stop = _find_stop(layout, messages[number], text, max([start, *own]))
        inside = places[bisect.bisect(places, (start + 1,)) : bisect.bisect(places, (stop + 1,))]
        if earliest < 0 or any(other != number for _, other in inside) or (spans and start < spans[-1][1]):
            raise unsure(f"the template does not end message {number + 1} before the next")
        spans.append((start, stop))
    return spans


def _find_stop(layout: TurnLayout, message: Message, text: str, after: int) -> CharacterRange:
    """The first token that may end this turn. It starts at -1 if there is none."""
    first = (-1 if layout.ends_last_turn else len(text), len(text))
    for token in layout.call_stops if "tool_calls" in message else layout.stops:
        if (at := text.find(token, after, first[1])) >= 0:
            first = at, at + len(token)
    return first
