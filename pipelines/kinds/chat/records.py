"""The step of --chat: from a record in any of the usual forms to one conversation, or to a bad record.

The document that it leaves is JSON: `messages` in OpenAI's form with any `tools` and `chat_template_kwargs`,
or a plain `prompt` and `completion`. So equal conversations are equal documents, whatever form they came in.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, cast

from shardmill.pipelines.kinds.chat.conventions import KNOWN_COLUMNS, Meaning
from shardmill.pipelines.kinds.chat.messages import (
    BadConversationError,
    Message,
    as_json,
    as_objects,
    as_text,
    content_text,
    read_messages,
    stored_messages,
)
from shardmill.pipelines.kinds.chat.record_columns import RecordColumns, is_filled, without_padding
from shardmill.pipelines.sources.selection.wanted import flag
from shardmill.schemas.fields import find_path, is_missing, lacking, parts_of
from shardmill.schemas.records import EMPTY, WHOLE_RECORD, Fields, RecordStatus, Skip

# As in TRL, these follow a `prompt` that is plain text with no template between.
_COMPLETIONS = ("completion", "chosen", "rejected")


@dataclasses.dataclass(frozen=True)
class TakeConversation:
    """In place of `TakeText`. Beside `text`, it leaves the names that it has not used, as `unused`."""

    column: str
    """That of the messages or of the answer, if it is not `text`, the default."""
    template_words: frozenset[str]
    """A message keeps a key of its own only if the template spells it. The rest is metadata."""
    fallbacks: Sequence[str] = ()
    """The columns to try in turn where `column` is not filled."""
    filtered_by: frozenset[str] = frozenset()
    """The columns that --where names, in lower case."""

    @property
    def columns(self) -> Sequence[str]:
        """A table's header is found by the first of these that it names."""
        first = [self.column] if self.column != "text" else [*KNOWN_COLUMNS[Meaning.QUESTION], "input"]
        return [*first, *self.fallbacks, WHOLE_RECORD]

    @property
    def fingerprint(self) -> str:
        return f"the conversation in {[self.column, *self.fallbacks]}"

    def __call__(self, fields: Fields) -> Fields | Skip:
        record: Any = fields[WHOLE_RECORD]
        if isinstance(record, Skip):
            return record
        filled = (name for name in (self.column, *self.fallbacks) if _has_value(fields.get(name)))
        column = next(filled, self.column)
        named = None if column == "text" else column
        try:
            reading = _Reading(without_padding(record), self.template_words)
            found = reading.conversation(named)
            if found is None:
                if not named:
                    reading.columns.refuse_unnamed_answer()
                return _no_conversation(record, [self.column, *self.fallbacks])
            if not found:
                return EMPTY
            reading.columns.refuse_lost(found, bool(named), self.filtered_by)
            text = json.dumps(found, ensure_ascii=False, default=str)
        except (BadConversationError, RecursionError) as error:
            return Skip(RecordStatus.BAD_CONVERSATION, str(error), "--chat")
        return {"text": text, "unused": reading.unused_keys | reading.columns.unused() - self.filtered_by}


