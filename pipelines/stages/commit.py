"""Commit: check that everything read is accounted for, and describe the dataset."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.stages.corpus import SPLITS, Corpus, files_without_text, records_by_file
from shardmill.pipelines.stages.plan import Plan
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import Tokenized
from shardmill.pipelines.stages.write import Written
from shardmill.pipelines.storage import write_arrow
from shardmill.schemas.arrow import SOURCES_SCHEMA
from shardmill.schemas.manifest import SOURCES_FILE, BadRecord, Counts, Manifest, SourceIdentity, Split
from shardmill.schemas.quantities import plural


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    warnings: list[str]


Publish = Callable[[Outcome], None]


def describe_dataset(
    recipe: Recipe, plan: Plan, corpus: Corpus, tasks: list[Tokenized], written: list[Written]
) -> Outcome:
    """Write sources.arrow, and return the manifest. Nothing is published yet."""
    tally = plan.tally
    splits = {name: _split(recipe, plan, name, written) for name in plan.layouts}
    records = records_by_file(tasks, corpus)
    _require_equal("records", sum(records.values()), tally.fates.total())
    names, first_ids = list(records), list(itertools.accumulate(records.values(), initial=0))[:-1]
    sources = pa.record_batch([names, first_ids, list(records.values())], schema=SOURCES_SCHEMA)

    def locate(doc_id: int, fate: Fate) -> BadRecord:
        file = bisect.bisect_right(first_ids, doc_id) - 1
        return BadRecord(file=names[file], record=doc_id - first_ids[file] + 1, reason=fate.name.lower())

    manifest = Manifest(
        format_version=1,
        fingerprint=plan.fingerprint,
        dtype=recipe.tokenizer.identity.dtype,
        settings=recipe.settings,
        source=SourceIdentity(
            kind=recipe.source_kind,
            fingerprint=recipe.source_fingerprint,
            files=len(records),
            empty_files=list(records.values()).count(0),
            index=write_arrow(recipe.dataset_folder, SOURCES_FILE, sources),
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
        ),
        bad_records=[locate(*bad) for bad in tally.bad_records],
        splits=splits,
    )
    return Outcome(manifest, _warnings(tasks, records))


def _split(recipe: Recipe, plan: Plan, name: str, written: list[Written]) -> Split:
    layout, written = plan.layouts[name], [each for each in written if each.split == name]
    documents, tokens = plan.tally.fates[SPLITS[name]], plan.tally.bucket_tokens[name].total()
    files = {file.path: file for each in written for file in each.files}
    _require_equal("documents", sum(each.documents for each in written), documents)
    _require_equal("tokens", sum(each.tokens for each in written), tokens)
    _require_equal("rows", sum(file.rows for file in files.values()), layout.rows)
    return Split(
        documents=documents,
        tokens=tokens,
        padding=layout.rows * recipe.settings.max_seq_len - tokens,
        rows=layout.rows,
        rows_per_shard=layout.rows_per_shard,
        num_shards=layout.num_shards,
        files=[files[path] for path, _ in layout.files(name)],
    )


def _require_equal(what: str, found: int, planned: int) -> None:
    if found != planned:  # No `assert`: this check must survive `python -O`.
        raise AssertionError(f"{what} went astray: {found:,} were found, and {planned:,} planned")


def _warnings(tasks: list[Tokenized], records: dict[str, int]) -> list[str]:
    warnings = []
    if empty := [name for name, count in records.items() if not count]:
        warnings.append(f"{plural(len(empty), 'file')} had no record at all, such as {empty[0]}")
    if causes := files_without_text(tasks):
        warnings.append(f"{plural(len(causes), 'file')} gave no text. {causes[0]}")
    sampled, spelling = sum(task.sampled for task in tasks), sum(task.spelling_special for task in tasks)
    if spelling * 10 > sampled:
        warnings.append(
            f"{spelling:,} of {sampled:,} sampled documents spell a special token, which was encoded as "
            "ordinary text. If this is chat-formatted data, build with --special-tokens parse"
        )
    return warnings
