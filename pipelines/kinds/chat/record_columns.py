"""A chat record's columns, and whether any that has a meaning would be lost."""

import json
from collections.abc import Iterator
from typing import Any

from shardmill.pipelines.kinds.chat.conventions import KNOWN_COLUMNS, MEANING_OF, ROLES, Meaning
from shardmill.pipelines.kinds.chat.messages import (
    SPEECH_KEYS,
    BadConversationError,
    spelt_role,
    stored_messages,
)
from shardmill.schemas.records import JsonObject, TableRow

_FALSE = ("false", "0", "0.0")
_ANSWERS = (Meaning.ANSWER, Meaning.CHOICE, Meaning.REFERENCE)


class RecordColumns:
    """Those that have not been used yet, by their names in lower case."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._values = {str(name).strip().lower(): value for name, value in record.items()}
        self._taken: set[Meaning] = set()
        if isinstance(request := self._values.get("input"), dict) and "messages" in request:
            self._values |= self._values.pop("input")  # OpenAI's preference data

    def names_any(self, meaning: Meaning, but_not_null: bool = False) -> bool:
        values = self._values
        return any(
            name in values and not (but_not_null and values[name] is None) for name in KNOWN_COLUMNS[meaning]
        )

    def has(self, *meanings: Meaning) -> bool:
        return any(is_filled(self._values.get(name)) for each in meanings for name in KNOWN_COLUMNS[each])

    def has_column(self, name: str) -> bool:
        return is_filled(self._values.get(name))

    def has_plain_prompt(self) -> bool:
        return (prompt := self._values.get("prompt")) is not None and not isinstance(
            stored_messages(prompt), list
        )

    def has_prompt_messages(self) -> bool:
        prompt = stored_messages(self._values.get("prompt"))
        return isinstance(prompt, list) and any(isinstance(each, dict) for each in prompt)

    def has_verdict(self) -> bool:
        """Whether it is true or false, as in KTO. A number under such a name may well be a class."""
        values = map(self._values.get, KNOWN_COLUMNS[Meaning.VERDICT])
        return any(str(value).strip().lower() in ("true", "false") for value in values)

    def take(self, meaning: Meaning, first: str | None = None) -> tuple[str, Any]:
        """The first that is filled, or else one that is there. Its value is None if there is none."""
        self._taken.add(meaning)
        names = sorted(
            filter(self._values.__contains__, KNOWN_COLUMNS[meaning]), key=lambda name: name != first
        )
        name = next((name for name in names if is_filled(self._values[name])), None)
        name = name or next((name for name in names if self._values[name] is not None), None)
        return name or next(iter(names), ""), self._values.pop(name or "", None)

    def pop(self, name: str) -> Any:
        return self._values.pop(name, None)

    def unused(self) -> set[str]:
        return {name for name, value in self._values.items() if is_filled(value)}

    def refuse_lost(self, conversation: dict[str, Any], is_named: bool, filtered_by: frozenset[str]) -> None:
        """`is_named` says that the user chose the column of the messages, or of the answer."""
        for name in filter(self._values.__contains__, MEANING_OF):
            meaning, value = MEANING_OF[name], self._values[name]
            if meaning == Meaning.VERDICT:
                if name not in filtered_by and str(value).strip().lower() in _FALSE:
                    raise _bad_answer(name, value)
            elif value and is_filled(value):
                if is_named and meaning in _ANSWERS and not _is_answered(conversation):
                    raise BadConversationError(
                        f"the named column ends without an answer, and its {name!r} would be left out.\n"
                        f"To train on it, put this before any other: --text-column {name}"
                    )
                if not (is_named and self._is_passed_over(meaning, value)):
                    _require_needless(name, value, conversation)

    def refuse_unnamed_answer(self) -> None:
        """For a record of no other form."""
        if name := next(
            filter(self.has_column, KNOWN_COLUMNS[Meaning.CHOICE] + KNOWN_COLUMNS[Meaning.REFERENCE]), None
        ):
            raise BadConversationError(
                f"its only answer is in {name!r}, which is not read unless it is named.\n"
                f"To train on it: --text-column {name}"
            )

    def _is_passed_over(self, meaning: Meaning, value: Any) -> bool:
        """Whether it is only another version of what the named column holds."""
        if meaning == Meaning.CONVERSATION:
            messages = stored_messages(value)
            last = messages[-1] if isinstance(messages, list) else None
            return isinstance(last, dict) and ROLES.get(spelt_role(last)) == "assistant"
        return meaning in _ANSWERS or (meaning == Meaning.QUESTION and meaning not in self._taken)


def _is_answered(conversation: dict[str, Any]) -> bool:
    return "messages" not in conversation or conversation["messages"][-1]["role"] == "assistant"


def _bad_answer(name: str, value: Any) -> BadConversationError:
    good = f"{name} | default(true)"  # Other files of the corpus may have no such column.
    if isinstance(value, str):
        good += " | float > 0" if value.strip().startswith("0") else ' | lower == "true"'
    return BadConversationError(
        f"its {name!r} is {value!r}, which marks an answer as bad.\n"
        f"To train only on the good ones: --where '{good}'\n"
        f"To train on the others too: --where '{name} is defined or {name} is undefined'"
    )


def _require_needless(name: str, value: Any, conversation: dict[str, Any]) -> None:
    meaning, messages = MEANING_OF[name], conversation.get("messages")
    if meaning == Meaning.MEDIA:
        raise BadConversationError(f"it has {name!r}, and only text is built")
    said, value = messages or list(conversation.values()), stored_messages(value)
    if meaning in _ANSWERS:
        # A question may well spell its answer, among others.
        if _is_answered(conversation) and (
            meaning == Meaning.REFERENCE or _says(said if isinstance(value, list) else said[-1], value)
        ):
            return
    elif meaning != Meaning.UNSUPPORTED and _says(said, value):
        return  # Many datasets give the question twice.
    if meaning in (*_ANSWERS, Meaning.CONVERSATION):
        raise BadConversationError(
            f"its {name!r} would be left out.\nTo train on it: --text-column {name}\n"
            "To leave it out, name the column that you do want with --text-column"
        )
    if not messages:
        raise BadConversationError(
            f"a plain prompt and completion are joined with no template, so its {name!r} would be lost; "
            "make messages of them with --transform"
        )
    cause = f"its {name!r} would be left out; put it into the messages with --transform, or remove it there"
    if meaning == Meaning.QUESTION:
        cause += ". If a column of messages is whole without it, name that column with --text-column"
    raise BadConversationError(cause)


def _says(said: Any, value: Any) -> bool:
    """Whether every text of `value` is in `said`, however it is spaced."""
    whole = " ".join(" ".join(_texts(said)).split())
    return all(" ".join(text.split()) in whole for text in _texts(value))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and spelt_role(value):
        value = [each for key, each in value.items() if key in SPEECH_KEYS]
    elif isinstance(value, dict):
        value = [each for key, each in value.items() if key != "type"]
    if isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif value is not None:
        yield value if isinstance(value, str) else json.dumps(value, default=str)


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return value not in (None, [], {}) and value == value  # pandas' empty cell is NaN.


def without_padding(record: dict[str, Any]) -> dict[str, Any]:
    """A table gives every row the keys of all rows, as nulls, even in a tool call's arguments.

    JSON that was exported from one shows it by its messages, which all have the same keys.
    """
    if isinstance(record, TableRow) or any(map(_are_padded, record.values())):
        return {name: _without_nulls(value) for name, value in record.items()}
    return record


def _are_padded(messages: Any) -> bool:
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        return False
    has_null = any(None in each.values() for each in messages if spelt_role(each))
    return has_null and all(each.keys() == messages[0].keys() for each in messages)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict) and not isinstance(value, JsonObject):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
