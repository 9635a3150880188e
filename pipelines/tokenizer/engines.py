"""The two libraries that compute ids, behind one call: texts in, flat ids and lengths out."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import psutil
import tokenizers
from numpy.typing import NDArray

from shardmill.pipelines.tokenizer.old_forms import OldForm
from shardmill.pipelines.tokenizer.unicode import with_recent_characters

EngineName = Literal["gigatoken", "tokenizers"]

# gigatoken remembers every distinct word that it has seen. A fresh instance forgets them.
_MAX_GROWTH_BYTES = 450_000_000
# Its table of words doubles when it is full. After a step this large, the next would take a gigabyte.
_LAST_STEP_BYTES = 110_000_000
# Memory can also stay high for other reasons, and must not cause a reload for every batch.
_MIN_TOKENS_PER_LOAD = 2**24


class Encoded(NamedTuple):
    """Texts' ids end to end, without BOS or EOS."""

    ids: NDArray[np.uint32]
    lengths: NDArray[np.int64]

    @classmethod
    def join(cls, documents: Sequence[NDArray[np.uint32]]) -> "Encoded":
        ids = np.concatenate([np.empty(0, np.uint32), *documents])
        return cls(ids, np.array([len(document) for document in documents], np.int64))

    def documents(self) -> list[NDArray[np.uint32]]:
        return np.split(self.ids, np.cumsum(self.lengths))[:-1]


class TokenizersEngine:
    """The library behind AutoTokenizer, and so the reference. Its 0.23 and 1.x have different APIs."""

    def __init__(self, definition: str, parse_special: bool) -> None:
        self._split_special = not parse_special
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._compiled = hasattr(self._tokenizer, "compile")
        if self._compiled:
            tokenizers.set_max_threads(1)
            self._tokenizer = self._tokenizer.compile()
            self._old_form = OldForm.of(definition, parse_special)
            self._unnormalized: TokenizersEngine | None = None
        else:
            self._tokenizer.encode_special_tokens = self._split_special

    def encode(self, texts: Sequence[str]) -> Encoded:
        if not self._compiled:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return Encoded.join([np.array(each.ids, np.uint32) for each in encodings])
        encodings = self._tokenizer.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=self._split_special
        )
        encoded = Encoded.join([np.from_dlpack(each.ids_dlpack).astype(np.uint32) for each in encodings])
        return _redo_recent(texts, encoded, self._encode_in_old_form) if self._old_form else encoded

    def _encode_in_old_form(self, texts: Sequence[str]) -> Encoded:
        assert self._old_form
        self._unnormalized = self._unnormalized or TokenizersEngine(
            self._old_form.definition, not self._split_special
        )
        return self._unnormalized.encode([self._old_form.normalize(text) for text in texts])


class GigatokenEngine:
    """Many times faster, for the BPE tokenizers that it loads. Texts that it may get wrong bypass it."""

    def __init__(self, definition: str, parse_special: bool) -> None:
        self.reference = TokenizersEngine(definition, parse_special)
        if not parse_special:
            # gigatoken has no switch for this: a token is ordinary text once it is not listed as added.
            values = json.loads(definition)
            values["added_tokens"] = [token for token in values["added_tokens"] if not token["special"]]
            definition = json.dumps(values)
        self._definition = definition
        self._process = psutil.Process()
        self._load()
        self._memory_limit = self._process.memory_info().rss + _MAX_GROWTH_BYTES

    def _load(self) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(self._definition)
        self._tokens, self._last_token = 0, math.inf

    def encode(self, texts: Sequence[str]) -> Encoded:
        return _redo_recent(texts, self._encode(texts), self.reference.encode)

    def _encode(self, texts: Sequence[str]) -> Encoded:
        before = self._process.memory_info().rss
        if self._tokens > self._last_token or (
            self._tokens > _MIN_TOKENS_PER_LOAD and before > self._memory_limit
        ):
            del self._tokenizer
            self._load()
        layout = self._tokenizer.encode_batch(list(texts), parallel=False).layout
        self._tokens += len(layout.content.data)
        if self._process.memory_info().rss - before > _LAST_STEP_BYTES:
            # That step needs twice the words so far, and so at least about twice the tokens.
            self._last_token = min(self._last_token, 1.5 * self._tokens)
        return Encoded(layout.content.data, np.diff(layout.offsets.data))


def _redo_recent(
    texts: Sequence[str], encoded: Encoded, exactly: Callable[[Sequence[str]], Encoded]
) -> Encoded:
    recent = with_recent_characters(texts)
    if not recent:
        return encoded
    documents = encoded.documents()
    for index, ids in zip(recent, exactly([texts[index] for index in recent]).documents(), strict=True):
        documents[index] = ids
    return Encoded.join(documents)


Engine = TokenizersEngine | GigatokenEngine
ENGINES: dict[EngineName, type[Engine]] = {"gigatoken": GigatokenEngine, "tokenizers": TokenizersEngine}
