"""Where a long text can be cut, so that its pieces can be encoded apart and give the ids of the whole.

`tokenizers` 0.23 needs about 175 bytes of memory for each byte of a text, so it must never see a long one.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardmill.pipelines.tokenizer.encoded import Encoded, Ids

CutName = Literal["space", "line", "line_end", "comma"]
Encode = Callable[[Sequence[str]], Encoded]

# A piece is encoded with this many characters of the one before, whose ids are then dropped. So whatever a
# tokenizer puts at the start of a text, such as a space, does not appear in the middle.
_OVERLAP = 2
_WINDOW = 64
_TRIES = 8
_BATCH_CHARACTERS = 2**22

_ALNUM, _COMMA = r"[^\W_]", "[,\u3001\u3002\uff0c]"


class _Kind(NamedTuple):
    place: str
    """A pattern that matches nothing, at a cut."""
    inside_token: str
    """A pattern that a token has if it could reach over such a cut."""
    examples: list[tuple[str, str]]


_KINDS: dict[CutName, _Kind] = {
    "space": _Kind(
        f"(?<={_ALNUM})(?= {_ALNUM})", f"{_ALNUM}[ \u2581]", [("of", " the"), ("1", " 2"), ("中", " 文")]
    ),
    "line": _Kind(rf"(?<=\S\n)(?={_ALNUM})", rf"\n{_ALNUM}", [("of\n", "the"), (".\n", "2"), ("。\n", "文")]),
    "line_end": _Kind(
        rf"(?<={_ALNUM})(?=[\t\r\n])", rf"{_ALNUM}[\t\r\n]", [("of", "\r\na"), ("1", "\t2"), ("中", "\n\n文")]
    ),
    "comma": _Kind(
        f"(?<={_ALNUM})(?={_COMMA})", _ALNUM + _COMMA, [("of", ",a"), ("1", ",2"), ("中", "。文")]
    ),
}


def possible_cuts(backend: Any, values: dict[str, Any]) -> list[CutName]:
    """The kinds of place that no token reaches over. `backend` is AutoTokenizer's, and `values` its JSON."""

    def words(text: str) -> list[str]:
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        if not backend.pre_tokenizer:
            return [text]
        return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    def is_possible(kind: _Kind) -> bool:
        reaches_over = re.compile(kind.inside_token).search
        if any(reaches_over(token["content"]) for token in values["added_tokens"]):
            return False
        if all(words(left + right)[: len(words(left))] == words(left) for left, right in kind.examples):
            return True
        # SentencePiece's BPE takes a text as one word. Unigram would sum its scores from another start.
        model = values["model"]
        return (
            model["type"] == "BPE" and model["byte_fallback"] and not any(map(reaches_over, model["vocab"]))
        )

    return [name for name, kind in _KINDS.items() if is_possible(kind)]


class Cutter:
    def __init__(self, names: Sequence[CutName], encode_exactly: Encode) -> None:
        self._places = re.compile("|".join(_KINDS[name].place for name in names)) if names else None
        self._encode_exactly = encode_exactly

    def find(self, text: str, size: int) -> list[int]:
        """Cuts that are at least `size` characters apart, and as close as the text allows."""
        cuts, start, tries = [], size, 0
        while self._places and (match := self._places.search(text, start)):
            if self._is_clean(text, match.start()):
                cuts.append(match.start())
                start, tries = match.start() + size, 0
            else:
                tries += 1
                start = match.start() + (1 if tries % _TRIES else size)
        return cuts

    def _is_clean(self, text: str, cut: int) -> bool:
        """Tries the cut on the text around it, where an added token that strips spaces would show."""
        first, stop = max(0, cut - _WINDOW), cut + _WINDOW
        spans = ((first, stop), (first, cut), (cut - _OVERLAP, cut), (cut - _OVERLAP, stop))
        whole, left, overlap, right = self._encode_exactly([text[a:b] for a, b in spans]).documents()
        return np.array_equal(whole, np.concatenate([left, right[len(overlap) :]]))

    def encode(self, text: str, cuts: list[int], encode_pieces: Encode) -> Ids:
        overlaps = self._encode_exactly([text[cut - _OVERLAP : cut] for cut in cuts]).lengths.tolist()
        pieces = (ids for batch in _batches(text, cuts) for ids in encode_pieces(batch).documents())
        return np.concatenate([ids[skip:] for ids, skip in zip(pieces, [0, *overlaps], strict=True)])


def _batches(text: str, cuts: list[int]) -> Iterator[list[str]]:
    batch, first = [], 0
    for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True):
        batch.append(text[max(0, start - _OVERLAP) : stop])
        if stop - first >= _BATCH_CHARACTERS or stop == len(text):
            yield batch
            batch, first = [], stop
