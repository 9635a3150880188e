"""A task's records, in batches that are ready to encode."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.pipelines.curation.minhash import HASHES
from shardmill.pipelines.curation.steps import CONTAMINATED, Steps
from shardmill.pipelines.curation.words import Words, in_groups, split_words
from shardmill.pipelines.kinds.base import Kind
from shardmill.pipelines.parts.cache import ReadStats
from shardmill.pipelines.parts.part_file import ENTRY, LOST
from shardmill.pipelines.parts.sidecars import EXAMPLES
from shardmill.pipelines.sources.base import Piece, ReadTask, describe_skip
from shardmill.pipelines.sources.left_out import counting_left_out
from shardmill.pipelines.sources.lost_records import FileWatch
from shardmill.pipelines.stages.tokenize.batch import RecordPlace, TextBatch
from shardmill.pipelines.stages.tokenize.budget import UNLIMITED
from shardmill.schemas.errors import SourceError
from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.records import SURROGATE, Document, Fields, Record, RecordStatus, Skip
from shardmill.schemas.settings import Settings

# The parser and the tokenizer each keep the CPU's caches for longer in a large batch.
BATCH_CHARACTERS = 2**22

# What a record weighs in a batch besides its text, so that a batch of empty records ends too.
_RECORD_CHARACTERS = 32


@dataclass
class _Pending:
    positions: list[int] = field(default_factory=list)
    salts: list[int] = field(default_factory=list)
    """Of each record's file."""
    statuses: bytearray = field(default_factory=bytearray)
    texts: list[str] = field(default_factory=list)
    characters: int = 0
    lost: list[int] = field(default_factory=list)
    """Which records lack a column."""
    stats: ReadStats = field(default_factory=ReadStats)
    source_bytes: int = 0
    places: list[RecordPlace] = field(default_factory=list)
    labels: list[Fields] = field(default_factory=list)


