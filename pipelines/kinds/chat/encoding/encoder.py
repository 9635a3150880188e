"""Encode conversations, with any engine."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.kinds.base import EncodedDocuments
from shardmill.pipelines.kinds.chat.encoding.format import ChatFormat
from shardmill.pipelines.kinds.chat.encoding.marks import unsure
from shardmill.pipelines.kinds.chat.encoding.masks import Stretch, encode_masked
from shardmill.pipelines.kinds.chat.encoding.render import Rendered, Renderer
from shardmill.pipelines.kinds.chat.encoding.vocabulary import Vocabulary
from shardmill.pipelines.kinds.chat.messages import BadConversationError
from shardmill.pipelines.tokenizer import Encode, Encoded, Ids, SpecialTokenSample
from shardmill.schemas.columns import TRAINED
from shardmill.schemas.records import RecordStatus, Skip

NOTHING_TO_TRAIN = Skip(
    RecordStatus.NOTHING_TO_TRAIN, "it has no answer that is neither empty nor masked", "--chat"
)

_vocabulary_of = functools.lru_cache(maxsize=1)(Vocabulary)


class _StretchIds(NamedTuple):
    """A stretch's number in the batch, less so many of its first tokens."""

    stretch: int
    skipped: int = 0


class ChatEncoder:
    def __init__(self, chat: ChatFormat, definition: str, encode: Encode) -> None:
        """`definition` is the text of tokenizer.json, and `encode` has to parse its special tokens."""
        self._chat, self._encode, self._vocabulary = chat, encode, _vocabulary_of(definition)
        self.renderer = Renderer(chat, self._vocabulary)
        self.sample = SpecialTokenSample()

    def encode(self, documents: Sequence[str]) -> EncodedDocuments:
        results = self.encode_each(documents)
        kept = [ids for ids in results if not isinstance(ids, Skip)]
        skips = {number: skip for number, skip in enumerate(results) if isinstance(skip, Skip)}
        fields = {
            "first_trained": [int((ids >= TRAINED).argmax()) for ids in kept],
            "whole_length": list(map(len, kept)),
        }
        return EncodedDocuments(Encoded.join(kept), skips, fields, frozenset(self.renderer.remarks))

    def encode_each(self, documents: Sequence[str]) -> list[Ids | Skip]:
        """Each one's ids, with the bit `TRAINED`, or why it has none."""
        self.sample.documents += len(documents)
        stretches: list[Stretch] = []
        plans: list[list[_StretchIds | Ids] | Skip] = []
        for document in documents:
            try:
                rendered = self.renderer.render(document)
                plans.append(
                    list(self._pieces(rendered, stretches)) if rendered.trained else NOTHING_TO_TRAIN
                )
            except BadConversationError as error:
                plans.append(_bad(error))
        encoded = encode_masked(stretches, self._encode, self._vocabulary)
        return [plan if isinstance(plan, Skip) else _join(plan, encoded) for plan in plans]

    def _pieces(self, rendered: Rendered, stretches: list[Stretch]) -> Iterator[_StretchIds | Ids]:
        is_pair = rendered.arguments is None
        if is_pair:
            yield _flagged(self._chat.pair_bos, self._chat.settings.train_on == "all")
        if rendered.escape:
            self.sample.spelling += 1
            yield from self._escaped_pieces(rendered, stretches)
        else:
            stretches.append(Stretch(rendered.text, rendered.trained))
            yield _StretchIds(len(stretches) - 1)
        if is_pair:
            yield _flagged(self._chat.pair_eos, True)

    def _escaped_pieces(self, rendered: Rendered, stretches: list[Stretch]) -> Iterator[_StretchIds | Ids]:
        """As transformers' `sanitize_control_tokens` does: each spelt token and what lies between, apart."""
        newline, stop = self._encode(["\n"]).ids.tolist(), -len(rendered.escape)
        tokens = {str(id_): token for token, id_ in self._vocabulary.ids.items()}
        for number, text in enumerate(rendered.text.split(rendered.escape)):
            start = stop + len(rendered.escape)
            stop = start + len(text)
            spans = [(max(a, start) - start, min(b, stop) - start) for a, b in rendered.trained]
            spans = [(a, b) for a, b in spans if a < b]
            if number % 2:
                if text not in tokens:
                    raise unsure("the template rewrites a message")
                yield _flagged(self._vocabulary.as_text(tokens[text], newline), bool(spans))
            elif text:
                # After a line break, SentencePiece puts no space in front of it.
                if number and self._encode([f"\n{text}"]).ids[: len(newline)].tolist() == newline:
                    stretches.append(Stretch(f"\n{text}", [(a + 1, b + 1) for a, b in spans]))
                    yield _StretchIds(len(stretches) - 1, len(newline))
                else:
                    stretches.append(Stretch(text, spans))
                    yield _StretchIds(len(stretches) - 1)


def _flagged(ids: list[int], is_trained: bool) -> Ids:
    return np.array(ids, np.uint32) | np.uint32(TRAINED if is_trained else 0)


def _bad(error: BadConversationError) -> Skip:
    return Skip(RecordStatus.BAD_CONVERSATION, str(error), "--chat")


def _join(plan: list[_StretchIds | Ids], encoded: list[Ids | BadConversationError]) -> Ids | Skip:
    parts = []
    for piece in plan:
        ids = encoded[piece.stretch] if isinstance(piece, _StretchIds) else piece
        if isinstance(ids, BadConversationError):
            return _bad(ids)
        parts.append(ids[piece.skipped :] if isinstance(piece, _StretchIds) else ids)
    whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return whole if len(whole) and whole.max() >= TRAINED else NOTHING_TO_TRAIN
