"""What a conversation needs to know of a tokenizer's added tokens."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from shardmill.pipelines.kinds.chat.messages import BadConversationError
from shardmill.pipelines.tokenizer import Ids, TokenizersEngine, pattern_for


class Vocabulary:
    def __init__(self, definition: str) -> None:
        """`definition` is the text of tokenizer.json."""
        self._definition, values = definition, json.loads(definition)
        added, model = values["added_tokens"], values["model"]
        self.ids: dict[str, int] = {each["content"]: each["id"] for each in added if each["content"].strip()}
        self.special = {each["content"] for each in added if each["special"]} & self.ids.keys()
        # The unknown token also comes from text that does not spell it.
        self._anchors = {
            token: id_
            for token, id_ in self.ids.items()
            if token != model.get("unk_token") and id_ != model.get("unk_id")
        }
        self.anchor = re.compile(pattern_for(self._anchors))
        """The tokens that are one id wherever they are spelt, so that they tie a text to its ids."""
        self._is_anchor = np.zeros(max(self.ids.values(), default=0) + 2, bool)
        self._is_anchor[list(self._anchors.values())] = True

    def find_anchors(self, ids: Ids) -> Any:
        return np.flatnonzero(self._is_anchor.take(ids, mode="clip"))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._decoder.decode(ids, skip_special_tokens=False))

    def as_text(self, token: str, newline: list[int]) -> list[int]:
        """The ids of a token's spelling, in the middle of a text. `newline` are those of a line break."""
        after_newline, alone = (
            each.tolist() for each in self._plain.encode([f"\n{token}", token]).documents()
        )
        ids: list[int] = after_newline[len(newline) :] if after_newline[: len(newline)] == newline else alone
        if self.ids[token] in ids:
            raise BadConversationError(
                f"a message spells {token!r}, which this tokenizer cannot encode as ordinary text"
            )
        return ids

    @functools.cached_property
    def _decoder(self) -> Any:
        tokenizer: Any = tokenizers.Tokenizer.from_str(self._definition)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    @functools.cached_property
    def _plain(self) -> Any:
        values = json.loads(self._definition) | {"added_tokens": [], "post_processor": None}
        return TokenizersEngine(json.dumps(values), True)
