"""Encode a task's texts, and keep watch on a sample of them."""

import threading
from importlib.metadata import version
from typing import cast

import numpy as np

from shardmill.pipelines.storage.base import storage_for
from shardmill.pipelines.tokenizer.engines import ENGINES, Encoded, Engine, GigatokenEngine
from shardmill.pipelines.tokenizer.frozen import FrozenTokenizer
from shardmill.pipelines.tokenizer.probe import sweep
from shardmill.schemas.errors import TokenizerError
from shardmill.schemas.manifest import Checksum

# The reference is about 70 times slower, so it sees one text in every few batches, and only its start.
_BATCHES_PER_CHECK = 2
_CHECKED_CHARACTERS = 4096
_SEARCHED_PER_BATCH = 32


# Tasks share an engine: it is slow to load, and gigatoken speeds up as it learns the words. Threads do not.
_loaded = threading.local()


def _engine_for(tokenizer: FrozenTokenizer, dataset: str) -> Engine:
    if getattr(_loaded, "tokenizer", None) != tokenizer:
        _loaded.engine, _loaded.tokenizer = _load(tokenizer, dataset), tokenizer
    return cast(Engine, _loaded.engine)


def warm_up(tokenizer: FrozenTokenizer, dataset: str) -> None:
    """Load the engine, and what it imports on its first text."""
    _engine_for(tokenizer, dataset).encode(["\u4e2d"])


def unload() -> None:
    """Give this thread's engine's memory back."""
    vars(_loaded).clear()


def _load(tokenizer: FrozenTokenizer, dataset: str) -> Engine:
    file = tokenizer.identity.definition()
    data = storage_for(dataset).read(f"{dataset}/{file.path}")
    if str(Checksum(data)) != file.checksum:
        raise TokenizerError(f"{dataset}/{file.path} changed during the build; build again")
    engine = ENGINES[tokenizer.engine](data.decode(), tokenizer.parse_special)
    if tokenizer.witness and sweep(engine, tokenizer.special_tokens) != tokenizer.witness:
        raise TokenizerError(
            f"a worker's {tokenizer.engine} does not give the reference's ids for {tokenizer.identity.name}; "
            f"it has tokenizers {version('tokenizers')}, so install 'tokenizers<0.24' and the launcher's "
            "gigatoken on the workers, or leave out --worker-python"
        )
    return engine


class CheckedEncoder:
    def __init__(self, tokenizer: FrozenTokenizer, dataset: str) -> None:
        self._engine = _engine_for(tokenizer, dataset)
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
