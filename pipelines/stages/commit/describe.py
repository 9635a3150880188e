"""Check that everything read is accounted for, and describe the dataset."""

import bisect
import collections
import dataclasses
import datetime
import itertools
import posixpath

import pyarrow as pa
from pydantic import TypeAdapter

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.partition_names import folders_of
from shardmill.pipelines.output.card import card_of_partition
from shardmill.pipelines.parts.corpus import SPLITS
from shardmill.pipelines.sources.left_out import LeftOut
from shardmill.pipelines.stages.commit.remarks import remarks_on, warnings_on
from shardmill.pipelines.stages.plan.planning import Plan, Section
from shardmill.pipelines.stages.write.shards import Written
from shardmill.pipelines.storage.arrow import store_batch
from shardmill.pipelines.storage.base import store_file
from shardmill.pipelines.storage.threads import map_in_threads
from shardmill.schemas.columns import format_version
from shardmill.schemas.errors import BuildError
from shardmill.schemas.files import ShardFile, StoredFile
from shardmill.schemas.io.urls import is_object_url
from shardmill.schemas.manifest import (
    CARD_FILE,
    MANIFEST_FILE,
    SOURCES_FILE,
    BadRecord,
    Counts,
    Manifest,
    Pointer,
    SourceIdentity,
    counts_of,
    seal_of,
)
from shardmill.schemas.records import RecordStatus
from shardmill.schemas.splits import LengthBin, Partition, Split, fingerprint_of_partition, length_edges

SOURCES_SCHEMA = pa.schema([("file", pa.string()), ("first_doc_id", pa.uint64()), ("records", pa.uint64())])
_SHARD_FIELDS = set(ShardFile.model_fields)


class _AstrayError(BuildError):
    pass


def describe(context: BuildContext, plan: Plan, written: Written) -> Manifest:
    """Write sources.arrow, finish build.json, and return the manifest."""
    try:
        manifest = _manifest(context, plan, written)
    except _AstrayError:
        plan.finished.discard()  # Any of it may come from the part that changed.
        raise
    info = context.workspace.read_build_info()
    elapsed = datetime.datetime.now(datetime.UTC) - context.started
    left_out = TypeAdapter(LeftOut).validate_python({"by_reason": info.get("left_out", {})})
    left_out.add(plan.corpus.stats.left_out)
    info |= {
        "seconds": round(elapsed.total_seconds(), 2),
        "reused_documents": plan.corpus.reused_documents,
        "reused_shards": written.reused,
        "merge_rounds": max(plan.rounds.values()),
        "plan_key": posixpath.basename(plan.finished.location),
        "left_out": dataclasses.asdict(left_out)["by_reason"],
        "remarks": [*left_out.lines(), *remarks_on(context, plan.corpus, info)],
        "warnings": warnings_on(plan.corpus),
    }
    context.workspace.write_build_info(info)
    return manifest


def _manifest(context: BuildContext, plan: Plan, written: Written) -> Manifest:
    tally, records = plan.tally, plan.corpus.stats.records
    fingerprint, partitions = plan.fingerprint(context), {}
    for name, sections in itertools.groupby(plan.sections(context), lambda section: section.partition):
        partitions[name] = _partition(context, plan, list(sections), written, fingerprint)
    counts = counts_of(partitions.values())
    _require_equal("documents", counts["documents"], sum(tally.statuses[each] for each in SPLITS.values()))
    _require_equal("records", sum(records.values()), tally.statuses.total())
    _require_equal("the tokens' hashes", written.digest, tally.digest)
    names, first_ids = list(records), list(itertools.accumulate(records.values(), initial=0))[:-1]

    def locate(doc_id: int, status: RecordStatus) -> BadRecord:
        file = bisect.bisect_right(first_ids, doc_id) - 1
        return BadRecord(file=names[file], record=doc_id - first_ids[file] + 1, reason=status.reason)

    def store_sources(seal: str) -> StoredFile:
        schema = SOURCES_SCHEMA.with_metadata({"seal": seal})
        batch = pa.record_batch([names, first_ids, list(records.values())], schema=schema)
        return store_batch(context.workspace.draft, SOURCES_FILE, batch)

    skipped = collections.Counter[str]()
    for status in sorted(tally.statuses.keys() - SPLITS.values()):
        skipped[status.reason] += tally.statuses[status]
    splits = partitions.pop("").splits if "" in partitions else {}
    manifest = Manifest(
        format_version=format_version(context.settings),
        fingerprint=fingerprint,
        dtype=context.tokenizer.identity.dtype,
        settings=context.settings,
        source=SourceIdentity(
            kind=context.source_kind,
            fingerprint=context.source_fingerprint,
            files=len(records),
            empty_files=list(records.values()).count(0),
            index=StoredFile(path=SOURCES_FILE, size=0, checksum=""),
        ),
        tokenizer=context.tokenizer.identity,
        counts=Counts(records=tally.statuses.total(), skipped=skipped, **counts),
        bad_records=[locate(*bad) for bad in tally.bad_records],
        recipe=list(context.recipe),
        dropped=list(plan.corpus.dropped),
        stop_ids=context.kind.stop_ids(context.tokenizer, context.workspace.draft),
        dedup_index=plan.corpus.dedup_index,
        splits=splits,
        partitions=partitions,
        pointers=_store_pointers(context, partitions),
    )
    manifest.source.index = store_sources(seal_of(manifest.model_dump_json()))
    return manifest


