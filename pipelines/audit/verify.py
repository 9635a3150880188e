"""Check every file of a dataset against its manifest, and the manifest's counts against the files."""

import collections
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.dropped import count_reasons, lists_of
from shardmill.schemas.columns import LOSS_MASK, columns_for, count_values
from shardmill.schemas.errors import DatasetError
from shardmill.schemas.files import ShardFile, StoredFile
from shardmill.schemas.manifest import DROPPED_FOLDER, MANIFEST_FILE, Manifest
from shardmill.schemas.records import LISTED
from shardmill.schemas.shard import Shard

_SEGMENT_COLUMNS = ("doc_lengths", "doc_ids", "doc_offsets")


class Problem(NamedTuple):
    path: str
    message: str


class SampledSegment(NamedTuple):
    """One segment of a document that was asked for."""

    doc_id: int
    offset: int
    ids: list[int]
    """With the bits of their flags, such as `TRAINED`."""
    partition: str
    """Its name in the whole dataset, or nothing."""


@dataclass
class Scan:
    problems: list[Problem] = field(default_factory=list)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    segments: list[SampledSegment] = field(default_factory=list)


def scan_dataset(dataset: Dataset, workers: int, wanted: NDArray[np.uint64]) -> Scan:
    """`wanted` are documents whose tokens are to be kept."""
    manifest, whole, lists = dataset.manifest, Scan(), {file.path for file in lists_of(dataset.manifest)}

    def scan(file: StoredFile) -> Scan:
        try:
            if isinstance(file, ShardFile):
                return _scan_shard(manifest, dataset.shard(file), file.path, wanted)
            if file.path in lists:
                return Scan(counts=count_reasons(dataset, file))
            dataset.read(file)
            return Scan()
        except (DatasetError, OSError) as error:
            return Scan([Problem(file.path, str(error))])

    found: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    # Threads are enough: the checksum, NumPy and the network all let go of the GIL.
    with ThreadPool(workers) as threads:
        for file, result in zip(manifest.files(), threads.imap(scan, manifest.files()), strict=True):
            whole.problems += result.problems
            whole.segments += result.segments
            found[_group_of(file.path)].update(result.counts)
    bad = {_group_of(problem.path) for problem in whole.problems}
    for what, listed, actual, basis in _sums(dataset, found, bad):
        if listed is not None and listed != actual:
            whole.problems.append(
                Problem(MANIFEST_FILE, f"{MANIFEST_FILE} gives {what} as {listed:,}, but {basis} {actual:,}")
            )
    for path in dataset.stray_shards():
        whole.problems.append(
            Problem(path, f"{path} is not in the manifest, and other tools may read it; remove it")
        )
    if _group_of(manifest.source.index.path) not in bad and not dataset.has_its_seal():
        message = f"{MANIFEST_FILE} has other counts or settings than the build wrote; copy it again"
        whole.problems.insert(0, Problem(MANIFEST_FILE, message))
    return whole


def _group_of(path: str) -> str:
    """Of the files whose counts are added up."""
    return posixpath.dirname(path) or path


def _scan_shard(manifest: Manifest, shard: Shard, path: str, wanted: NDArray[np.uint64]) -> Scan:
    values, starts = shard.values(), shard.segment_starts()
    ids, lengths, doc_ids, offsets = (values[name] for name in ("input_ids", *_SEGMENT_COLUMNS))
    flaws = list(_flaws(manifest, shard, starts))
    if LOSS_MASK.name in values:
        flaws += _mask_flaws(shard, values[LOSS_MASK.name], starts)
    for column in columns_for(manifest.settings):
        if column.bit and len(wanted):
            ids = ids | values[column.name].astype(np.uint32) * np.uint32(column.bit)
    partition = posixpath.join(manifest.partition, posixpath.dirname(posixpath.dirname(path))).rstrip("/")
    segments = [
        SampledSegment(
            int(doc_ids[at]), int(offsets[at]), ids[starts[at] : starts[at] + lengths[at]].tolist(), partition
        )
        for at in np.flatnonzero(np.isin(doc_ids, wanted))
    ]
    counts = collections.Counter(count_values(values, manifest.settings.max_seq_len))
    return Scan([Problem(path, f"{path} {flaw}") for flaw in flaws], counts, segments)


