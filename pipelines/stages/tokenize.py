"""Tokenize: turn one task's records into parts, taking from the cache whatever is there."""

import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardmill.pipelines import events
from shardmill.pipelines.cache import CACHE_VERSION, Findings, Receipt
from shardmill.pipelines.fingerprint import fingerprint_of
from shardmill.pipelines.sources.base import Fate, Task
from shardmill.pipelines.stages import parts
from shardmill.pipelines.stages.budget import UNLIMITED, Budget
from shardmill.pipelines.stages.parts import ENTRY, Entries, Part, Tokens, lay_out_part
from shardmill.pipelines.stages.reading import Batch, TaskReader
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.tokenizer import REFERENCE_LABEL, CheckedEncoder, engine_label
from shardmill.schemas.manifest import Checksum


class TokenizeTask(NamedTuple):
    number: int
    size: int
    pickled: bytes
    """Its pieces. They may be thousands, and every hand that passes the task on would pickle them anew."""
    budget: Budget | None
    """Under a limit: stop soon after this is spent, and leave it to the launcher whether an error matters."""

    @classmethod
    def of(cls, number: int, pieces: Task, budget: Budget | None = None) -> "TokenizeTask":
        return cls(number, sum(piece.size for piece in pieces), pickle.dumps(pieces), budget)


class Stored(NamedTuple):
    part: Part
    documents: int
    """Those that will be in a shard."""
    is_reused: bool


@dataclass
class Tokenized:
    """What one task read and stored."""

    number: int
    key: str
    is_lasting: bool
    """Whether a later build can find its parts."""
    parts: list[Stored] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    failure: str | None = None
    """The error that follows the last record, under a limit that may end before it."""


class _StaleCacheError(Exception):
    """The source now gives other records than those that were tokenized."""


def cache_key(recipe: Recipe, pieces: Task) -> str | None:
    """Stands for all that shapes these pieces' tokens. None if their content has no known identity."""
    identities, tokenizer = [piece.identity for piece in pieces], recipe.tokenizer
    shape = [CACHE_VERSION, tokenizer.identity.fingerprint, tokenizer.parse_special]
    return None if None in identities else fingerprint_of([*shape, identities])


def preload() -> None:
    """A worker that is sent this has imported all that a task needs."""


def tokenize(recipe: Recipe, task: TokenizeTask) -> Tokenized:
    try:
        return _Run(recipe, task, reuse=True).run()
    except _StaleCacheError:
        return _Run(recipe, task, reuse=False).run()


