"""The fast engine, for the BPE tokenizers that gigatoken loads or can be made to load."""

import json
import math
import string
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from shardmill.pipelines.runtime.pool import tokenizer_threads
from shardmill.pipelines.tokenizer.builtin import byte_vocabulary
from shardmill.pipelines.tokenizer.encoded import Encoded
from shardmill.pipelines.tokenizer.unicode import texts_with, unproven_code_points

# gigatoken remembers every distinct word that it has seen, in each thread. A fresh instance forgets them.
_MAX_GROWTH_BYTES = 450_000_000
# Its table of words doubles when it is full. After a step this large, the next would take a gigabyte.
_LAST_STEP_BYTES = 110_000_000
# Memory can also stay high for other reasons, and must not cause a reload for every batch.
_MIN_TOKENS_PER_LOAD = 2**24


class GigatokenEngine:
    """Its ids count only for the texts that `doubtful` does not name."""

    def __init__(self, definition: str, parse_special: bool, avoided: Sequence[int] = ()) -> None:
        """`avoided` are the code points that the probe has seen it get wrong."""
        values = json.loads(definition)
        self._doubtful_code_points = unproven_code_points().copy()
        self._doubtful_code_points[list(avoided)] = True
        self._first_spare_id = _add_missing_bytes(values)
        if not parse_special:
            # gigatoken has no switch for this: a token is ordinary text once it is not listed as added.
            values["added_tokens"] = [token for token in values["added_tokens"] if not token["special"]]
        if _replace_digits_step(values):
            self._doubtful_code_points[_other_numerals()] = True
        self._definition = json.dumps(values)
        self._process = psutil.Process()
        self._load()
        self._memory_limit = self._process.memory_info().rss + _MAX_GROWTH_BYTES * tokenizer_threads()

    def _load(self) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(self._definition)
        self._tokens, self._last_token = 0, math.inf

    def encode(self, texts: Sequence[str]) -> Encoded:
        before = self._process.memory_info().rss
        if self._tokens > self._last_token or (
            self._tokens > _MIN_TOKENS_PER_LOAD and before > self._memory_limit
        ):
            del self._tokenizer
            self._load()
        layout = self._tokenizer.encode_batch(list(texts), parallel=tokenizer_threads() > 1).layout
        self._tokens += len(layout.content.data)
        if self._process.memory_info().rss - before > _LAST_STEP_BYTES:
            # That step needs twice the words so far, and so at least about twice the tokens.
            self._last_token = min(self._last_token, 1.5 * self._tokens)
        return Encoded(layout.content.data, np.diff(layout.offsets.data))

    def doubtful(self, texts: Sequence[str], encoded: Encoded) -> list[int]:
        """The indexes of the texts whose ids in `encoded` may not be AutoTokenizer's."""
        indexes = texts_with(self._doubtful_code_points, texts)
        if self._first_spare_id is None:
            return indexes
        spares = np.flatnonzero(encoded.ids >= self._first_spare_id)
        return sorted({*indexes, *np.cumsum(encoded.lengths).searchsorted(spares, "right").tolist()})


def pre_tokenizer_steps(values: dict[str, Any]) -> list[dict[str, Any]]:
    whole = values["pre_tokenizer"]
    return list(whole.get("pretokenizers", [whole])) if whole else []


def is_byte_level(values: dict[str, Any]) -> bool:
    steps = pre_tokenizer_steps(values)
    return values["model"]["type"] == "BPE" and any(step["type"] == "ByteLevel" for step in steps)


def _add_missing_bytes(values: dict[str, Any]) -> int | None:
    """gigatoken wants a token for every byte, and SmolLM2 lacks 21. Gives the first of their spare ids."""
    if not is_byte_level(values):
        return None
    vocab = values["model"]["vocab"]
    missing = [byte for byte in byte_vocabulary() if byte not in vocab]
    first: int = max([*vocab.values(), *(token["id"] for token in values["added_tokens"])]) + 1
    vocab |= {byte: first + number for number, byte in enumerate(missing)}
    return first if missing else None


def _replace_digits_step(values: dict[str, Any]) -> bool:
    """gigatoken has no step that sets each digit apart, as StarCoder's does. Added tokens stand apart too."""
    steps = pre_tokenizer_steps(values)
    if not is_byte_level(values) or steps[0] != {"type": "Digits", "individual_digits": True}:
        return False
    values["pre_tokenizer"] = (
        steps[1] if len(steps) == 2 else {"type": "Sequence", "pretokenizers": steps[1:]}
    )
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False) | {"normalized": True}
    vocab = values["model"]["vocab"]
    values["added_tokens"] += [{"id": vocab[digit], "content": digit, **flags} for digit in string.digits]
    return True


def _other_numerals() -> list[int]:
    """Those outside ASCII. The later planes have none."""
    return [code for code in range(0x80, 0x20000) if unicodedata.category(chr(code))[0] == "N"]