def _flaws(manifest: Manifest, shard: Shard, starts: NDArray[np.int64]) -> Iterator[str]:
    settings, tokenizer = manifest.settings, manifest.tokenizer
    lengths, doc_ids, offsets = (shard.lists[name] for name in _SEGMENT_COLUMNS)
    ids, ends = shard.input_ids.reshape(-1), starts + lengths
    if (largest := int(ids.max())) >= tokenizer.vocab_size:
        yield f"has the id {largest:,}, and the tokenizer has only {tokenizer.vocab_size:,}"
    if not shard.filled.all() or not lengths.all():
        yield "has an empty row or segment"
        return
    if doc_ids.max() >= manifest.counts.records:
        yield f"has the document {doc_ids.max():,}, and only {manifest.counts.records:,} records were read"
    if settings.bos and (ids[starts[offsets == 0]] != tokenizer.bos_id).any():
        yield "has a document that does not start with BOS"
    # A segment that ends before its row does is its document's last.
    if settings.eos and (ids[ends[ends % settings.max_seq_len != 0] - 1] != tokenizer.eos_id).any():
        yield "has a document that does not end with EOS"
    padded = np.flatnonzero(shard.filled < settings.max_seq_len)
    if any((shard.input_ids[row, shard.filled[row] :] != tokenizer.pad_id).any() for row in padded):
        yield f"has padding other than the id {tokenizer.pad_id}"


def _mask_flaws(shard: Shard, mask: NDArray[np.bool_], starts: NDArray[np.int64]) -> Iterator[str]:
    rows = mask.reshape(shard.input_ids.shape)
    if any(row[filled:].any() for row, filled in zip(rows, shard.filled.tolist(), strict=True)):
        yield "has a loss mask that trains on padding"
    if shard.lists["doc_lengths"].all() and not np.logical_or.reduceat(mask, starts).all():
        yield "has a conversation with no trained token"
    # Only a document that is trained on whole, as plain text is, may be split.
    elif (
        shard.lists["doc_offsets"].any()
        and (np.add.reduceat(mask, starts, dtype=np.int64) != shard.lists["doc_lengths"])[
            shard.lists["doc_offsets"] > 0
        ].any()
    ):
        yield "has a conversation that is split across rows"


def _sums(
    dataset: Dataset, found: dict[str, Any], bad: set[str]
) -> Iterator[tuple[str, int | None, int, str]]:
    """Each count that the manifest gives, what it has to equal, and where that comes from."""
    manifest, counts = dataset.manifest, dataset.manifest.counts
    splits, dropped = dataset.all_splits.values(), manifest.at_top(DROPPED_FOLDER)
    yield (
        "counts.records",
        counts.records,
        counts.documents + sum(counts.skipped.values()),
        "documents and skipped make",
    )
    yield "counts.documents", counts.documents, sum(split.documents for split in splits), "the splits have"
    yield "counts.tokens", counts.tokens, sum(split.tokens for split in splits), "the splits have"
    for name, split in dataset.all_splits.items():
        room = split.rows * manifest.settings.max_seq_len
        yield f"splits.{name}.padding", split.padding, room - split.tokens, "its rows and tokens leave"
        for count, actual in found[name].items() if name not in bad else ():
            yield f"splits.{name}.{count}", getattr(split, count), actual, "the shards hold"
    for reason in (status.reason for status in LISTED if dropped not in bad):
        listed = found[dropped][reason]
        yield f"counts.skipped.{reason}", counts.skipped.get(reason, 0), listed, f"{DROPPED_FOLDER}/ lists"
    if lengths := [each for split in splits for each in split.lengths]:
        lost = sum(each.tokens for each in lengths) - counts.tokens
        yield "counts.truncated_tokens", counts.truncated_tokens, lost, "the documents' lengths leave"
    if _group_of(manifest.source.index.path) not in bad:
        records = dataset.sources.records
        yield "counts.records", counts.records, int(records.sum()), "sources.arrow has"
        yield "source.files", manifest.source.files, len(records), "sources.arrow has"
