"""The engine that takes any tokenizer.json: `tokenizers`, the library behind AutoTokenizer."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from shardmill.pipelines.runtime.pool import tokenizer_threads
from shardmill.pipelines.tokenizer.encoded import Encoded
from shardmill.pipelines.tokenizer.normalize import Unicode9Normalizer
from shardmill.pipelines.tokenizer.unicode import recent_code_points, texts_with
from shardmill.pipelines.tokenizer.unigram import restore_scores, with_whole_scores


class _Version0:
    def __init__(self, definition: str, parse_special: bool) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.encode_special_tokens = not parse_special
        if isinstance(self._tokenizer.model, tokenizers.models.Unigram):
            restore_scores(self._tokenizer, json.loads(definition)["model"])

    def encode(self, texts: Sequence[str]) -> Encoded:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return Encoded.join([np.array(each.ids, np.uint32) for each in encodings])


class _Version1:
    """It has another API, and needs help to give the ids of 0.23."""

    def __init__(self, definition: str, parse_special: bool) -> None:
        values = json.loads(definition)
        self._parse_special, self._spare_id = parse_special, None
        self._normalizer = Unicode9Normalizer.of(values, parse_special)
        if values["model"]["type"] == "Unigram":
            self._spare_id, values = len(values["model"]["vocab"]), with_whole_scores(values)
        self._definition = json.dumps(values)
        tokenizers.set_max_threads(tokenizer_threads())
        self._tokenizer = tokenizers.Tokenizer.from_str(self._definition).compile()

    @functools.cached_property
    def _for_normalized_texts(self) -> Any:
        assert self._normalizer
        values = json.loads(self._definition) | {"normalizer": self._normalizer.remaining_steps}
        return tokenizers.Tokenizer.from_str(json.dumps(values)).compile()

    def encode(self, texts: Sequence[str]) -> Encoded:
        encoded = self._encode(self._tokenizer, texts)
        if self._normalizer and (recent := texts_with(recent_code_points(), texts)):
            normalized = [self._normalizer.normalize(texts[index]) for index in recent]
            again = self._encode(self._for_normalized_texts, normalized).documents()
            return encoded.replace(dict(zip(recent, again, strict=True)))
        return encoded

    def _encode(self, tokenizer: Any, texts: Sequence[str]) -> Encoded:
        encodings = tokenizer.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=not self._parse_special
        )
        encoded = Encoded.join([np.from_dlpack(each.ids_dlpack).astype(np.uint32) for each in encodings])
        if self._spare_id is not None:
            encoded.ids[encoded.ids > self._spare_id] -= 1
        return encoded


TokenizersEngine: type[_Version0 | _Version1] = (
    _Version1 if hasattr(tokenizers.Tokenizer, "compile") else _Version0
)
