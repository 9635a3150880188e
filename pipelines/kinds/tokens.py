"""Token ids, from --pretokenized files or from datasets that shardmill built. They are stored as they are.

A document is its ids as 32-bit numbers, in which the top bit marks those that are not trained on.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.steps import Step
from shardmill.pipelines.kinds.base import DocumentEncoder, EncodedDocuments, Kind, SavedTokenizer
from shardmill.pipelines.sources.formats.token_ids import (
    PADDING_RUN,
    SHARD_COLUMN,
    SHARD_REMEDY,
    IdsColumn,
    StoredIds,
    outside_vocabulary,
)
from shardmill.pipelines.tokenizer import Encoded, FrozenTokenizer, SpecialTokenSample
from shardmill.schemas.columns import IGNORE_INDEX, TRAINED
from shardmill.schemas.fields import is_missing
from shardmill.schemas.manifest import TokenizerIdentity
from shardmill.schemas.records import EMPTY, Fields, RecordStatus, Skip
from shardmill.schemas.settings import Settings

LABELS, ATTENTION_MASK = IdsColumn("labels"), IdsColumn("attention_mask")
# How TRL, axolotl and transformers' collators say that a record is packed.
_SEQ_LENGTHS, _POSITION_IDS = IdsColumn("seq_lengths"), IdsColumn("position_ids")
# Other tools' ways to say what is trained on. They do not agree on whether it is shifted.
_OTHER_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_UNTRAINED = np.uint32(TRAINED)
# An untrained start that is shorter than this is a marker, and no question.
_FEWEST_PROMPT_TOKENS = 4
_SPELT_NUMBERS = re.compile(r"\[?\s*(-?\d{1,18}(?:(?:\s*,\s*|\s+)-?\d{1,18})*)?\s*\]?")
_FLAG = "--pretokenized"


class _HeldOut(bytes):
    """A document that its dataset has in validation."""


class _BadRecordError(Exception):
    pass


class Tokens(Kind):
    """In the settings `eos` is off, since the build adds none. `eos_token` ends a document that lacks it."""

    encodes_text = False

    def __init__(self, settings: Settings, tokenizer: SavedTokenizer) -> None:
        super().__init__(settings, tokenizer)
        self._identity, self.keeps_whole = tokenizer.identity, settings.has_masks
        self.inherited_stop_ids: list[int] = []

    @classmethod
    def decide_markers(cls, settings: Settings, tokenizer: FrozenTokenizer) -> Settings:
        tokenizer.decide_markers(settings.model_copy(update={"bos": False}))  # It raises if EOS is lacking.
        eos_token = tokenizer.eos_token if settings.eos else None
        return settings.model_copy(update={"bos": False, "eos": False, "eos_token": eos_token})

    @property
    def truncates(self) -> bool:
        return self.settings.packing == "pad" or (self.keeps_whole and self.settings.too_long == "truncate")

    def take_step(self, text_columns: Sequence[str], filtered_by: Sequence[str]) -> Step:
        ids = ids_column(text_columns, self._identity)
        return TakeIds(ids, bool(self.settings.eos_token), self.settings.labels)

    def encoder(self, tokenizer: FrozenTokenizer, folder: str) -> DocumentEncoder:
        return _Encoder(self.settings.has_masks)

    def reference(self, auto_tokenizer: Any, saved: SavedTokenizer) -> Callable[[bytes], list[int]]:
        """The source's own ids."""
        flip = TRAINED if self.settings.has_masks else 0
        return lambda document: [id_ ^ flip for id_ in memoryview(document).cast("I")]

    def validation_keys(self, documents: Sequence[bytes]) -> list[bytes] | None:
        """So that other answers to a held-out prompt do not stay in training."""
        if not self.settings.has_masks:
            return None
        prompts = (
            each[: 4 * int((np.frombuffer(each, np.uint32) < _UNTRAINED).argmax())] for each in documents
        )
        return [
            prompt if len(prompt) >= 4 * _FEWEST_PROMPT_TOKENS else document
            for prompt, document in zip(prompts, documents, strict=True)
        ]

    def stop_ids(self, tokenizer: FrozenTokenizer, folder: str) -> list[int] | None:
        return self.inherited_stop_ids or None


