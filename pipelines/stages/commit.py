"""Commit: check that everything read is accounted for, describe the dataset, and publish it."""

import bisect
import collections
import datetime
import itertools
import json
from collections.abc import Iterable

import pyarrow as pa

from shardmill.pipelines.card import CARD_FILE, is_current
from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.stages.corpus import SPLITS, Corpus
from shardmill.pipelines.stages.plan import Layout, Plan
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.write import Written
from shardmill.pipelines.storage.arrow import store_batch
from shardmill.pipelines.tokenizer import special_token_warnings
from shardmill.schemas.arrow import SOURCES_SCHEMA
from shardmill.schemas.errors import BuildError
from shardmill.schemas.manifest import (
    BUILD_FILE,
    SOURCES_FILE,
    BadRecord,
    Counts,
    LengthBin,
    Manifest,
    SourceIdentity,
    Split,
    StoredFile,
    length_edges,
    seal_of,
)
from shardmill.schemas.quantities import plural


def commit(recipe: Recipe, plan: Plan, written: Iterable[Written]) -> None:
    output, workspace = recipe.output, recipe.workspace
    try:
        if not output.is_published():
            workspace.require_ticket()
            written = list(written)
            manifest = _describe(recipe, plan, written)
            _finish_report(recipe, plan, manifest, _add_counts(written))
            workspace.storage.delete_folder(workspace.scratch)
            output.publish(manifest)
    except (BuildError, FileNotFoundError):
        if not output.is_published():  # Or a twin of this task has finished, and removed the draft.
            workspace.require_ticket()
            raise
    recipe.cache.remove(
        key for key, lasts in plan.corpus.cache_keys.items() if recipe.remove_cache or not lasts
    )
    output.clean_up()


def _add_counts(written: list[Written]) -> collections.Counter[str]:
    return sum((each.counts for each in written), collections.Counter[str]())


def _finish_report(recipe: Recipe, plan: Plan, manifest: Manifest, counts: collections.Counter[str]) -> None:
    """The launcher has begun build.json."""
    storage, location = recipe.workspace.storage, f"{recipe.workspace.draft}/{BUILD_FILE}"
    report = json.loads(storage.read(location))
    elapsed = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(report["started"])
    report |= {
        "seconds": round(elapsed.total_seconds(), 2),
        "reused_documents": plan.corpus.reused_documents,
        "merge_rounds": plan.rounds,
        "warnings": [*report.get("warnings", []), *_warnings(recipe, plan.corpus, manifest, counts)],
    }
    storage.write(location, [json.dumps(report, indent=2).encode(), b"\n"])


def _describe(recipe: Recipe, plan: Plan, written: list[Written]) -> Manifest:
    """Write sources.arrow, and return the manifest."""
    tally, records = plan.tally, plan.corpus.findings.records
    splits = {
        name: _split(recipe, plan, name, layout, written) for name, layout in plan.layouts(recipe).items()
    }
    _require_equal("records", sum(records.values()), tally.fates.total())
    _require_equal("the tokens' hashes", sum(each.digest for each in written) % 2**64, tally.digest)
    names, first_ids = list(records), list(itertools.accumulate(records.values(), initial=0))[:-1]

    def locate(doc_id: int, fate: Fate) -> BadRecord:
        file = bisect.bisect_right(first_ids, doc_id) - 1
        return BadRecord(file=names[file], record=doc_id - first_ids[file] + 1, reason=fate.name.lower())

    def store_sources(seal: str) -> StoredFile:
        schema = SOURCES_SCHEMA.with_metadata({"seal": seal})
        batch = pa.record_batch([names, first_ids, list(records.values())], schema=schema)
        return store_batch(recipe.workspace.draft, SOURCES_FILE, batch)

    truncated = [_truncated(recipe, split.lengths) for split in splits.values()]
    manifest = Manifest(
        format_version=1,
        fingerprint=plan.fingerprint(recipe),
        dtype=recipe.tokenizer.identity.dtype,
        settings=recipe.settings,
        source=SourceIdentity(
            kind=recipe.source_kind,
            fingerprint=recipe.source_fingerprint,
            files=len(records),
            empty_files=list(records.values()).count(0),
            index=StoredFile(path=SOURCES_FILE, size=0, checksum=""),
        ),
        tokenizer=recipe.tokenizer.identity,
        counts=Counts(
            records=tally.fates.total(),
            documents=sum(split.documents for split in splits.values()),
            tokens=sum(split.tokens for split in splits.values()),
            skipped={
                fate.name.lower(): n for fate, n in sorted(tally.fates.items()) if fate not in SPLITS.values()
            },
            repaired=tally.repaired,
            with_special_tokens=_add_counts(written)["with_special_tokens"],
            truncated_documents=sum(documents for documents, _ in truncated),
            truncated_tokens=sum(tokens for _, tokens in truncated),
        ),
        bad_records=[locate(*bad) for bad in tally.bad_records],
        splits=splits,
    )
    manifest.source.index = store_sources(seal_of(manifest.model_dump_json()))
    return manifest


