"""Find stretches of a text among its tokens. The fast engines give no offsets.

A place in the text follows some added token, an *anchor*, which is one id. From there the text up to the
place is encoded again. If its ids begin the real ones they give the count, and otherwise both are decoded.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.kinds.chat.encoding.marks import unsure
from shardmill.pipelines.kinds.chat.encoding.turns import CharacterRange
from shardmill.pipelines.kinds.chat.encoding.vocabulary import Vocabulary
from shardmill.pipelines.kinds.chat.messages import BadConversationError
from shardmill.pipelines.tokenizer import Encode, Ids
from shardmill.schemas.columns import TRAINED

# Decoding starts this many tokens early, since a decoder treats a text's first token differently.
_CONTEXT_TOKENS = 4


class Stretch(NamedTuple):
    """A text that is encoded on its own."""

    text: str
    trained: list[CharacterRange]


class _Place(NamedTuple):
    anchor: int
    """The number of the last before it, or -1."""
    head: str
    """The text from that anchor's start."""


def encode_masked(
    stretches: Sequence[Stretch], encode: Encode, vocabulary: Vocabulary
) -> list[Ids | BadConversationError]:
    """Each one's ids, with the bit `TRAINED` on every token that overlaps a trained span."""
    if not stretches:
        return []
    anchors = [list(vocabulary.anchor.finditer(each.text)) for each in stretches]
    places = [
        _places(each, [found.start() for found in own]) for each, own in zip(stretches, anchors, strict=True)
    ]
    heads = list({place.head: None for own in places for place in own if place})
    encoded = encode([*(each.text for each in stretches), *heads])
    all_ids, bounds = encoded.ids.astype(np.uint32), [0, *np.cumsum(encoded.lengths).tolist()]
    head_ids = {
        head: all_ids[bounds[at] : bounds[at + 1]].tolist() for at, head in enumerate(heads, len(stretches))
    }
    found = vocabulary.find_anchors(all_ids[: bounds[len(stretches)]])
    found_at, found_ids, firsts = found.tolist(), all_ids[found].tolist(), found.searchsorted(bounds).tolist()

    results: list[Ids | BadConversationError] = []
    for number, own in enumerate(places):
        origin, first, stop = bounds[number], firsts[number], firsts[number + 1]
        ids, edges = all_ids[origin : bounds[number + 1]], []
        try:
            if [vocabulary.ids[each[0]] for each in anchors[number]] != found_ids[first:stop]:
                raise unsure("the tokenizer finds other special tokens in it than its text spells")
            for at, place in enumerate(own):
                if place is None:
                    edges.append(len(ids))
                    continue
                start = 0 if place.anchor < 0 else found_at[first + place.anchor] - origin
                edges.append(start + _count(ids[start:], head_ids[place.head], bool(at % 2), vocabulary))
        except BadConversationError as error:
            results.append(error)
            continue
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            ids[start:end] |= TRAINED
        results.append(ids)
    return results


def _places(stretch: Stretch, anchors: list[int]) -> list[_Place | None]:
    """Of each span's start and end. None is the text's end."""
    places: list[_Place | None] = []
    for span in stretch.trained:
        for edge in span:
            anchor = bisect.bisect_left(anchors, edge) - 1
            head = stretch.text[0 if anchor < 0 else anchors[anchor] : edge]
            places.append(None if edge == len(stretch.text) else _Place(anchor, head))
    return places


def _count(ids: Ids, head: list[int], is_end: bool, vocabulary: Vocabulary) -> int:
    """How many of `ids` spell what `head` does. A token that runs past it counts only at a span's end."""
    start = ids[: len(head)].tolist()
    if start == head:
        return len(head)
    count = next((at for at, id_ in enumerate(start) if id_ != head[at]), len(start))
    first = max(0, count - _CONTEXT_TOKENS)
    wanted, is_exact = vocabulary.decode(head[first:]), False
    for stop in range(count + 1, len(ids) + 1):
        text = vocabulary.decode(ids[first:stop].tolist())
        if wanted.startswith(text):
            count, is_exact = stop, text == wanted
        elif text.startswith(wanted):
            return count + (is_end and not is_exact)
        elif not wanted.startswith(text.rstrip("\ufffd")):  # or else it ends inside a character
            break
    raise unsure("the tokenizer changes the text where the trained part starts or ends")