class _Run:
    def __init__(self, recipe: Recipe, task: TokenizeTask, reuse: bool) -> None:
        self._recipe, self._budget = recipe, task.budget
        self._engine = engine_label(recipe.tokenizer)
        pieces = pickle.loads(task.pickled)
        self._reader = TaskReader(pieces, recipe.settings.on_error == "skip", task.budget is not None)
        key, is_lasting = cache_key(recipe, pieces), True
        if key is None:
            key, is_lasting = fingerprint_of([recipe.output.location, task.number]), False
        self._result = Tokenized(task.number, key, is_lasting)
        self._reuse = reuse and is_lasting

    def run(self) -> Tokenized:
        first, is_last, unread = 0, False, []
        while not (is_last or self._reader.failure or self._is_spent):
            if receipt := self._find(first):
                self._count(receipt.source_bytes, self._documents(receipt), receipt.tokens, is_reused=True)
                unread.append(receipt)
            else:
                self._read_past(unread)
                receipt = self._make_part(first)
            part = Part(
                self._recipe.cache.part_location(self._result.key, receipt), receipt.records, receipt.tokens
            )
            if receipt.records:
                self._result.parts.append(Stored(part, self._documents(receipt), is_reused=bool(unread)))
            self._result.findings.add(receipt.findings)
            first, is_last = first + receipt.records, receipt.is_last
        if self._reader.position:  # An archive's checksum, at its end, vouches for what was read anew.
            self._read_past(unread)
        if self._reader.failure:
            self._result.failure = str(self._reader.failure)
        return self._result

    @property
    def _is_spent(self) -> bool:
        return bool(self._budget and self._budget.is_spent)

    def _find(self, first: int) -> Receipt | None:
        receipt = self._recipe.cache.find(self._result.key, first) if self._reuse else None
        if receipt and receipt.findings.errors and self._recipe.settings.on_error == "fail":
            return None
        # Whoever asks for the reference gets no other engine's ids.
        return receipt if receipt and receipt.engine in (REFERENCE_LABEL, self._engine) else None

    def _read_past(self, unread: list[Receipt]) -> None:
        """A compressed file has no way into its middle, so its cached records are read, but not encoded."""
        reader = self._reader
        for receipt in unread:
            digest, stop = 0, receipt.first + receipt.records
            while not reader.is_at_end and (receipt.is_last or reader.position < stop):
                digest += reader.read(UNLIMITED if receipt.is_last else stop - reader.position).digest()
                if reader.failure:
                    raise reader.failure
            if (reader.position, digest % 2**64) != (stop, receipt.text_digest):
                raise _StaleCacheError
        unread.clear()

    def _make_part(self, first: int) -> Receipt:
        recipe, reader = self._recipe, self._reader
        encoder = CheckedEncoder(recipe.tokenizer, recipe.workspace.draft)
        entries: list[Entries] = []
        buffers, findings = [], Findings()
        size = source_bytes = digest = 0
        while not entries or not (
            size >= parts.PART_BYTES or reader.is_at_end or reader.failure or self._is_spent
        ):
            batch = reader.read()
            if reader.failure and not self._budget:
                raise reader.failure
            buffers.append(self._encode(batch, encoder))
            entries.append(batch.entries)
            findings.add(batch.findings)
            size += buffers[-1].nbytes + batch.entries.nbytes
            source_bytes, digest = source_bytes + batch.source_bytes, digest + batch.digest()
        findings.sampled, findings.spelling_special = encoder.sampled, encoder.spelling_special

        batches = np.repeat(np.arange(len(entries)), [len(each) for each in entries])
        whole = np.concatenate([each.view(np.uint8) for each in entries]).view(ENTRY)
        entries.clear()
        tokens = Tokens(buffers, batches, whole["start"].astype(np.int64))
        whole["doc_id"], whole["token_hash"] = np.arange(len(whole)), tokens.hashes(whole["length"])
        chunks = lay_out_part(whole, tokens, recipe.dtype)
        lengths = whole["length"][whole["fate"] == Fate.STORED]
        receipt = Receipt(
            first=first,
            records=len(whole),
            tokens=int(lengths.sum()),
            documents=len(lengths),
            tokenless=int((lengths == 0).sum()),
            is_last=reader.is_at_end,
            source_bytes=source_bytes,
            text_digest=digest % 2**64,
            findings=findings,
            engine=self._engine,
            checksum=str(Checksum(*chunks)),
        )
        if receipt.records or receipt.is_last:
            recipe.cache.store(self._result.key, receipt, chunks)
        return receipt

    def _encode(self, batch: Batch, encoder: CheckedEncoder) -> memoryview:
        """The batch's tokens. Its entries get their places among them."""
        ids, lengths = encoder.encode(batch.texts)
        stored = batch.entries["fate"] == Fate.STORED
        batch.entries["length"][stored], batch.entries["start"][stored] = (
            lengths,
            np.cumsum(lengths) - lengths,
        )
        self._count(batch.source_bytes, int(np.count_nonzero(lengths + self._recipe.markers)), len(ids))
        return ids.astype(self._recipe.dtype).data

    def _documents(self, receipt: Receipt) -> int:
        return receipt.documents - (0 if self._recipe.markers else receipt.tokenless)

    def _count(self, source_bytes: int, documents: int, tokens: int, is_reused: bool = False) -> None:
        tokens += documents * self._recipe.markers
        events.emit(events.Read(source_bytes, documents, tokens, is_reused))
        if self._budget:
            self._budget = self._budget.less(documents, tokens)
