"""The tokens that a document should have, by AutoTokenizer and `apply_chat_template`."""

import datetime
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.tokenizer import ChatFormat, adds_bos, load_frozen, reference_ids
from shardmill.pipelines.tokenizer.chat.encoder import ChatEncoder
from shardmill.schemas.conversations import TRAINED
from shardmill.schemas.manifest import TOKENIZER_FOLDER
from shardmill.schemas.records import SURROGATE, Skip


class Reference:
    def __init__(self, dataset: Dataset) -> None:
        self._settings, self._identity = dataset.manifest.settings, dataset.manifest.tokenizer
        self._tokenizer = tokenizer = _load(dataset)
        self.template_words = frozenset[str]()
        if self._settings.chat:
            chat = ChatFormat.of(
                self._identity,
                tokenizer.special_tokens_map,
                adds_bos(tokenizer),
                self._settings,
                lambda file: dataset.read(file).to_pybytes(),
            )
            definition = dataset.read(self._identity.definition()).to_pybytes().decode()
            self._chat = ChatEncoder(chat, definition, lambda texts: reference_ids(tokenizer, True, texts))
            self.template_words = chat.words

    def ids(self, document: str | Skip) -> list[int]:
        """As they are stored, and with the bit `TRAINED`. None for a record that is not stored."""
        if isinstance(document, Skip) or not document:
            return []
        document, settings = SURROGATE.sub("\ufffd", document), self._settings
        ids = self._conversation_ids(document) if settings.chat else self._text_ids(document)
        return ids[: settings.max_seq_len] if settings.truncates else ids

    def _text_ids(self, text: str) -> list[int]:
        settings, tokenizer = self._settings, self._tokenizer
        ids = reference_ids(tokenizer, settings.special_tokens == "parse", [text]).ids.tolist()
        eos_id = self._identity.eos_id if settings.eos_token else tokenizer.eos_token_id
        return list([tokenizer.bos_token_id] * bool(settings.bos) + ids + [eos_id] * settings.eos)

    def _conversation_ids(self, document: str) -> list[int]:
        """The text is transformers', and the mask is found in it anew."""
        (ids,), settings = self._chat.encode([document]), self._settings
        if isinstance(ids, Skip) or ids[: settings.max_seq_len].max() < TRAINED:
            return []
        if len(ids) > settings.max_seq_len and settings.too_long == "drop":
            return []
        rendered = self._chat.renderer.render(document)
        if rendered.arguments and (text := self._apply_template(rendered.arguments)) != rendered.text:
            return list(reference_ids(self._tokenizer, True, [text]).ids.tolist())
        return list(ids.tolist())

    def _apply_template(self, arguments: dict[str, Any]) -> str:
        clock = mock.Mock(now=lambda: datetime.datetime.fromisoformat(self._settings.chat_date))
        with mock.patch("transformers.utils.chat_template_utils.datetime", clock):  # It has no other way in.
            return str(self._tokenizer.apply_chat_template(**arguments, tokenize=False))


def _load(dataset: Dataset) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with tempfile.TemporaryDirectory() as folder:
        for file in dataset.manifest.tokenizer.files:
            Path(folder, file.path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, file.path).write_bytes(dataset.read(file))
        return load_frozen(Path(folder, TOKENIZER_FOLDER))