def _truncated(recipe: Recipe, lengths: list[LengthBin]) -> tuple[int, int]:
    """The documents that `pad` shortens, and the tokens that they lose."""
    row_length = recipe.settings.max_seq_len
    longer = [each for each in lengths if each.up_to > row_length and recipe.settings.packing == "pad"]
    documents = sum(each.documents for each in longer)
    return documents, sum(each.tokens for each in longer) - documents * row_length


def _split(recipe: Recipe, plan: Plan, name: str, layout: Layout, written: list[Written]) -> Split:
    written = [each for each in written if each.split == name]
    documents, tokens = plan.tally.fates[SPLITS[name]], int(plan.tally.bucket_tokens[name].sum())
    bins = zip(length_edges(recipe.settings.max_seq_len), *plan.tally.lengths[name].tolist(), strict=True)
    lengths = [LengthBin(up_to=edge, documents=count, tokens=total) for edge, count, total in bins if count]
    tokens -= _truncated(recipe, lengths)[1]
    files = {file.path: file for each in written for file in each.files}
    counts = _add_counts(written)
    _require_equal("documents", counts["documents"], documents)
    _require_equal("tokens", counts["tokens"], tokens)
    _require_equal("rows", sum(file.rows for file in files.values()), layout.rows)
    return Split(
        documents=documents,
        tokens=tokens,
        padding=layout.rows * recipe.settings.max_seq_len - tokens,
        rows=layout.rows,
        rows_per_shard=layout.rows_per_shard,
        num_shards=layout.num_shards,
        segments=counts["segments"],
        cut_documents=counts["cut_documents"],
        lengths=lengths,
        files=[files[path] for path, _ in layout.files(name)],
    )


def _require_equal(what: str, found: int, planned: int) -> None:
    if found != planned:
        raise BuildError(
            f"{what} went astray: {found:,} were found, and {planned:,} planned. Nothing was published. "
            "If a part changed during the build, the same command will make it again"
        )


def _warnings(
    recipe: Recipe, corpus: Corpus, manifest: Manifest, counts: collections.Counter[str]
) -> list[str]:
    warnings, findings = list(corpus.findings.warnings), corpus.findings
    if empty := [name for name, count in findings.records.items() if not count]:
        warnings.append(f"{plural(len(empty), 'file')} had no record at all, such as {empty[0]}")
    if causes := corpus.files_without_text():
        warnings.append(f"{plural(len(causes), 'file')} gave no text. {causes[0]}")
    warnings += special_token_warnings(recipe.tokenizer, counts, findings.spelling_special, findings.sampled)
    if (card := recipe.output.edited_card()) is not None and not is_current(card, manifest):
        warnings.append(
            f"{CARD_FILE} was left as it is, but it does not list this dataset's files, so `load_dataset` "
            "will fail or miss some. For a new card, move it away and build with --overwrite"
        )
    return warnings
