"""Load a Unigram model with its exact scores.

The JSON parser of `tokenizers` moves about a quarter of all scores by one float step, and AutoTokenizer goes
around it. Two ways to split `-------` then tie in one and not in the other, and get different ids.
"""

from typing import Any

import tokenizers

from shardmill.schemas.errors import TokenizerError

# An unknown character scores this much below the lowest piece.
_UNKNOWN_PENALTY = 10
# A whole number below this is printed and parsed exactly, even with ".0" after it.
_EXACT_BELOW = 2**49


def restore_scores(tokenizer: Any, model: dict[str, Any]) -> None:
    """For 0.23. `model` is that part of tokenizer.json, as Python's `json` parses it."""
    if model["type"] == "Unigram":
        pieces = list(map(tuple, model["vocab"]))
        tokenizer.model = tokenizers.models.Unigram(pieces, model["unk_id"], model["byte_fallback"])


def with_whole_scores(values: dict[str, Any]) -> dict[str, Any]:
    """For 1.x, which always passes a model through JSON. Ids past the vocabulary's end come out one too high.

    A power of two scales every sum exactly, so all comparisons stay as they were. The penalty of an unknown
    character would not scale, so a last piece, which matches no text, makes up for it.
    """
    pieces = values["model"]["vocab"]
    scale = max(float(score).as_integer_ratio()[1] for _, score in pieces)
    scaled = [(piece, int(score * scale)) for piece, score in pieces]
    scaled.append(("", min(score for _, score in scaled) - _UNKNOWN_PENALTY * (scale - 1)))
    if max(abs(score) for _, score in scaled) >= _EXACT_BELOW:
        raise TokenizerError("tokenizers 1.x cannot load this Unigram model's scores exactly")
    added = [token | {"id": token["id"] + (token["id"] >= len(pieces))} for token in values["added_tokens"]]
    return values | {"model": values["model"] | {"vocab": scaled}, "added_tokens": added}