def _truncated(context: BuildContext, lengths: list[LengthBin]) -> tuple[int, int]:
    """The documents that are shortened to a row, and the tokens that they lose."""
    row_length = context.settings.max_seq_len
    longer = [each for each in lengths if each.up_to > row_length and context.kind.truncates]
    documents = sum(each.documents for each in longer)
    return documents, sum(each.tokens for each in longer) - documents * row_length


def _store_pointers(context: BuildContext, partitions: dict[str, Partition]) -> list[StoredFile]:
    """They hold nothing that changes, so the one manifest still commits the whole."""
    splits: dict[str, set[str]] = {}
    for name, partition in partitions.items():
        for folder in folders_of(name):
            splits.setdefault(folder, set()).update(partition.splits)
    files = {}
    for folder, names in splits.items():
        files[f"{folder}/{MANIFEST_FILE}"] = f"{Pointer(partition=folder).model_dump_json()}\n".encode()
        if context.settings.packing != "concat":
            files[f"{folder}/{CARD_FILE}"] = card_of_partition(sorted(names), folder in partitions)
    threads = 16 if is_object_url(context.output.location) else 1
    return map_in_threads(
        lambda path: store_file(context.workspace.draft, path, [files[path]]), list(files), threads
    )


def _partition(
    context: BuildContext, plan: Plan, sections: list[Section], written: Written, whole: str
) -> Partition:
    """`whole` is the dataset's fingerprint."""
    splits = {section.split: _split(context, plan, section, written) for section in sections}
    truncated = [_truncated(context, split.lengths) for split in splits.values()]
    return Partition(
        fingerprint=fingerprint_of_partition(whole, sections[0].partition),
        repaired=sum(plan.tally.repaired[each.split].item(each.number) for each in sections),
        with_special_tokens=sum(written.counts[each.folder]["with_special_tokens"] for each in sections),
        truncated_documents=sum(documents for documents, _ in truncated),
        truncated_tokens=sum(tokens for _, tokens in truncated),
        splits=splits,
    )


def _split(context: BuildContext, plan: Plan, section: Section, written: Written) -> Split:
    layout, sums = section.layout, plan.tally.lengths[section.split][section.number]
    documents, tokens = sums.sum(axis=1).tolist()
    bins = zip(length_edges(context.settings.max_seq_len), *sums.tolist(), strict=True)
    lengths = [LengthBin(up_to=edge, documents=count, tokens=total) for edge, count, total in bins if count]
    tokens -= _truncated(context, lengths)[1]
    counts = written.counts.get(section.folder, collections.Counter())
    files = layout.files(section.folder)
    _require_equal("shards", sum(path in written.files for path, _ in files), len(files))
    _require_equal("documents", counts["documents"], documents)
    _require_equal("tokens", counts["tokens"], tokens)
    return Split(
        documents=documents,
        tokens=tokens,
        padding=layout.rows * context.settings.max_seq_len - tokens,
        rows=layout.rows,
        rows_per_shard=layout.rows_per_shard,
        num_shards=layout.num_shards,
        segments=counts["segments"],
        cut_documents=counts["cut_documents"],
        trained_tokens=counts.get("trained_tokens"),
        lengths=lengths,
        files=[_shard_file(path, rows, *written.files[path]) for path, rows in files],
    )


def _shard_file(path: str, rows: int, size: int, checksum: str) -> ShardFile:
    """There may be hundreds of thousands, and a set of field names of its own would be a third of each."""
    return ShardFile.model_construct(_SHARD_FIELDS, path=path, size=size, checksum=checksum, rows=rows)


def _require_equal(what: str, found: int, planned: int) -> None:
    if found != planned:
        raise _AstrayError(
            f"{what} went astray: {found:,} were found, and {planned:,} planned. Nothing was published. "
            "If a part changed during the build, the same command will make it again"
        )