def ids_column(text_columns: Sequence[str], tokenizer: TokenizerIdentity) -> IdsColumn:
    column = IdsColumn("input_ids" if tuple(text_columns) == ("text",) else text_columns[0])
    column.eos_id, column.pad_id, column.vocab_size = tokenizer.eos_id, tokenizer.pad_id, tokenizer.vocab_size
    return column


def has_untrained_token(fields: Fields | Skip, column: IdsColumn) -> bool:
    """Of a record with the columns of `TakeIds`."""
    document = fields if isinstance(fields, Skip) else TakeIds(column, False, True)(fields)
    if isinstance(document, Skip):
        return document.status == RecordStatus.NOTHING_TO_TRAIN
    assert isinstance(document["text"], bytes)
    return bool((np.frombuffer(document["text"], np.uint32) >= _UNTRAINED).any())


@dataclass(frozen=True)
class TakeIds:
    ids: IdsColumn
    adds_eos: bool
    labels: bool | None
    """Whether they become masks, or are ignored. None if there must be no untrained token."""

    @property
    def columns(self) -> Sequence[str]:
        return [self.ids, LABELS, ATTENTION_MASK, _SEQ_LENGTHS, _POSITION_IDS, SHARD_COLUMN, *_OTHER_MASKS]

    @property
    def fingerprint(self) -> str:
        return f"the ids in {self.ids}, {self.ids.eos_id} {self.adds_eos} {self.labels}"

    def __call__(self, fields: Fields) -> Fields | Skip:
        value = fields[self.ids]
        if isinstance(value, Skip):
            return value
        try:
            ids, mask = value[:2] if isinstance(value, StoredIds) else self._ids_and_mask(fields)
        except _BadRecordError as error:
            return Skip(RecordStatus.MALFORMED, str(error), _FLAG)
        if not len(ids):
            return EMPTY
        tokens = ids.astype(np.uint32)
        if mask is not None and self.labels is not False and not mask.all():
            if not self.labels:
                cause = (
                    "some of its labels are -100, unlike the first records'. To store loss masks: --labels"
                )
                return Skip(RecordStatus.MALFORMED, cause, _FLAG)
            if not mask.any():
                return Skip(RecordStatus.NOTHING_TO_TRAIN, "all of its labels are -100", _FLAG)
            tokens[~mask] |= _UNTRAINED
        is_held_out = isinstance(value, StoredIds) and value.is_held_out
        return {"text": _HeldOut(tokens.data) if is_held_out else tokens.tobytes()}

    def _ids_and_mask(self, fields: Fields) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        if (ids := _numbers(fields, self.ids)) is None:
            return np.empty(0, np.uint32), None
        if not (fields[SHARD_COLUMN] is None or is_missing(fields[SHARD_COLUMN])):
            raise _BadRecordError(SHARD_REMEDY)
        labels, attention = _numbers(fields, LABELS, len(ids)), _numbers(fields, ATTENTION_MASK, len(ids))
        if attention is not None and not (attention == 1).all():
            if not np.isin(attention, (0, 1)).all():
                raise _BadRecordError(
                    "attention_mask has other values than 0 and 1; give one document a record"
                )
            ids, labels = ids[attention == 1], None if labels is None else labels[attention == 1]
        if (at := outside_vocabulary(ids, self.ids.vocab_size)) is not None:
            raise _BadRecordError(
                f"its token {at:,} has the id {ids[at]:,}, and the tokenizer has only "
                f"{self.ids.vocab_size:,}; check --tokenizer"
            )
        self._refuse_padding(ids)
        if labels is None:
            for name in _OTHER_MASKS if self.labels is not False else ():
                if fields[name] is not None and not is_missing(fields[name]):
                    raise _BadRecordError(
                        f"it has {name}, which is not read. Give labels instead, with {IGNORE_INDEX} where a "
                        "token is not trained on; or to train on every token, pass --no-labels"
                    )
            lacks_eos = self.adds_eos and len(ids) and ids[-1] != self.ids.eos_id
            return np.append(ids, self.ids.eos_id or 0) if lacks_eos else ids, None
        mask = labels != IGNORE_INDEX
        if self.labels is not False and len(differing := np.flatnonzero(mask & (labels != ids))):
            at = differing.item(0)
            raise _BadRecordError(
                f"its token {at:,} has the id {ids[at]:,} and the label {labels[at]:,}. A label must be "
                f"its own id, not shifted, or {IGNORE_INDEX}; to train on every token, pass --no-labels"
            )
        if self.labels is not False and (count := _packed_documents(fields, attention)) > 1:
            raise _BadRecordError(
                f"it is a packed row of {count:,} documents, which would see each other. Give the data from "
                "before it was packed; or to store it as one text and train on every token, pass --no-labels"
            )
        return ids, mask

    def _refuse_padding(self, ids: NDArray[Any]) -> None:
        for edge in (ids[:PADDING_RUN], ids[-PADDING_RUN:]) if len(ids) >= PADDING_RUN else ():
            if edge.item(1) in (self.ids.pad_id, self.ids.eos_id) and (edge == edge[1]).all():
                raise _BadRecordError(
                    f"it is padded with the id {edge[1]:,}, which would be stored as text. Remove the "
                    "padding, or give an attention_mask that is 0 there"
                )


