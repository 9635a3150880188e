"""Turn one task's records into parts, taking from the cache whatever is there."""

import functools
import math
import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.partition_names import PartitionNames
from shardmill.pipelines.kinds.base import DocumentEncoder
from shardmill.pipelines.parts import part_file
from shardmill.pipelines.parts.cache import CACHE_VERSION, PartMeta, ReadStats, TokenCache
from shardmill.pipelines.parts.part_file import ENTRY, Entries, Part, Tokens, lay_out_part
from shardmill.pipelines.parts.sidecars import PARTITIONS_SUFFIX, PASSAGES_SUFFIX, SIGNATURES_SUFFIX, Sidecars
from shardmill.pipelines.runtime import events
from shardmill.pipelines.runtime.pool import tokenizer_threads
from shardmill.pipelines.sources.base import ReadTask
from shardmill.pipelines.stages.tokenize.background import BackgroundCalls
from shardmill.pipelines.stages.tokenize.batch import TextBatch
from shardmill.pipelines.stages.tokenize.budget import UNLIMITED, Budget
from shardmill.pipelines.stages.tokenize.reading import TaskReader, bad_record_error
from shardmill.pipelines.stages.tokenize.rename import names_of, renamed
from shardmill.pipelines.tokenizer import REFERENCE_LABEL, engine_label
from shardmill.schemas.files import Checksum
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.records import MOST_LOST_SHARE, RecordStatus, Skip

_BATCHES_AHEAD = 3
_LEAST_PART_BYTES = 2**24


class TokenizeTask(NamedTuple):
    number: int
    size: int
    pickled: bytes
    """Its pieces. They may be thousands, and every hand that passes the task on would pickle them anew."""
    budget: Budget | None
    """Under a limit: stop soon after this is spent, and leave it to the launcher whether an error matters."""

    @classmethod
    def of(cls, number: int, pieces: ReadTask, budget: Budget | None = None) -> "TokenizeTask":
        return cls(number, sum(piece.size for piece in pieces), pickle.dumps(pieces), budget)


class Stored(NamedTuple):
    part: Part
    documents: int
    """Those that will be in a shard."""
    is_reused: bool
    lost_records: int


@dataclass
class Tokenized:
    """What one task read and stored."""

    number: int
    key: str
    parts: list[Stored] = field(default_factory=list)
    stats: ReadStats = field(default_factory=ReadStats)
    failure: str | None = None
    """The error that follows the last record, under a limit that may end before it."""
    records_before_failure: int = UNLIMITED
    """Of a document that the encoder skips, which is found only after later records have been read."""


class _StaleCacheError(Exception):
    """The source now gives other records than those that were tokenized."""


def cache_key(context: BuildContext, pieces: ReadTask) -> str | None:
    """Stands for all that shapes these pieces' tokens. None if their content has no known identity."""
    identities, tokenizer = [piece.identity for piece in pieces], context.tokenizer
    shape = [
        CACHE_VERSION,
        tokenizer.identity.fingerprint,
        tokenizer.parse_special,
        context.steps.fingerprints,
        context.settings.kind,
        context.kind.fingerprint,
        list(map(context.steps.from_path, pieces)),
    ]
    if context.has_single_use_tokens:
        # A build may be killed between publishing and deleting them. And adding --overwrite starts afresh.
        shape += [context.earlier_build, context.output.overwrite]
    return None if None in identities else fingerprint_of([*shape, identities])


def preload() -> None:
    """A worker that is sent this has imported all that a task needs."""


def tokenize(context: BuildContext, task: TokenizeTask) -> Tokenized:
    try:
        return _Run(context, task, reuse=True).run()
    except _StaleCacheError:
        return _Run(context, task, reuse=False).run()


@functools.lru_cache(maxsize=1)
def _names_met(build_id: str) -> PartitionNames:
    """By this process's tasks, which so refuse too many long before the Partition stage would."""
    return PartitionNames()


