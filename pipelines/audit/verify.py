"""Check every file of a dataset against its manifest, and the manifest's counts against the files."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.dropped import count_reasons, lists_of
from shardmill.schemas.arrow import count_segments
from shardmill.schemas.conversations import TRAINED
from shardmill.schemas.errors import DatasetError
from shardmill.schemas.manifest import DROPPED_FOLDER, MANIFEST_FILE, Manifest, ShardFile, StoredFile
from shardmill.schemas.records import LISTED
from shardmill.schemas.shard import Shard


class Problem(NamedTuple):
    path: str
    message: str


class SampledSegment(NamedTuple):
    """One segment of a document that was asked for."""

    doc_id: int
    offset: int
    ids: list[int]
    """With the bit `TRAINED`, in a dataset that has masks."""


@dataclass
class Scan:
    problems: list[Problem] = field(default_factory=list)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    segments: list[SampledSegment] = field(default_factory=list)


def scan_dataset(dataset: Dataset, workers: int, wanted: NDArray[np.uint64]) -> Scan:
    """`wanted` are documents whose tokens are to be kept."""
    manifest, whole, lists = dataset.manifest, Scan(), lists_of(dataset.manifest)

    def scan(file: StoredFile) -> Scan:
        try:
            if isinstance(file, ShardFile):
                return _scan_shard(manifest, dataset.shard(file), file.path, wanted)
            if file in lists:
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
            found[file.path.partition("/")[0]].update(result.counts)
    bad = {problem.path.partition("/")[0] for problem in whole.problems}
    for what, listed, actual, basis in _sums(dataset, found, bad):
        if listed is not None and listed != actual:
            whole.problems.append(
                Problem(MANIFEST_FILE, f"{MANIFEST_FILE} gives {what} as {listed:,}, but {basis} {actual:,}")
            )
    for path in dataset.stray_shards():
        whole.problems.append(
            Problem(path, f"{path} is not in the manifest, and other tools may read it; remove it")
        )
    if manifest.source.index.path not in bad and not dataset.has_its_seal():
        message = f"{MANIFEST_FILE} has other counts or settings than the build wrote; copy it again"
        whole.problems.insert(0, Problem(MANIFEST_FILE, message))
    return whole


def _scan_shard(manifest: Manifest, shard: Shard, path: str, wanted: NDArray[np.uint64]) -> Scan:
    lengths, doc_ids, offsets = shard.columns
    starts, ids = shard.segment_starts(), shard.input_ids.reshape(-1)
    problems = [Problem(path, f"{path} {flaw}") for flaw in _flaws(manifest, shard, starts)]
    counts = count_segments(lengths, offsets, manifest.settings.max_seq_len)
    if (mask := shard.loss_mask()) is not None:
        counts["trained_tokens"] = int(np.count_nonzero(mask))
        problems += [Problem(path, f"{path} {flaw}") for flaw in _mask_flaws(shard, mask, starts)]
        ids = ids | mask * np.uint32(TRAINED) if len(wanted) else ids
    segments = [
        SampledSegment(
            int(doc_ids[at]), int(offsets[at]), ids[starts[at] : starts[at] + lengths[at]].tolist()
        )
        for at in np.flatnonzero(np.isin(doc_ids, wanted))
    ]
    return Scan(problems, collections.Counter(counts), segments)


def _flaws(manifest: Manifest, shard: Shard, starts: NDArray[np.int64]) -> Iterator[str]:
    settings, tokenizer = manifest.settings, manifest.tokenizer
    lengths, doc_ids, offsets = shard.columns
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
    if shard.columns[0].all() and not np.logical_or.reduceat(mask, starts).all():
        yield "has a conversation with no trained token"
    if shard.columns[2].any():
        yield "has a conversation that is split across rows"


def _sums(
    dataset: Dataset, found: dict[str, Any], bad: set[str]
) -> Iterator[tuple[str, int | None, int, str]]:
    """Each count that the manifest gives, what it has to equal, and where that comes from."""
    manifest, counts = dataset.manifest, dataset.manifest.counts
    splits = manifest.splits.values()
    yield (
        "counts.records",
        counts.records,
        counts.documents + sum(counts.skipped.values()),
        "documents and skipped make",
    )
    yield "counts.documents", counts.documents, sum(split.documents for split in splits), "the splits have"
    yield "counts.tokens", counts.tokens, sum(split.tokens for split in splits), "the splits have"
    for name, split in manifest.splits.items():
        room = split.rows * manifest.settings.max_seq_len
        yield f"splits.{name}.padding", split.padding, room - split.tokens, "its rows and tokens leave"
        for count, actual in found[name].items() if name not in bad else ():
            yield f"splits.{name}.{count}", getattr(split, count), actual, "the shards hold"
    for reason in (status.reason for status in LISTED if DROPPED_FOLDER not in bad):
        listed = found[DROPPED_FOLDER][reason]
        yield f"counts.skipped.{reason}", counts.skipped.get(reason, 0), listed, f"{DROPPED_FOLDER}/ lists"
    if lengths := [each for split in splits for each in split.lengths]:
        lost = sum(each.tokens for each in lengths) - counts.tokens
        yield "counts.truncated_tokens", counts.truncated_tokens, lost, "the documents' lengths leave"
    if manifest.source.index.path not in bad:
        records = dataset.sources.records
        yield "counts.records", counts.records, int(records.sum()), "sources.arrow has"
        yield "source.files", manifest.source.files, len(records), "sources.arrow has"
