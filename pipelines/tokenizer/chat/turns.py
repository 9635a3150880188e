"""Find the stretches of a rendered conversation that the model must produce."""

import bisect
from collections.abc import Iterable, Iterator

from shardmill.pipelines.tokenizer.chat.layout import Layout
from shardmill.pipelines.tokenizer.chat.marks import CALL, CONTENT, REASONING, Mark, Marked, unsure
from shardmill.schemas.conversations import BadConversationError, Message

Span = tuple[int, int]
"""From one character, or token, to before another."""


def check_losses(messages: list[Message], marks: list[Mark]) -> Iterator[str]:
    """Raises if the template has left out what the conversation needs. Yields warnings of lesser losses."""
    shown = {(mark.message, mark.kind) for mark in marks if mark.places}
    for number, kind, places in marks:
        if places:
            continue
        role = messages[number]["role"]
        if kind == CALL:
            raise BadConversationError(f"the chat template leaves out a tool call of message {number + 1}")
        if kind == REASONING:  # Many drop that of earlier turns, as they do when the model is served.
            if number == len(messages) - 1 and (number, kind) not in shown:
                yield "the chat template leaves out the reasoning of the last turn"
        elif role == "system":
            yield "the chat template leaves out a system message"
        elif "tool_calls" in messages[number]:
            yield "the chat template leaves out the text beside a tool call"
        else:
            raise BadConversationError(f"the chat template leaves out message {number + 1}, the {role}'s")


def find_turns(layout: Layout, messages: list[Message], marked: Marked, trained: Iterable[int]) -> list[Span]:
    """Of these messages: from after each one's header through the token that ends it."""
    text, spans, earliest = marked.text, list[Span](), 0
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


def _find_stop(layout: Layout, message: Message, text: str, after: int) -> Span:
    """The first token that may end this turn. It starts at -1 if there is none."""
    first = (-1 if layout.ends_last_turn else len(text), len(text))
    for token in layout.call_stops if "tool_calls" in message else layout.stops:
        if (at := text.find(token, after, first[1])) >= 0:
            first = at, at + len(token)
    return first
