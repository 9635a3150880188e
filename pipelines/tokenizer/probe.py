"""Texts with a hash of the right ids for each, so that an engine can be tested without transformers."""

import json
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from shardmill.pipelines.tokenizer.cuts import Encode
from shardmill.pipelines.tokenizer.encoded import Ids

_BATCH_TEXTS = 8192


def hash_of(ids: Ids) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids, "<u4").data)


def _hashes(encode: Encode, texts: Sequence[str]) -> list[int]:
    batches = (encode(texts[at : at + _BATCH_TEXTS]) for at in range(0, len(texts), _BATCH_TEXTS))
    return [hash_of(ids) for batch in batches for ids in batch.documents()]


class Probe(NamedTuple):
    texts: list[str]
    hashes: list[int]

    @classmethod
    def record(cls, reference: Encode, texts: list[str]) -> "Probe":
        return cls(texts, _hashes(reference, texts))

    def failures(self, encode: Encode) -> list[str]:
        """The texts for which `encode` gives other ids."""
        found = _hashes(encode, self.texts)
        return [text for text, a, b in zip(self.texts, self.hashes, found, strict=True) if a != b]

    def to_bytes(self) -> bytes:
        return zlib.compress(json.dumps(self, ensure_ascii=False).encode(), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Probe":
        return cls(*json.loads(zlib.decompress(data)))


def differs(engine: str, failed: list[str]) -> str:
    return f"{engine} differs from AutoTokenizer on {min(failed, key=len)[:40]!a}"
