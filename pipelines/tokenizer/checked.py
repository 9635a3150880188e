"""Encode a task's texts, and keep watch on a sample of them."""

import threading
from collections.abc import Sequence
from typing import cast

import numpy as np

from shardmill.pipelines.tokenizer.encoded import Encoded
from shardmill.pipelines.tokenizer.encoder import Encoder
from shardmill.pipelines.tokenizer.environment import load_encoder
from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer
from shardmill.pipelines.tokenizer.special_tokens import SpecialTokenSample
from shardmill.schemas.errors import TokenizerError

# `tokenizers` is about 70 times slower, so it sees one text in every few batches, and only its start.
_BATCHES_PER_CHECK = 2
_CHECKED_CHARACTERS = 4096


# Tasks share an engine: it is slow to load, and gigatoken speeds up as it learns the words. Threads do not.
_loaded = threading.local()


def _encoder_for(tokenizer: FrozenTokenizer, dataset: str) -> Encoder:
    if getattr(_loaded, "tokenizer", None) != tokenizer:
        _loaded.encoder, _loaded.tokenizer = load_encoder(tokenizer, dataset), tokenizer
    return cast(Encoder, _loaded.encoder)


def warm_up(tokenizer: FrozenTokenizer, dataset: str) -> None:
    """Load the engine, and what it imports on its first text."""
    if tokenizer.engine.name != "none":
        _encoder_for(tokenizer, dataset).encode(["\u4e2d"])


def unload() -> None:
    """Give this thread's engine's memory back."""
    vars(_loaded).clear()


class CheckedEncoder:
    def __init__(self, tokenizer: FrozenTokenizer, dataset: str) -> None:
        self._encoder = _encoder_for(tokenizer, dataset)
        self._special_tokens = tokenizer.special_tokens
        self._batches = 0
        self.sample = SpecialTokenSample()

    def encode(self, texts: Sequence[str]) -> Encoded:
        if not texts:
            return Encoded.join([])
        encoded = self._encoder.encode(texts)
        if self._encoder.fast and self._batches % _BATCHES_PER_CHECK == 0:
            _compare_one(self._encoder, texts, encoded)
        self._batches += 1
        self.sample.add_batch(texts, self._special_tokens)
        return encoded


def _compare_one(encoder: Encoder, texts: Sequence[str], encoded: Encoded) -> None:
    # Differences are likelier outside ASCII.
    index = next((index for index, text in enumerate(texts) if not text.isascii()), len(texts) // 2)
    text = texts[index][:_CHECKED_CHARACTERS]
    if text == texts[index]:
        start = encoded.lengths[:index].sum()
        ids = encoded.ids[start : start + encoded.lengths[index]]
    else:
        ids = encoder.encode([text]).ids
    if not np.array_equal(ids, encoder.general.encode([text]).ids):
        raise TokenizerError(
            f"gigatoken and tokenizers give different ids for the document that starts {text[:80]!a}; "
            "build with --engine tokenizers"
        )