class _Run:
    def __init__(self, context: BuildContext, task: TokenizeTask, reuse: bool) -> None:
        self._context, self._budget = context, task.budget
        self._engine = engine_label(context.tokenizer)
        pieces = pickle.loads(task.pickled)
        self._reader = TaskReader(
            pieces, context.steps, context.kind, context.settings, task.budget is not None
        )
        self._names = names_of(pieces)
        wanted = {
            SIGNATURES_SUFFIX: context.settings.dedup == "near",
            PASSAGES_SUFFIX: context.steps.benchmarks,
            PARTITIONS_SUFFIX: context.steps.partition_by,
        }
        self._name_partition = None
        if partition_by := context.steps.partition_by:
            # Under a limit, a name may be that of a record past it.
            met = None if task.budget else _names_met(context.workspace.build_id)
            self._name_partition = functools.partial(partition_by.name_of, met=met)
        self._sidecars = list(filter(wanted.get, wanted))
        key = cache_key(context, pieces)
        is_lasting = key is not None and not context.has_single_use_tokens
        self._cache = context.cache if is_lasting else TokenCache.single_use(context.workspace)
        self._result = Tokenized(task.number, key or fingerprint_of(task.number))
        self._reuse = reuse and key is not None
        # Then one thread reads, one encodes and one stores. A limit or a bad document stops the reading
        # from within the encoding, so there it must not be ahead.
        self._has_threads = tokenizer_threads() > 1 and not (task.budget or context.kind.may_skip)
        # Nothing overlaps the storing of the last part, so a modest file gets smaller ones.
        modest = max(math.isqrt(task.size * 2**22), _LEAST_PART_BYTES)
        self._part_bytes = min(modest, part_file.PART_BYTES) if self._has_threads else part_file.PART_BYTES

    def run(self) -> Tokenized:
        first, is_last, unread, metas = 0, False, [], []
        with BackgroundCalls(1 if self._has_threads else 0) as storing:
            while not (is_last or self._reader.failure or self._is_spent):
                if meta := self._find(first):
                    self._count(meta.source_bytes, self._documents(meta), meta.tokens, is_reused=True)
                    unread.append(meta)
                else:
                    self._read_past(unread)
                    meta = self._make_part(first, storing)
                self._check_special_tokens(meta.stats)
                metas.append((meta, bool(unread)))
                if not self._budget:  # Or the limit may come before these records.
                    _refuse_known_loss(self._context, self._result.number, meta)
                first, is_last = first + meta.records, meta.is_last
        for meta, is_reused in metas:
            part = Part(self._cache.part_location(self._result.key, meta), meta.records, meta.tokens)
            if meta.records:
                self._result.parts.append(
                    Stored(part, self._documents(meta), is_reused, meta.stats.lost.count)
                )
            self._result.stats.add(meta.stats)
        if self._reader.position:  # An archive's checksum, at its end, vouches for what was read anew.
            self._read_past(unread)
        if self._reader.failure:
            self._result.failure = str(self._reader.failure)
        return self._result

    @property
    def _is_spent(self) -> bool:
        return bool(self._budget and self._budget.is_spent)

    def _check_special_tokens(self, stats: ReadStats) -> None:
        """One part can show it, hours before the corpus ends. Under a limit, the part may lie beyond that."""
        if not self._budget and stats.special_tokens.is_large:
            self._context.check_special_tokens(stats.special_tokens, list(stats.records))

    def _find(self, first: int) -> PartMeta | None:
        meta = self._cache.find(self._result.key, first, self._sidecars) if self._reuse else None
        if meta and meta.stats.errors and self._context.settings.on_error == "fail":
            return None
        # Whoever asks for the reference gets no other engine's ids.
        if not meta or meta.engine not in (REFERENCE_LABEL, self._engine):
            return None
        if meta.names != self._names:
            key, dtype = self._result.key, self._context.part_dtype
            return renamed(self._cache, key, meta, self._names, self._sidecars, dtype)
        return meta

    def _read_past(self, unread: list[PartMeta]) -> None:
        """A compressed file has no way into its middle, so its cached records are read, but not encoded."""
        reader = self._reader
        for meta in unread:
            digest, stop = 0, meta.first + meta.records
            while not reader.is_at_end and (meta.is_last or reader.position < stop):
                digest += reader.read(UNLIMITED if meta.is_last else stop - reader.position).digest()
                if reader.failure:
                    raise reader.failure
            if (reader.position, digest % 2**64) != (stop, meta.text_digest):
                raise _StaleCacheError
        unread.clear()

    def _make_part(self, first: int, storing: BackgroundCalls) -> PartMeta:
        """Its checksum is set once `storing` has done."""
        context, reader = self._context, self._reader
        encoder = context.kind.encoder(context.tokenizer, context.workspace.draft)
        entries: list[Entries] = []
        buffers: list[memoryview] = []
        stats, sidecars = ReadStats(), Sidecars()
        size = source_bytes = digest = 0

        def encode(batch: TextBatch) -> None:
            nonlocal size
            buffers.append(self._encode(batch, encoder))
            entries.append(batch.entries)
            stats.add(batch.stats)
            sidecars.add(len(batch.entries), batch.signatures, batch.passages, batch.partitions)
            size += buffers[-1].nbytes + batch.entries.nbytes

        with BackgroundCalls(_BATCHES_AHEAD if self._has_threads else 0) as encoding:
            while True:
                batch = reader.read()
                if reader.failure and not self._budget:
                    raise reader.failure
                source_bytes, digest = source_bytes + batch.source_bytes, digest + batch.digest()
                encoding.call(encode, batch)
                if size >= self._part_bytes or reader.is_at_end or reader.failure or self._is_spent:
                    break
        stats.special_tokens = encoder.sample

        batches = np.repeat(np.arange(len(entries)), [len(each) for each in entries])
        whole = np.concatenate([each.view(np.uint8) for each in entries]).view(ENTRY)
        entries.clear()
        lengths = whole["length"][whole["status"] == RecordStatus.STORED]
        meta = PartMeta(
            first=first,
            records=len(whole),
            tokens=int(lengths.sum()),
            documents=len(lengths),
            tokenless=int((lengths == 0).sum()),
            is_last=reader.is_at_end,
            source_bytes=source_bytes,
            text_digest=digest % 2**64,
            names=self._names,
            stats=stats,
            engine=self._engine,
            checksum="",
        )
        storing.call(
            self._store, meta, whole, Tokens(buffers, batches, whole["start"].astype(np.int64)), sidecars
        )
        return meta

    def _store(self, meta: PartMeta, entries: Entries, tokens: Tokens, sidecars: Sidecars) -> None:
        entries["doc_id"], entries["token_hash"] = np.arange(len(entries)), tokens.hashes(entries["length"])
        chunks = lay_out_part(entries, tokens, self._context.part_dtype)
        meta.checksum = str(Checksum(*chunks))
        if meta.records or meta.is_last:
            self._cache.store(self._result.key, meta, chunks, sidecars.files(self._sidecars))

    def _encode(self, batch: TextBatch, encoder: DocumentEncoder) -> memoryview:
        ids, bad = batch.encode(encoder, self._context.columns, self._name_partition)
        lengths = batch.entries["length"][batch.entries["status"] == RecordStatus.STORED]
        if bad and self._context.settings.on_error == "fail":
            self._fail(batch, *bad[0])
        documents = int(np.count_nonzero(lengths + self._context.markers))
        self._count(batch.source_bytes, documents, int(lengths.sum()))
        return ids.astype(self._context.part_dtype).data

    def _fail(self, batch: TextBatch, record: int, skip: Skip) -> None:
        self._reader.failure = bad_record_error(skip, *batch.places[record])
        self._result.records_before_failure = self._reader.position - len(batch.entries) + record
        if not self._budget:
            raise self._reader.failure

    def _documents(self, meta: PartMeta) -> int:
        return meta.documents - (0 if self._context.markers else meta.tokenless)

    def _count(self, source_bytes: int, documents: int, tokens: int, is_reused: bool = False) -> None:
        tokens += documents * self._context.markers
        events.emit(events.Read(source_bytes, documents, tokens, is_reused))
        if self._budget:
            self._budget = self._budget.less(documents, tokens)


def _refuse_known_loss(context: BuildContext, task: int, meta: PartMeta) -> None:
    """Stop a build that would drop over 1% of its corpus unasked, as soon as that is known.

    Until all records are counted, a stored part's share of the corpus is that of its bytes.
    Tasks may be on any machine, so each part that loses much leaves an empty file, named for how much.
    """
    lost, size = meta.stats.lost, context.corpus_bytes
    if context.settings.on_error == "skip" or not size or lost.count <= MOST_LOST_SHARE * meta.records:
        return
    storage, folder = context.workspace.storage, f"{context.workspace.scratch}/lost"
    name = f"{task}-{meta.first}-{meta.source_bytes * lost.count // meta.records}"
    storage.write(f"{folder}/{name}", [], staging=context.workspace.scratch)
    # A task may run twice.
    by_part = dict(name.rsplit("-", 1) for name in storage.sizes(folder))
    lost.refuse_many(sum(map(int, by_part.values())) / size)