class TaskReader:
    """It opens nothing until a batch is asked for."""

    def __init__(
        self, task: ReadTask, steps: Steps, kind: Kind, settings: Settings, may_stop_early: bool
    ) -> None:
        self._steps, self._kind, self._signs = steps, kind, settings.dedup == "near"
        self._batch_characters = BATCH_CHARACTERS // (8 if may_stop_early else 1)
        self._pieces, self._skips_errors = list(reversed(task)), settings.on_error == "skip"
        self._records: Iterator[Record] | None = None
        self.watch: FileWatch
        self._from_path: Fields = {}
        self._bytes_read = 0
        self._index = self._bytes_left = 0  # in the piece that is open
        self._pending = _Pending()
        self.position = 0
        """Records given so far."""
        self.in_step = (0, 0)
        """Some of those records, and the bytes that hold them. A reader fills buffers, so it reads ahead."""
        self.failure: SourceError | None = None
        """What stopped the reading. The records before it are still given."""
        self.lost_file: SourceError | None = None
        """The first file without the needed columns that was passed over."""

    @property
    def is_at_end(self) -> bool:
        return not self._pieces

    def read(self, most_records: int = UNLIMITED) -> TextBatch:
        pending = self._pending = _Pending()
        try:
            with counting_left_out(pending.stats.left_out):
                while self._pieces and not self.failure and self._read_piece(self._pieces[-1], most_records):
                    self._pieces.pop()
        except SourceError as error:
            self.failure = error
        positions = np.array(pending.positions, np.uint64)
        entries = np.zeros(len(positions), ENTRY)
        entries["key"] = mix(np.array(pending.salts, np.uint64) ^ positions)
        entries["status"] = np.frombuffer(pending.statuses, np.uint8)
        stored = entries["status"] == RecordStatus.STORED
        for name, values in zip(
            ("text_hash", "detail", "repaired"), _hash_and_repair(pending.texts), strict=True
        ):
            entries[name][stored] = values
        if forms := self._kind.exact_forms(pending.texts):
            entries["detail"][np.flatnonzero(stored)[list(forms)]] = _hash_and_repair(list(forms.values()))[1]
        if keys := self._kind.validation_keys(pending.texts):
            entries["text_hash"][stored] = _hash_and_repair(list(keys))[0]
        entries["detail"][pending.lost] = LOST
        self.position += len(entries)
        batch = TextBatch(
            entries, positions, pending.texts, pending.stats, pending.source_bytes, places=pending.places
        )
        batch.labels = pending.labels
        if self._signs or self._steps.benchmarks:
            self._look_at_words(batch)
        return batch

    def _look_at_words(self, batch: TextBatch) -> None:
        entries, benchmarks = batch.entries, self._steps.benchmarks
        records = np.flatnonzero(entries["status"] == RecordStatus.STORED)
        signatures = np.zeros((len(entries), HASHES if self._signs else 0), np.uint8)
        for group in in_groups(batch.texts):
            documents, own = batch.texts[group], records[group]
            words = functools.cache(functools.partial(self._words_of, documents))
            for number, word, cause in benchmarks.overlaps(words()) if benchmarks else ():
                record = own.item(number)
                entries["status"][record], entries["detail"][record] = RecordStatus.CONTAMINATED, cause
                batch.stats.steps.count(CONTAMINATED)
                if len(batch.passages) < EXAMPLES:
                    batch.passages[record] = words().passage(
                        word, self._kind.compared_text(documents[number])
                    )
            if self._signs:
                signatures[own] = self._kind.signatures(documents, words)
        batch.signatures = signatures.tobytes()
        is_kept = entries["status"][records] == RecordStatus.STORED
        batch.texts = list(itertools.compress(batch.texts, is_kept))
        batch.labels = list(itertools.compress(batch.labels, is_kept))

    def _words_of(self, documents: list[str]) -> Words:
        return split_words(list(map(self._kind.compared_text, documents)))

    def _read_piece(self, piece: Piece, most_records: int) -> bool:
        """Whether the piece ended before the batch was full."""
        if self._records is None:
            self._index, self._bytes_left = 0, piece.size
            self._begin_file(piece, None)
            self._records = piece.records(self._advance, self._steps.columns_beside(self._from_path))
        pending = self._pending
        positions, statuses, texts = pending.positions, pending.statuses, pending.texts
        first, document_of = len(positions), self._steps.document_of
        step_stats, watch = pending.stats.steps, self.watch
        may_skip = self._kind.may_skip or bool(self._steps.partition_by)
        try:
            for record in self._records:
                if record.member != watch.member:
                    self._end_file()
                    watch = self._begin_file(piece, record.member)
                text, labels = document_of(record.fields, step_stats, self._from_path)
                if isinstance(text, Skip):
                    self._judge(text, piece, self._index + len(positions) - first, record)
                    statuses.append(text.status)
                elif text:
                    watch.has_columns = True
                    statuses.append(RecordStatus.STORED)
                    texts.append(text)
                    pending.labels.append(labels)
                    pending.characters += len(text)
                else:
                    watch.has_columns = True
                    statuses.append(RecordStatus.EMPTY)
                if may_skip:
                    pending.places.append(
                        (piece, self._index + len(positions) - first, record._replace(fields={}))
                    )
                positions.append(record.position)
                pending.characters += _RECORD_CHARACTERS
                if pending.characters >= self._batch_characters or len(positions) >= most_records:
                    return False
        finally:
            count = len(positions) - first
            self._index += count
            pending.salts += [salt_of(piece.shuffle_name)] * count
            pending.stats.records[piece.name] = pending.stats.records.get(piece.name, 0) + count
        self._end_file()
        self._advance(self._bytes_left)
        self._records = None
        return True

    def _advance(self, size: int) -> None:
        if (records := self.position + len(self._pending.positions)) > self.in_step[0]:
            self.in_step = records, self._bytes_read
        size = min(size, self._bytes_left)  # A reader looks a little past its piece.
        self._bytes_read += size
        self._bytes_left -= size
        self._pending.source_bytes += size

    def _judge(self, skip: Skip, piece: Piece, index: int, record: Record) -> None:
        stats = self._pending.stats
        if skip.is_error and not self._skips_errors:
            raise bad_record_error(skip, piece, index, record)
        stats.errors += skip.is_error
        self.watch.meet(skip, index, record, stats.lost)
        if skip.columns_found is not None:
            self._pending.lost.append(len(self._pending.positions))

    def _begin_file(self, piece: Piece, member: str | None) -> FileWatch:
        self.watch = FileWatch(piece, member, self._steps.text_columns)
        self._from_path = self._steps.from_path(piece, member)
        return self.watch

    def _end_file(self) -> None:
        """A piece of a large file counts as a file. It has megabytes, and the build stops all the sooner."""
        if error := self.watch.loss():
            if not self._skips_errors:
                raise error
            self.lost_file = self.lost_file or error
            self._pending.stats.errors += 1


def salt_of(shuffle_name: str) -> int:
    """A record's key is a hash of this and of its position."""
    return int(derive_key("file", shuffle_name))


def bad_record_error(skip: Skip, piece: Piece, index: int, record: Record) -> SourceError:
    stop = "" if "\n" in skip.cause else "."  # Further lines end in flags to paste.
    return SourceError(
        f"{describe_skip(skip, piece, index, record)}{stop}\n"
        "To pass over bad records and count them, use --on-error skip"
    )


def _hash_and_repair(texts: list[Document]) -> tuple[NDArray[Any], ...]:
    """Put U+FFFD for each lone surrogate, which no tokenizer takes.

    Gives the two halves of each text's hash, and which had one.
    """
    hashes, upper_halves, repaired = [], [], np.zeros(len(texts), bool)
    for index, text in enumerate(texts):
        try:
            data = text.encode() if isinstance(text, str) else text
        except UnicodeEncodeError:
            texts[index], repaired[index] = SURROGATE.sub("\ufffd", text), True
            data = texts[index].encode()
        hashes.append(xxhash.xxh3_64_intdigest(data))
        upper_halves.append(xxhash.xxh3_128_intdigest(data) >> 64)
    return np.array(hashes, np.uint64), np.array(upper_halves, np.uint64), repaired
