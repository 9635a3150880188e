"""From one conversation to its text, and the spans of it that are trained."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from shardmill.pipelines.kinds.chat.encoding.format import ChatFormat
from shardmill.pipelines.kinds.chat.encoding.layout import TurnLayout
from shardmill.pipelines.kinds.chat.encoding.marks import render_marked, unsure, unused_word
from shardmill.pipelines.kinds.chat.encoding.omissions import check_omissions, require_tools
from shardmill.pipelines.kinds.chat.encoding.template import ChatTemplate, compile_template, default_variables
from shardmill.pipelines.kinds.chat.encoding.turns import CharacterRange, find_turns
from shardmill.pipelines.kinds.chat.encoding.vocabulary import Vocabulary
from shardmill.pipelines.kinds.chat.messages import BadConversationError, Message, content_text
from shardmill.pipelines.tokenizer import pattern_for
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.records import SURROGATE

# Many datasets have these in the assistant's text, and templates look for them there. They open no turn.
_REASONING_TAGS = {"<think>", "</think>"}
_EARLIER_REASONING = (
    "the chat template leaves out the reasoning of earlier turns, as when the model is served"
)
_NO_LAST_STOP = (
    "the chat template has no token after the last turn, so only earlier turns teach the model to stop"
)


class Rendered(NamedTuple):
    text: str
    trained: list[CharacterRange]
    """Empty if there is nothing to train on."""
    escape: str
    """Unless it is empty, this word stands on both sides of the id of each token that has to stay text."""
    arguments: dict[str, Any] | None
    """Those with which `apply_chat_template` gives the text. None for a plain prompt and completion."""


class _Setup(NamedTuple):
    template: ChatTemplate
    layout: TurnLayout
    variables: dict[str, Any]


class Renderer:
    def __init__(self, chat: ChatFormat, vocabulary: Vocabulary) -> None:
        self._chat, self._settings, self._vocabulary = chat, chat.settings, vocabulary
        self._setup = functools.lru_cache(maxsize=256)(self._make_setup)
        self._escaped = functools.lru_cache(maxsize=256)(self._make_escaped)
        self.remarks: set[str] = set()
        """For the summary, of the conversations so far."""

    def render(self, document: str) -> Rendered:
        """`document` is what the step of --chat leaves."""
        conversation = json.loads(document)
        setup = None if "prompt" in conversation else self._setup_for(conversation)
        if (
            setup
            and (adapted := list(map(setup.layout.adapt, conversation["messages"])))
            != conversation["messages"]
        ):
            # Joined parts and parsed arguments can spell what the record did not.
            conversation["messages"] = adapted
            document = json.dumps(conversation, ensure_ascii=False)
            if SURROGATE.search(document):
                raise BadConversationError("a tool call's arguments spell a lone surrogate, which is no text")
        conversation, escape = self._escape(conversation, document, setup.layout if setup else None)
        if setup:
            return self._render_messages(conversation, setup, escape)
        prompt, text = conversation["prompt"], conversation["prompt"] + conversation["completion"]
        if not self._chat.pair_eos:
            raise TokenizerError(
                "the tokenizer has no EOS to end a completion with; name one with --eos-token"
            )
        start = 0 if self._settings.train_on == "all" else len(prompt)
        return Rendered(text, [(start, len(text))] if text[start:].strip() else [], escape, None)

    def _render_messages(self, conversation: dict[str, Any], setup: _Setup, escape: str) -> Rendered:
        template, layout, variables = setup
        messages = conversation["messages"]
        given = conversation.get("chat_template_kwargs", {}) | {"tools": conversation.get("tools")}
        render = functools.partial(
            template.render, variables=variables | given | {"add_generation_prompt": False}
        )
        marked = render_marked(render, messages, template.endings)
        text, anchor = marked.text, self._vocabulary.anchor
        is_joined = any(isinstance(each.get("content"), list) for each in messages)
        if is_joined and len(anchor.findall(text)) != len(anchor.findall(marked.with_marks)):
            raise unsure("two parts of a message spell a special token together")
        if check_omissions(messages, marked, template.switches):
            self.remarks.add(_EARLIER_REASONING)
        if given["tools"]:
            require_tools(
                given["tools"], text, lambda tools: template.render(messages, variables | {"tools": tools})
            )
        self._check_stops(layout)
        if self._settings.train_on == "all":
            spans = [(0, len(text))] if marked.marks else []
        elif trained := self._trained(messages):
            spans = find_turns(layout, messages, marked, trained)
        else:
            spans = []
        return Rendered(
            text, spans, escape, {"conversation": messages} | self._settings.chat_template_kwargs | given
        )

    def _trained(self, messages: list[Message]) -> list[int]:
        numbers = [number for number, each in enumerate(messages) if each["role"] == "assistant"]
        numbers = numbers[-1:] if self._settings.train_on == "last" else numbers
        return [at for at in numbers if messages[at].get("weight", 1) and _says_something(messages[at])]

    def stop_ids(self) -> list[int]:
        """The tokens with which the default template ends the last turn, if it is one that can be used."""
        try:
            tokens = self._setup("default", "{}").layout.final_tokens()
        except (BadConversationError, TokenizerError):  # Plain pairs need no template.
            return []
        return [self._vocabulary.ids[token] for token in tokens if token in self._vocabulary.ids]

    def _setup_for(self, conversation: dict[str, Any]) -> _Setup:
        name = "tool_use" if "tools" in conversation and "tool_use" in self._chat.templates else "default"
        own = conversation.get("chat_template_kwargs")
        return self._setup(name, json.dumps(own) if own else "{}")

    def _make_setup(self, name: str, own_kwargs: str) -> _Setup:
        if name not in self._chat.templates:
            raise TokenizerError(
                "the tokenizer has no chat template. Use that of the model's chat or instruct version, or "
                "give a template with --chat-template FILE"
            )
        template = compile_template(self._chat.templates[name])
        variables = default_variables(self._settings.chat_date) | self._chat.named_tokens
        variables |= self._settings.chat_template_kwargs | json.loads(own_kwargs)
        return _Setup(template, TurnLayout(template, variables, self._vocabulary.anchor.pattern), variables)

    def _escape(self, conversation: Any, document: str, layout: TurnLayout | None) -> tuple[Any, str]:
        """With a stand-in for each token that a message spells, so that the template's own stand out."""
        if self._settings.special_tokens == "parse":
            return conversation, ""
        spelt, in_json = self._escaped(layout)
        if not in_json.search(document):
            return conversation, ""
        word, ids = unused_word(document, "Xj"), self._vocabulary.ids
        escaped = _map_texts(conversation, lambda text: spelt.sub(lambda m: f"{word}{ids[m[0]]}{word}", text))
        return escaped, word

    def _make_escaped(self, layout: TurnLayout | None) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """DeepSeek's headers, for one, are added tokens that its tokenizer does not call special."""
        boundaries = layout.boundary_tokens() & self._vocabulary.ids.keys() if layout else set()
        tokens = (self._vocabulary.special | boundaries) - _REASONING_TAGS
        in_json = (json.dumps(token, ensure_ascii=False)[1:-1] for token in tokens)
        return re.compile(pattern_for(tokens)), re.compile(pattern_for(in_json))

    def _check_stops(self, layout: TurnLayout) -> None:
        for token in layout.stops:
            if token not in self._vocabulary.ids:
                raise TokenizerError(
                    f"the chat template ends a turn with {token}, which is no token of this tokenizer, so a "
                    "model could not stop at it. Use the tokenizer of the model's chat version, or add the "
                    f"template's markers with tokenizer.add_tokens([{token!r}, …], special_tokens=True), "
                    "save that tokenizer, and pass its folder as --tokenizer"
                )
        if not layout.ends_last_turn:
            self.remarks.add(_NO_LAST_STOP)


def _says_something(message: Message) -> bool:
    others = message.keys() - {"role", "content", "name"}
    return bool(content_text(message).strip()) or any(map(message.get, others))


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
