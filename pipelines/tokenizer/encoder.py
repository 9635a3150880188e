"""Texts to ids, by the engine that the probe chose, whatever their length and their characters."""

import copy
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel

from shardmill.pipelines.tokenizer.cuts import CutName, Cutter
from shardmill.pipelines.tokenizer.encoded import Encoded, Ids
from shardmill.pipelines.tokenizer.gigatoken_engine import GigatokenEngine
from shardmill.pipelines.tokenizer.tokenizers_engine import TokenizersEngine

EngineName = Literal["gigatoken", "tokenizers", "none"]

LONG_CHARACTERS = 2**20
"""A longer text is encoded in pieces of about a quarter of this."""
# A text that gigatoken may have got wrong is cut into this many pieces, and so again, down to that length.
_PIECES, _SHORT_CHARACTERS = 16, 2**10


class EngineChoice(BaseModel, frozen=True):
    name: EngineName
    reason: str = ""
    avoided: tuple[int, ...] = ()
    """Recent symbols that gigatoken gets wrong under this tokenizer."""
    cuts: tuple[CutName, ...] = ()
    """The kinds of place at which a text may be cut."""


class Encoder:
    def __init__(self, definition: str, parse_special: bool, choice: EngineChoice) -> None:
        """`definition` is the text of tokenizer.json."""
        self.general = TokenizersEngine(definition, parse_special)
        self.fast = (
            GigatokenEngine(definition, parse_special, choice.avoided) if choice.name == "gigatoken" else None
        )
        self._cutter = Cutter(choice.cuts, self.general.encode)

    def cutting(self, cuts: Sequence[CutName]) -> Self:
        """The same engines, with other kinds of cut."""
        other = copy.copy(self)
        other._cutter = Cutter(cuts, self.general.encode)
        return other

    def encode(self, texts: Sequence[str]) -> Encoded:
        long = {index: text for index, text in enumerate(texts) if len(text) > LONG_CHARACTERS}
        if not long:
            return self._encode_whole(texts)
        short = self._encode_whole(["" if index in long else text for index, text in enumerate(texts)])
        return short.replace(
            {at: self.encode_in_pieces(text, LONG_CHARACTERS // 4) for at, text in long.items()}
        )

    def encode_in_pieces(self, text: str, size: int) -> Ids:
        return self._cutter.encode(text, self._cutter.find(text, size), self._encode_whole)

    def _encode_whole(self, texts: Sequence[str]) -> Encoded:
        if not self.fast:
            return self.general.encode(texts)
        encoded, redone, uncut = self.fast.encode(texts), {}, []
        for index in self.fast.doubtful(texts, encoded):
            text = texts[index]
            if cuts := self._cutter.find(text, max(len(text) // _PIECES, _SHORT_CHARACTERS)):
                redone[index] = self._cutter.encode(text, cuts, self._encode_whole)
            else:
                uncut.append(index)
        if uncut:
            redone |= zip(uncut, self.general.encode([texts[at] for at in uncut]).documents(), strict=True)
        return encoded.replace(redone)
