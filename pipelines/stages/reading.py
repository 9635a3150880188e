"""A task's records, in batches that are ready to encode."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.pipelines.cache import Findings
from shardmill.pipelines.events import collecting_warnings
from shardmill.pipelines.sources.base import Fate, Piece, Record, Skip, Task, describe_skip
from shardmill.pipelines.stages.budget import UNLIMITED
from shardmill.pipelines.stages.parts import ENTRY, Entries
from shardmill.schemas.errors import SourceError
from shardmill.schemas.hashing import derive_key, mix

# The parser and the tokenizer each keep the CPU's caches for longer in a large batch.
BATCH_CHARACTERS = 2**22

# What a record weighs in a batch besides its text, so that a batch of empty records ends too.
_RECORD_CHARACTERS = 32
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class Batch:
    entries: Entries
    """With all that does not depend on the tokenizer."""
    texts: list[str]
    """Of the entries whose fate is STORED."""
    findings: Findings
    source_bytes: int

    def digest(self) -> int:
        """A sum, so that it does not depend on where batches end."""
        entries = self.entries
        return int(mix(mix(entries["key"] ^ entries["text_hash"]) ^ entries["fate"]).sum())


@dataclass
class _Pending:
    seeds: list[int] = field(default_factory=list)
    fates: bytearray = field(default_factory=bytearray)
    texts: list[str] = field(default_factory=list)
    characters: int = 0
    findings: Findings = field(default_factory=Findings)
    source_bytes: int = 0


class TaskReader:
    """It opens nothing until a batch is asked for."""

    def __init__(self, task: Task, skips_errors: bool, may_stop_early: bool) -> None:
        self._batch_characters = BATCH_CHARACTERS // (8 if may_stop_early else 1)
        self._pieces, self._skips_errors = list(reversed(task)), skips_errors
        self._records: Iterator[Record] | None = None
        self._index = self._bytes_left = 0  # in the piece that is open
        self._pending = _Pending()
        self.position = 0
        """Records given so far."""
        self.failure: SourceError | None = None
        """What stopped the reading. The records before it are still given."""

    @property
    def is_at_end(self) -> bool:
        return not self._pieces

    def read(self, most_records: int = UNLIMITED) -> Batch:
        pending = self._pending = _Pending()
        try:
            with collecting_warnings(pending.findings.warnings):
                while self._pieces and not self.failure and self._read_piece(self._pieces[-1], most_records):
                    self._pieces.pop()
        except SourceError as error:
            self.failure = error
        entries = np.zeros(len(pending.seeds), ENTRY)
        entries["key"], entries["fate"] = mix(pending.seeds), np.frombuffer(pending.fates, np.uint8)
        stored = entries["fate"] == Fate.STORED
        entries["text_hash"][stored], entries["repaired"][stored] = _hash_and_repair(pending.texts)
        self.position += len(entries)
        return Batch(entries, pending.texts, pending.findings, pending.source_bytes)

    def _read_piece(self, piece: Piece, most_records: int) -> bool:
        """Whether the piece ended before the batch was full."""
        if self._records is None:
            self._index, self._bytes_left = 0, piece.size
            self._records = piece.records(self._advance)
        pending, salt = self._pending, int(derive_key("file", piece.name))
        seeds, fates, texts = pending.seeds, pending.fates, pending.texts
        first, first_text = len(seeds), len(texts)
        try:
            for position, text in self._records:
                if isinstance(text, Skip):
                    self._judge(text, piece, self._index + len(seeds) - first, position)
                    fates.append(text.fate)
                elif text:
                    fates.append(Fate.STORED)
                    texts.append(text)
                    pending.characters += len(text)
                else:
                    fates.append(Fate.EMPTY)
                seeds.append(salt ^ position)
                pending.characters += _RECORD_CHARACTERS
                if pending.characters >= self._batch_characters or len(seeds) >= most_records:
                    return False
        finally:
            self._index += len(seeds) - first
            pending.findings.records[piece.name] = (
                pending.findings.records.get(piece.name, 0) + len(seeds) - first
            )
            if len(texts) > first_text:
                pending.findings.files_with_text.add(piece.name)
        self._advance(self._bytes_left)
        self._records = None
        return True

    def _advance(self, size: int) -> None:
        size = min(size, self._bytes_left)  # A reader looks a little past its piece.
        self._bytes_left -= size
        self._pending.source_bytes += size

    def _judge(self, skip: Skip, piece: Piece, index: int, position: int) -> None:
        findings = self._pending.findings
        if skip.is_error and not self._skips_errors:
            raise SourceError(
                f"{describe_skip(skip, piece, index, position)}.\n"
                "To pass over bad records and count them, use --on-error skip"
            )
        findings.errors += skip.is_error
        if skip.fate == Fate.MISSING_TEXT and piece.is_first and piece.name not in findings.missing:
            findings.missing[piece.name] = describe_skip(skip, piece, index, position)


def _hash_and_repair(texts: list[str]) -> tuple[NDArray[np.uint64], list[bool]]:
    """Put U+FFFD for each lone surrogate, which no tokenizer takes. Gives the hashes, and which had one."""
    hashes, repaired = [], [False] * len(texts)
    for index, text in enumerate(texts):
        try:
            data = text.encode()
        except UnicodeEncodeError:
            texts[index], repaired[index] = SURROGATE.sub("\ufffd", text), True
            data = texts[index].encode()
        hashes.append(xxhash.xxh3_64_intdigest(data))
    return np.array(hashes, np.uint64), repaired
