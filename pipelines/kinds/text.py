"""Plain text. A document is a column's text, and the build puts BOS and EOS around its tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from shardmill.pipelines.curation.steps import Step, TakeText
from shardmill.pipelines.kinds.base import DocumentEncoder, EncodedDocuments, Kind, SavedTokenizer
from shardmill.pipelines.tokenizer import CheckedEncoder, FrozenTokenizer, reference_ids


class Text(Kind):
    def take_step(self, text_columns: Sequence[str], filtered_by: Sequence[str]) -> Step:
        return TakeText(text_columns)

    def encoder(self, tokenizer: FrozenTokenizer, folder: str) -> DocumentEncoder:
        return _TextEncoder(CheckedEncoder(tokenizer, folder))

    def reference(self, auto_tokenizer: Any, saved: SavedTokenizer) -> Callable[[str], list[int]]:
        settings = self.settings
        eos_id = saved.identity.eos_id if settings.eos_token else auto_tokenizer.eos_token_id
        before = [auto_tokenizer.bos_token_id] if settings.bos else []
        after: list[Any] = [eos_id] if settings.eos else []

        def ids_of(text: str) -> list[int]:
            encoded = reference_ids(auto_tokenizer, settings.special_tokens == "parse", [text])
            return [*before, *encoded.ids.tolist(), *after]

        return ids_of


class _TextEncoder:
    def __init__(self, encoder: CheckedEncoder) -> None:
        self._encoder, self.sample = encoder, encoder.sample

    def encode(self, documents: Sequence[str]) -> EncodedDocuments:
        return EncodedDocuments(self._encoder.encode(documents))
