"""Find the characters around which gigatoken ends words elsewhere than the tokenizer's own pre-tokenizer.

Such a difference changes the ids only where the vocabulary has a merge across it, so any fixed text can hide
it. Here both split with a vocabulary that has every such merge.
"""

import json
from typing import Any

from shardmill.pipelines.tokenizer.builtin import byte_vocabulary
from shardmill.pipelines.tokenizer.gigatoken_engine import GigatokenEngine, is_byte_level
from shardmill.pipelines.tokenizer.probe import Probe
from shardmill.pipelines.tokenizer.probe_texts import character_groups
from shardmill.pipelines.tokenizer.tokenizers_engine import TokenizersEngine
from shardmill.pipelines.tokenizer.unicode import unproven_code_points

# These neighbours tell apart letters of each case, marks, numerals, symbols and white space.
_NEIGHBOURS = "aA1. "


def _in_context(group: str) -> str:
    return f"a{group[0]}aA{group[0]}Aa1{group[-1]}1..{group}. "


def _revealing(values: dict[str, Any]) -> str:
    vocab = byte_vocabulary()
    letters = list(vocab)
    pairs = [(letters[byte], other) for byte in _NEIGHBOURS.encode() for other in letters[0x80:]]
    # The last byte of one character, and the first of the next.
    merges = [
        *pairs,
        *(pair[::-1] for pair in pairs),
        *((a, b) for a in letters[0x80:0xC0] for b in letters[0xC2:]),
    ]
    vocab |= {left + right: 256 + number for number, (left, right) in enumerate(merges)}
    model = values["model"] | {"vocab": vocab, "merges": merges, "unk_token": None}
    return json.dumps(values | {"model": model, "added_tokens": [], "post_processor": None})


def split_otherwise(values: dict[str, Any]) -> set[str]:
    """The characters, of those that gigatoken would be trusted with. `values` is tokenizer.json."""
    if not (is_byte_level(values) and values["model"]["merges"]):
        return set()
    definition = _revealing(values)
    groups = {_in_context(group): group for group in character_groups(left_out=unproven_code_points())}
    fast = GigatokenEngine(definition, parse_special=False)
    failed = Probe.record(TokenizersEngine(definition, False).encode, list(groups)).failures(fast.encode)
    doubtful = {failed[index] for index in fast.doubtful(failed, fast.encode(failed))} if failed else set()
    return {character for text in failed if text not in doubtful for character in groups[text]}
