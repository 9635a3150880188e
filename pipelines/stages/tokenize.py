"""Tokenize: stream one task's records, encode them in batches, and store them as parts."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.pipelines import events
from shardmill.pipelines.sources.base import Fate, Piece, Skip, Task
from shardmill.pipelines.stages.budget import Budget
from shardmill.pipelines.stages.parts import Part, PartWriter
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.tokenizer.checked import CheckedEncoder
from shardmill.schemas.errors import SourceError
from shardmill.schemas.hashing import derive_key, mix

BATCH_CHARACTERS = 2**20
PART_BYTES = 2**27

# What a record weighs in a batch besides its text, so that a batch of empty records ends too.
_RECORD_CHARACTERS = 32
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Tokenized:
    """What one task read and stored."""

    number: int
    parts: list[Part] = field(default_factory=list)
    records: dict[str, int] = field(default_factory=dict)
    """By file, in order."""
    missing: dict[str, str] = field(default_factory=dict)
    """For each file in which this task found columns but never the text's: where, and which."""
    files_with_text: set[str] = field(default_factory=set)
    sampled: int = 0
    spelling_special: int = 0
    failure: str | None = None
    """The error that follows the last record, under a limit that may end before it."""


def tokenize(recipe: Recipe, numbered: tuple[int, Task], budget: Budget | None = None) -> Tokenized:
    """With a `budget`, stop soon after it is spent, and leave it to the launcher whether an error matters."""
    number, task = numbered
    run = _Run(recipe, number, budget)
    try:
        all(map(run.read, task))
    except SourceError as error:
        if budget is None:
            raise
        run.result.failure = str(error)
    return run.finish()


class _Run:
    def __init__(self, recipe: Recipe, number: int, budget: Budget | None) -> None:
        self._recipe, self._budget = recipe, budget
        self._records = self._documents = 0
        self._encoder = CheckedEncoder(recipe.tokenizer, recipe.dataset_folder)
        self.result = Tokenized(number)
        self._part = PartWriter()
        self._unreported_bytes = 0
        self._piece_bytes_left = 0
        # The batch: a seed for each record's key, its fate, and the text of those that have one.
        self._seeds: list[int] = []
        self._fates = bytearray()
        self._texts: list[str] = []
        self._characters = 0

    def read(self, piece: Piece) -> bool:
        """False if the budget ran out first."""
        salt = int(derive_key("file", piece.name))
        self._piece_bytes_left = piece.size
        first, first_document = self._records, self._documents
        try:
            for position, text in piece.records(self._advance):
                if isinstance(text, Skip):
                    self._skip(text, piece, self._records - first, position)
                elif text:
                    self._fates.append(Fate.STORED)
                    self._texts.append(text)
                    self._characters += len(text)
                    self._documents += 1
                else:
                    self._fates.append(Fate.EMPTY)
                self._seeds.append(salt ^ position)
                self._records += 1
                self._characters += _RECORD_CHARACTERS
                if self._characters >= BATCH_CHARACTERS:
                    self._encode_batch()
                    if self._budget and self._budget.is_spent:
                        return False
        finally:
            self.result.records[piece.name] = self.result.records.get(piece.name, 0) + self._records - first
            if self._documents > first_document:
                self.result.files_with_text.add(piece.name)
        self._advance(self._piece_bytes_left)
        return True

    def finish(self) -> Tokenized:
        self._encode_batch()
        self._commit_part()
        self.result.sampled = self._encoder.sampled
        self.result.spelling_special = self._encoder.spelling_special
        return self.result

    def _advance(self, size: int) -> None:
        size = min(size, self._piece_bytes_left)  # A reader looks a little past its piece.
        self._piece_bytes_left -= size
        self._unreported_bytes += size

    def _skip(self, skip: Skip, piece: Piece, index: int, position: int) -> None:
        if skip.is_error and self._recipe.settings.on_error == "fail":
            place = piece.place(index, position)
            raise SourceError(
                f"{place}: {skip.cause}.\nTo pass over bad records and count them, use --on-error skip"
            )
        if skip.fate == Fate.MISSING_TEXT and piece.is_first and piece.name not in self.result.missing:
            self.result.missing[piece.name] = f"{piece.place(index, position)}: {skip.cause}"
        self._fates.append(skip.fate)

    def _encode_batch(self) -> None:
        fate = np.array(self._fates, np.uint8)
        stored = np.flatnonzero(fate == Fate.STORED)
        spread = functools.partial(_spread, at=stored, size=len(fate))
        text_hash, repaired = _hash_and_repair(self._texts)
        ids, lengths = self._encoder.encode(self._texts)
        tokens = ids.astype(self._recipe.dtype)
        self._part.add(
            tokens,
            key=mix(self._seeds),
            text_hash=spread(text_hash),
            token_hash=spread(_hash_each(tokens, lengths)),
            length=spread(lengths),
            fate=fate,
            repaired=spread(repaired),
        )
        sizes = lengths + self._recipe.markers
        events.emit(events.Read(self._unreported_bytes, int(np.count_nonzero(sizes)), int(sizes.sum())))
        if self._budget:
            self._budget = self._budget.less(int(np.count_nonzero(sizes)), int(sizes.sum()))
        self._seeds, self._fates, self._texts = [], bytearray(), []
        self._characters = self._unreported_bytes = 0
        if self._part.size >= PART_BYTES:
            self._commit_part()

    def _commit_part(self) -> None:
        if self._part.size:
            name = f"{self.result.number}-{len(self.result.parts)}.part"
            self.result.parts.append(self._part.commit(self._recipe.parts_folder / name))
            self._part = PartWriter()


def _spread(values: NDArray[Any], at: NDArray[np.intp], size: int) -> NDArray[Any]:
    spread = np.zeros(size, values.dtype)
    spread[at] = values
    return spread


def _hash_and_repair(texts: list[str]) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """Put U+FFFD for each lone surrogate, which no tokenizer takes. Gives the hashes, and which had one."""
    hashes, repaired = [], np.zeros(len(texts), np.bool_)
    for index, text in enumerate(texts):
        try:
            data = text.encode()
        except UnicodeEncodeError:
            texts[index], repaired[index] = _SURROGATE.sub("\ufffd", text), True
            data = texts[index].encode()
        hashes.append(xxhash.xxh3_64_intdigest(data))
    return np.array(hashes, np.uint64), repaired


def _hash_each(tokens: NDArray[np.unsignedinteger], lengths: NDArray[np.int64]) -> NDArray[np.uint64]:
    data, ends = tokens.data, np.cumsum(lengths)
    bounds = zip((ends - lengths).tolist(), ends.tolist(), strict=True)
    return np.array([xxhash.xxh3_64_intdigest(data[start:end]) for start, end in bounds], np.uint64)
