"""The tokens that a conversation should have, by `apply_chat_template` and AutoTokenizer."""

import datetime
import functools
from typing import Any
from unittest import mock

from shardmill.pipelines.kinds.chat.encoding.encoder import ChatEncoder
from shardmill.pipelines.kinds.chat.encoding.format import ChatFormat
from shardmill.pipelines.tokenizer import reference_ids
from shardmill.schemas.columns import TRAINED
from shardmill.schemas.records import Skip


class ChatReference:
    def __init__(self, chat: ChatFormat, definition: str, auto_tokenizer: Any) -> None:
        self._settings, self._tokenizer = chat.settings, auto_tokenizer
        self._encode = functools.partial(reference_ids, auto_tokenizer, True)
        self._encoder = ChatEncoder(chat, definition, self._encode)

    def ids_of(self, document: str) -> list[int]:
        """The text is transformers', and the mask is found in it anew."""
        (ids,), settings = self._encoder.encode_each([document]), self._settings
        if isinstance(ids, Skip) or ids[: settings.max_seq_len].max() < TRAINED:
            return []
        if len(ids) > settings.max_seq_len and settings.too_long == "drop":
            return []
        rendered = self._encoder.renderer.render(document)
        if rendered.arguments and (text := self._apply_template(rendered.arguments)) != rendered.text:
            ids = self._encode([text]).ids
        return list(ids.tolist())

    def _apply_template(self, arguments: dict[str, Any]) -> str:
        clock = mock.Mock(now=lambda: datetime.datetime.fromisoformat(self._settings.chat_date))
        with mock.patch("transformers.utils.chat_template_utils.datetime", clock):  # It has no other way in.
            return str(self._tokenizer.apply_chat_template(**arguments, tokenize=False))
