"""Find where a template puts each message.

The conversation is rendered a second time, with a numbered *mark* at the end of each of its texts. Without
the marks that has to be the real rendering, character for character, and then they are places in it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from shardmill.pipelines.kinds.chat.messages import REASONING_KEYS, BadConversationError, Message

CONTENT, REASONING, CALL = "content", "reasoning", "tool call"


class Mark(NamedTuple):
    message: int
    kind: str
    text: str
    """What stands before the mark."""
    places: list[int]
    """Where its text ends in the rendering. There are none if the template leaves that text out."""


class Marked(NamedTuple):
    text: str
    marks: list[Mark]
    with_marks: str


def unused_word(text: str, start: str = "Zq") -> str:
    """Letters and digits survive whatever a template does to a text, such as `tojson`."""
    word, number = f"{start}7x", 7
    while word in text:
        number = number * 10 + 7
        word = f"{start}{number}x"
    return word


def render_marked(
    render: Callable[[list[Message]], str], messages: list[Message], endings: tuple[str, ...] = ()
) -> Marked:
    """A mark goes before any white space and `endings`, so that the template still finds those."""
    text = render(messages)
    word, marks = unused_word(text), list[Mark]()

    def marked(value: str, message: int, kind: str) -> str:
        body = value.rstrip()
        if endings and body.endswith(endings):
            body = body.removesuffix(next(filter(body.endswith, endings))).rstrip()
        if not body:
            return value
        marks.append(Mark(message, kind, body, []))
        return f"{body}{word}{len(marks) - 1}{word}{value[len(body) :]}"

    with_marks = render([_marked_message(each, number, marked) for number, each in enumerate(messages)])
    pieces, place = with_marks.split(word), 0
    if "".join(pieces[::2]) != text or not len(pieces) % 2:
        raise unsure("the template's text depends on how a message ends")
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        place += len(before)
        if not (number.isdecimal() and int(number) < len(marks)):
            raise unsure("the template rewrites a message")
        marks[int(number)].places.append(place)
    return Marked(text, marks, with_marks)


def unsure(cause: str) -> BadConversationError:
    return BadConversationError(f"it cannot be masked for sure: {cause}")


def _marked_message(message: Message, number: int, marked: Callable[[str, int, str], str]) -> Message:
    copy, content = message.copy(), message.get("content")
    if isinstance(content, str):
        copy["content"] = marked(content, number, CONTENT)
    elif content:
        copy["content"] = [part | {"text": marked(part["text"], number, CONTENT)} for part in content]
    if len(message) > 2 or content is None:
        for key in filter(message.get, REASONING_KEYS):
            copy[key] = marked(message[key], number, REASONING)
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [
                _marked_call(each, lambda text: marked(text, number, CALL)) for each in calls
            ]
    return copy


def _marked_call(call: dict[str, Any], marked: Callable[[str], str]) -> dict[str, Any]:
    """Its name, and each argument that is text."""
    function = call["function"]
    name, arguments = marked(function["name"]), function["arguments"]
    if isinstance(arguments, str):
        arguments = marked(arguments)
    else:
        arguments = {key: marked(each) if isinstance(each, str) else each for key, each in arguments.items()}
    return call | {"function": function | {"name": name, "arguments": arguments}}