def _packed_documents(fields: Fields, attention: NDArray[Any] | None) -> int:
    if (lengths := _numbers(fields, _SEQ_LENGTHS)) is not None:
        return len(lengths)
    if (positions := _numbers(fields, _POSITION_IDS, None if attention is None else len(attention))) is None:
        return 1
    return int(((positions if attention is None else positions[attention == 1]) == 0).sum())


def _numbers(fields: Fields, column: str, count: int | None = None) -> NDArray[Any] | None:
    """None if the record has none. In CSV a list is text."""
    value = fields[column]
    if value is None or is_missing(value) or (isinstance(value, str) and not value.strip()):
        return None
    if isinstance(value, Skip):
        raise _BadRecordError(value.cause)
    if isinstance(value, str) and (spelt := _SPELT_NUMBERS.fullmatch(value.strip())):
        value = list(map(int, (spelt[1] or "").replace(",", " ").split()))
    try:
        numbers = np.asarray(value)
    except ValueError:  # Lists of unequal lengths.
        numbers = np.empty(())
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iub"):
        raise _BadRecordError(f"{str(column)!r} is no list of whole numbers: {str(value)[:60]!r}")
    if count not in (None, len(numbers)):
        raise _BadRecordError(f"it has {count:,} ids, and {len(numbers):,} values in {str(column)!r}")
    return numbers


class _Encoder:
    def __init__(self, has_masks: bool) -> None:
        self._has_masks, self.sample = has_masks, SpecialTokenSample()

    def encode(self, documents: Sequence[bytes]) -> EncodedDocuments:
        ids = np.frombuffer(b"".join(documents), np.uint32)
        lengths = np.array([len(each) // 4 for each in documents], np.int64)
        fields: dict[str, Any] = {"held_out": [isinstance(each, _HeldOut) for each in documents]}
        if self._has_masks:
            masks = [each < _UNTRAINED for each in Encoded(ids, lengths).documents()]
            fields["first_trained"] = [mask.argmax() for mask in masks]
            # One that is trained on whole is plain text, and may be split.
            fields["whole_length"] = [0 if mask.all() else len(mask) for mask in masks]
            ids = ids ^ _UNTRAINED
        return EncodedDocuments(Encoded(ids, lengths), fields=fields)
