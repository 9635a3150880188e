"""Commit: check that everything read is accounted for, and describe the dataset."""

import itertools
from dataclasses import dataclass

import pyarrow as pa

from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.stages.corpus import files_without_text, records_by_file
from shardmill.pipelines.stages.plan import Plan
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import Tokenized
from shardmill.pipelines.stages.write import Written
from shardmill.pipelines.storage import write_arrow
from shardmill.schemas.arrow import SOURCES_SCHEMA
from shardmill.schemas.manifest import SOURCES_FILE, Counts, Manifest, SourceIdentity, Split
from shardmill.schemas.quantities import plural


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    warnings: list[str]


def describe_dataset(recipe: Recipe, plan: Plan, tasks: list[Tokenized], written: list[Written]) -> Outcome:
    """Write sources.arrow, and return the manifest. Nothing is published yet."""
    tally, layout = plan.tally, plan.layout
    records = records_by_file(tasks)
    documents, tokens = tally.fates[Fate.STORED], tally.bucket_tokens.total()
    files = {file.path: file for each in written for file in each.files}
    expected = (sum(records.values()), documents, tokens, dict(layout.files("train")))
    found = (
        tally.fates.total(),
        sum(each.documents for each in written),
        sum(each.tokens for each in written),
        {path: file.rows for path, file in files.items()},
    )
    if found != expected:  # No `assert`: this check must survive `python -O`.
        raise AssertionError(f"records, documents, tokens or files went astray: {found[:3]}, {expected[:3]}")

    first_ids = list(itertools.accumulate(records.values(), initial=0))[:-1]
    sources = pa.record_batch([list(records), first_ids, list(records.values())], schema=SOURCES_SCHEMA)
    manifest = Manifest(
        format_version=1,
        fingerprint=plan.fingerprint,
        dtype=recipe.tokenizer.identity.dtype,
        settings=recipe.settings,
        source=SourceIdentity(
            kind=recipe.source_kind,
            fingerprint=recipe.source_fingerprint,
            files=len(records),
            index=write_arrow(recipe.dataset_folder, SOURCES_FILE, sources),
        ),
        tokenizer=recipe.tokenizer.identity,
        counts=Counts(
            records=tally.fates.total(),
            documents=documents,
            tokens=tokens,
            skipped={fate.name.lower(): n for fate, n in sorted(tally.fates.items()) if fate != Fate.STORED},
            repaired=tally.repaired,
        ),
        splits={
            "train": Split(
                documents=documents,
                tokens=tokens,
                padding=layout.rows * recipe.settings.max_seq_len - tokens,
                rows=layout.rows,
                rows_per_shard=layout.rows_per_shard,
                num_shards=layout.num_shards,
                files=[files[path] for path, _ in layout.files("train")],
            )
        },
    )
    return Outcome(manifest, _warnings(tasks))


def _warnings(tasks: list[Tokenized]) -> list[str]:
    warnings = []
    if causes := files_without_text(tasks):
        warnings.append(f"{plural(len(causes), 'file')} gave no text. {causes[0]}")
    sampled, spelling = sum(task.sampled for task in tasks), sum(task.spelling_special for task in tasks)
    if spelling * 10 > sampled:
        warnings.append(
            f"{spelling:,} of {sampled:,} sampled documents spell a special token, which was encoded as "
            "ordinary text. If this is chat-formatted data, build with --special-tokens parse"
        )
    return warnings
