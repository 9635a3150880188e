"""Normalize as `tokenizers` 0.23 does, by Unicode 9, where a worker has only 1.x and its newer tables."""

import re
import unicodedata
from typing import Any, Self

import numpy as np

from shardmill.pipelines.tokenizer.unicode import recent_code_points
from shardmill.schemas.errors import TokenizerError

# The angstrom sign. Every form replaces it, so no normalized text has it.
_BREAK = "\u212b"


class Unicode9Normalizer:
    """A character that Unicode 9 lacks neither changes nor lets marks pass it. Between such characters, every
    later version normalizes alike, which Unicode's stability policy guarantees.
    """

    def __init__(self, form: Any, values: dict[str, Any], parse_special: bool) -> None:
        self._form = form
        # These are found before normalizing.
        added = [each for each in values["added_tokens"] if parse_special or not each["special"]]
        literal = sorted((each["content"] for each in added if not each["normalized"]), key=len, reverse=True)
        self._literal = re.compile(f"({'|'.join(map(re.escape, literal)) or '(?!)'})")
        # The others are found in the normalized text, by their normalized spelling.
        spellings = (each["content"] for each in values["added_tokens"] if each["normalized"])
        changed = {old: new for old in spellings if (new := self._normalize_stretch(old)) != old}
        replacements = [*sorted(changed.items(), key=lambda pair: -len(pair[0])), (_BREAK, "")]
        steps = [{"type": "Replace", "pattern": {"String": old}, "content": new} for old, new in replacements]
        self.remaining_steps = {"type": "Sequence", "normalizers": steps}
        """The normalizer of a tokenizer that is given the texts from `normalize`."""

    @classmethod
    def of(cls, values: dict[str, Any], parse_special: bool) -> Self | None:
        """None unless the tokenizer's normalizer is one of Unicode's forms, and no more."""
        normalizer = values.get("normalizer") or {}
        kinds = [step.get("type") for step in normalizer.get("normalizers", [normalizer])]
        is_form = len(kinds) == 1 and kinds[0] in ("NFC", "NFD", "NFKC", "NFKD")
        return cls(kinds[0], values, parse_special) if is_form else None

    def normalize(self, text: str) -> str:
        stretches = self._literal.split(text)
        stretches[::2] = (self._break_spellings(self._normalize_stretch(each)) for each in stretches[::2])
        if any(map(self._literal.search, stretches[::2])):  # a token of one character
            raise TokenizerError(
                f"tokenizers 1.x cannot give AutoTokenizer's ids for the document that starts {text[:80]!a}; "
                "build with --engine tokenizers and no --worker-python, or install 'tokenizers<0.24' on a "
                "cluster's workers"
            )
        return "".join(stretches)

    def _break_spellings(self, text: str) -> str:
        """A literal token that only normalizing has spelt is no token."""
        return _BREAK.join(text) if self._literal.search(text) else text

    def _normalize_stretch(self, text: str) -> str:
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        pieces, start = [], 0
        for at in np.flatnonzero(recent_code_points().take(codes)).tolist():
            pieces += [unicodedata.normalize(self._form, text[start:at]), text[at]]
            start = at + 1
        return "".join([*pieces, unicodedata.normalize(self._form, text[start:])])