class _Reading:
    """Of one record. Each column is taken out of `columns` as it is used."""

    def __init__(self, record: dict[str, Any], template_words: frozenset[str]) -> None:
        self._record, self._template_words = record, template_words
        self.columns, self.unused_keys = RecordColumns(record), set[str]()

    def conversation(self, named: str | None) -> dict[str, Any] | None:
        """None for a record of no known form, and nothing for an empty one."""
        columns = self.columns
        if named:
            if isinstance(found := find_path(self._record, named, parts_of), Skip):
                return None
            name, value = named.strip().lower(), cast(Any, found[1])
            columns.pop(name)
            if value in (None, ""):
                return {}
        elif columns.has(Meaning.CONVERSATION):
            name, value = columns.take(Meaning.CONVERSATION)
        elif columns.names_any(Meaning.ANSWER) and (
            columns.has(Meaning.QUESTION, Meaning.INPUT) or columns.has_plain_prompt()
        ):
            is_alpaca = columns.has_column("instruction")
            name, value = columns.take(Meaning.ANSWER, first="output" if is_alpaca else "completion")
        else:
            return {} if columns.names_any(Meaning.CONVERSATION, but_not_null=True) else None

        if name not in KNOWN_COLUMNS[Meaning.CONVERSATION]:
            value = stored_messages(value, only_answers=not named)
            if name in _COMPLETIONS and not isinstance(value, list) and columns.has_plain_prompt():
                pair = {
                    "prompt": as_text(columns.pop("prompt"), "prompt"),
                    "completion": as_text(value, name),
                }
                return pair if any(pair.values()) else {}
            value = _as_answer(value, name)
        if not (messages := self._messages(value, name)):
            return {}
        messages = self._with_question(messages, name, is_named=bool(named))
        if messages[-1]["role"] != "assistant" and columns.has(Meaning.ANSWER):
            name, value = columns.take(Meaning.ANSWER)
            answer = _as_answer(stored_messages(value, only_answers=True), name)
            messages = _joined(messages, self._messages(answer, name), "messages", name)
        if columns.has_verdict():
            asked = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
            messages = _untrained(messages[:asked]) + messages[asked:]
        return {"messages": self._with_system(messages)} | self._extras()

    def _with_question(self, messages: list[Message], name: str, is_named: bool) -> list[Message]:
        columns = self.columns
        opener = next((each["role"] for each in messages if each["role"] != "system"), "")
        is_whole = name in KNOWN_COLUMNS[Meaning.CONVERSATION] and not is_named
        if (
            opener == "user"
            and not columns.has_prompt_messages()
            and name not in KNOWN_COLUMNS[Meaning.ANSWER]
        ):
            return messages
        if columns.has(Meaning.QUESTION, Meaning.INPUT):
            source, question = self._question(prefers_prompt=name != "output")
        elif columns.has(Meaning.CONVERSATION) and is_named:
            source, given = columns.take(Meaning.CONVERSATION)
            question = _untrained(self._messages(given, source))
            if question and question[-1]["role"] == "assistant":
                raise BadConversationError(
                    f"its {source!r} ends with an answer too; choose one with --transform"
                )
        else:
            source, question = "", []
        messages = _joined(question, messages, source, name)
        is_unasked = all(each["role"] == "assistant" for each in messages) and not columns.has(Meaning.SYSTEM)
        if is_unasked and not is_whole and any(map(content_text, messages)):
            raise BadConversationError(
                f"{name!r} has no user message, and there is no 'prompt' to go in front; "
                "join the question and the answer with --transform"
            )
        return messages

    def _question(self, prefers_prompt: bool) -> tuple[str, list[Message]]:
        """Its column, and the messages before the answer."""
        columns = self.columns
        meaning = Meaning.QUESTION if columns.has(Meaning.QUESTION) else Meaning.INPUT
        name, value = columns.take(meaning, first="prompt" if prefers_prompt else None)
        if name in ("prompt", "input") and isinstance(value := stored_messages(value), list):
            return name, _untrained(self._messages(value, name))
        texts = [as_text(value, name)]
        if meaning == Meaning.QUESTION and name != "prompt":
            more, value = columns.take(Meaning.INPUT)
            texts.append(as_text(value, more))
        history = as_json(columns.take(Meaning.HISTORY)[1] or [], list, "'history'")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadConversationError("'history' must hold pairs of a question and its answer")
        earlier = [
            {"role": role, "content": as_text(text, "history")}
            for pair in filter(any, history)
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        return name, [*earlier, {"role": "user", "content": "\n\n".join(filter(None, texts))}]

    def _with_system(self, messages: list[Message]) -> list[Message]:
        own = messages[: messages[0]["role"] == "system"]
        if any(map(content_text, own)):
            return messages
        name, value = self.columns.take(Meaning.SYSTEM)
        if not (system := as_text(value, name)):
            return messages
        return [next(iter(own), {"role": "system"}) | {"content": system}, *messages[len(own) :]]

    def _extras(self) -> dict[str, Any]:
        name, value = self.columns.take(Meaning.TOOLS)
        tools = as_objects(value, name) if is_filled(value) else []
        if name == "functions":
            tools = [each if "function" in each else {"type": "function", "function": each} for each in tools]
        settings = as_json(self.columns.pop("chat_template_kwargs") or {}, dict, "its settings")
        if is_filled(thinks := self.columns.pop("enable_thinking")):
            if not isinstance(thinks, bool):
                raise BadConversationError(
                    f"its 'enable_thinking' is {thinks!r:.40}, and must be true or false"
                )
            settings = {"enable_thinking": thinks} | settings
        return {name: each for name, each in (("tools", tools), ("chat_template_kwargs", settings)) if each}

    def _messages(self, value: Any, column: str) -> list[Message]:
        return read_messages(value, column, self._template_words, self.unused_keys)


def _joined(question: list[Message], rest: list[Message], source: str, name: str) -> list[Message]:
    """The messages of the columns `source` and `name`. What the second repeats of the first comes once."""
    if not question:
        return rest
    systems = [*question[: question[0]["role"] == "system"], *rest[: rest[0]["role"] == "system"]]
    question, rest = (each[each[0]["role"] == "system" :] for each in (question, rest))
    if len(set(map(_said, systems))) > 1:
        raise BadConversationError(f"its {source!r} has another system text; choose one with --transform")
    is_asked_again = bool(rest) and rest[0]["role"] == "user"
    # A completion may be a dialogue that goes on, in which the user says the same again.
    searched = rest if is_asked_again or name not in KNOWN_COLUMNS[Meaning.ANSWER] else []
    if set(map(_said, question)) <= set(map(_said, systems + searched)):
        question = []
    elif is_asked_again and question[-1]["role"] != "assistant":
        raise BadConversationError(
            f"its {source!r} has messages that {name!r} lacks; join the two with --transform"
        )
    return systems[-1:] + question + rest


def _said(message: Message) -> tuple[bool, str]:
    return message["role"] == "assistant", content_text(message).strip()


def _untrained(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def _as_answer(value: Any, name: str) -> Any:
    return value if isinstance(value, list) else [{"role": "assistant", "content": as_text(value, name)}]


def _no_conversation(record: dict[str, Any], columns: list[str]) -> Skip:
    if not any(record.values()):
        return EMPTY
    if columns == ["text"]:
        wanted = "'messages', 'conversations', 'instruction' with 'output', or 'prompt' with 'completion'"
        given = ""
    else:
        wanted = " or ".join(map(repr, columns))
        given = "".join(f"{flag('text-column', name)} " for name in columns)
    skip = lacking(f"--chat looks for {wanted}", record)
    texts = [name for name in skip.columns_found or () if isinstance(record.get(name), str | list | dict)]
    remedies = [
        f"If the messages, or the answers, are in {name!r}: {given}{flag('text-column', name)}"
        for name in sorted(texts, key=lambda name: -len(str(record[name])))[:3]
    ]
    remedies.append("For another layout, write a --transform that returns the messages")
    return dataclasses.replace(skip, remedy="\n".join(remedies))


def _has_value(field: object) -> bool:
    return bool(field) and not is_missing(field)
