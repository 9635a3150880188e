"""Look tokens up in a tokenizer.json, without the tokenizers library."""

from typing import Any


def token_ids(definition: dict[str, Any]) -> dict[str, int]:
    """Every token's id, by the token as the vocabulary spells it."""
    vocab = definition["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram lists pieces and scores.
        vocab = {piece: number for number, (piece, _) in enumerate(vocab)}
    return {**vocab, **{token["content"]: token["id"] for token in definition["added_tokens"]}}
