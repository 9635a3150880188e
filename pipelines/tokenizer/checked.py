"""Encode a task's texts, and keep watch on a sample of them."""

import functools
from pathlib import Path

import numpy as np

from shardmill.pipelines.tokenizer.engines import ENGINES, Encoded, Engine, EngineName, GigatokenEngine
from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.manifest import TOKENIZER_FOLDER

# The reference is about 70 times slower, so it sees one text in every few batches, and only its start.
_BATCHES_PER_CHECK = 8
_CHECKED_CHARACTERS = 4096
_SEARCHED_PER_BATCH = 8


@functools.lru_cache(maxsize=1)
def _load(engine: EngineName, path: Path, parse_special: bool, fingerprint: str) -> Engine:
    """Tasks share an engine: it is slow to load, and gigatoken speeds up as it learns the words."""
    return ENGINES[engine](path.read_text("utf-8"), parse_special)


class CheckedEncoder:
    def __init__(self, tokenizer: FrozenTokenizer, dataset: Path) -> None:
        self._engine = _load(
            tokenizer.engine,
            dataset / TOKENIZER_FOLDER / "tokenizer.json",
            tokenizer.parse_special,
            tokenizer.identity.fingerprint,
        )
        self._special_tokens = () if tokenizer.parse_special else tokenizer.special_tokens
        self._batches = 0
        self.sampled = 0
        self.spelling_special = 0
        """How many of the `sampled` texts spell a special token that is being read as text."""

    def encode(self, texts: list[str]) -> Encoded:
        if not texts:
            return Encoded.join([])
        encoded = self._engine.encode(texts)
        if isinstance(self._engine, GigatokenEngine) and self._batches % _BATCHES_PER_CHECK == 0:
            _compare_one(self._engine, texts, encoded)
        self._batches += 1
        for text in texts[:: -(-len(texts) // _SEARCHED_PER_BATCH)]:
            start = text[:_CHECKED_CHARACTERS]
            self.sampled += 1
            self.spelling_special += any(token in start for token in self._special_tokens)
        return encoded


def _compare_one(engine: GigatokenEngine, texts: list[str], encoded: Encoded) -> None:
    # Differences are likelier outside ASCII.
    index = next((index for index, text in enumerate(texts) if not text.isascii()), len(texts) // 2)
    text = texts[index][:_CHECKED_CHARACTERS]
    if text == texts[index]:
        start = encoded.lengths[:index].sum()
        ids = encoded.ids[start : start + encoded.lengths[index]]
    else:
        ids = engine.encode([text]).ids
    if not np.array_equal(ids, engine.reference.encode([text]).ids):
        raise TokenizerError(
            f"gigatoken and the reference give different ids for the document that starts {text[:80]!a}; "
            "build with --engine tokenizers"
        )
