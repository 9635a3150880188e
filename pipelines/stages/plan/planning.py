"""The plan, or the reason why there is nothing to build."""

import itertools
import posixpath
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.parts.corpus import SPLITS, Corpus
from shardmill.pipelines.parts.merging import MAX_ROUNDS, in_key_order, round_path
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.runtime.code_version import code_fingerprint
from shardmill.pipelines.stages.count import Counted, Tally
from shardmill.pipelines.stages.plan.layout import ShardLayout, lay_out
from shardmill.schemas.columns import format_version
from shardmill.schemas.errors import ConfigError, ShardmillError, SourceError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.quantities import plural
from shardmill.schemas.records import MOST_LOST_SHARE, RecordStatus


class Section(NamedTuple):
    """One split of one partition, cut into shards by itself. Without partitions, the name is empty."""

    number: int
    partition: str
    split: str
    buckets: slice
    layout: ShardLayout

    @property
    def folder(self) -> str:
        return posixpath.join(self.partition, self.split)


@dataclass(frozen=True)
class Plan:
    corpus: Corpus
    tally: Tally
    parts: dict[str, PartList]
    """By split, in the order of their keys."""
    sizes: dict[str, NDArray[np.int64]]
    """By split, each bucket's tokens; after Pack, its padding too."""
    rounds: dict[str, int]
    """By split, those of merging so far."""
    finished: FinishedWork
    """Where its merged parts and shards go."""

    def sections(self, context: BuildContext) -> list[Section]:
        partitions, sections = self.corpus.partitions, []
        for name, number in sorted(zip(partitions.names, itertools.count())) if partitions else [("", 0)]:
            for split in self.parts:
                bounds = (
                    partitions.first_buckets[split][number : number + 2].tolist() if partitions else [None]
                )
                if tokens := int(self.sizes[split][slice(*bounds)].sum()):
                    sections.append(
                        Section(number, name, split, slice(*bounds), _layout(context, split, tokens))
                    )
        return sections

    def fingerprint(self, context: BuildContext) -> str:
        # Defaults are left out, so that a setting added later changes no fingerprint.
        shape = context.settings.model_dump(exclude_defaults=True)
        shards = [section.layout.num_shards for section in self.sections(context)]
        version, tokenizer = format_version(context.settings), context.tokenizer.identity.fingerprint
        return fingerprint_of([version, shape, tokenizer, shards, self.tally.digest])


def _layout(context: BuildContext, split: str, tokens: int) -> ShardLayout:
    settings = context.settings
    rows = -(-tokens // settings.max_seq_len)
    if split != "train":
        settings = settings.model_copy(update={"num_shards": None})
    return lay_out(rows, settings.max_seq_len * context.dtype.itemsize, settings)


def make_plan(context: BuildContext, counted: Counted) -> Plan:
    """It starts after the last merge round that an earlier build finished."""
    (corpus, tally), settings, workspace = counted, context.settings, context.workspace
    not_trained = tally.statuses[RecordStatus.VALIDATION] + tally.statuses[RecordStatus.VALIDATION_COPY]
    documents = not_trained + tally.statuses[RecordStatus.STORED]
    asked = int(corpus.partitions.val_sizes.sum()) if corpus.partitions else settings.val_size
    asked = asked or round(settings.val_fraction * documents)
    context.kind.check_held_out(asked, not_trained - tally.held_out_earlier, documents)
    if not tally.statuses[RecordStatus.STORED]:
        workspace.remove_single_use_tokens()  # The remedy may lie in a file that the user's code reads.
        raise _nothing_to_train_on(context, tally, corpus)
    kept_tokens = sum(int(each.sum()) for each in tally.bucket_tokens.values())
    lost_share = tally.too_long_tokens / (tally.too_long_tokens + kept_tokens)
    if lost_share > MOST_LOST_SHARE and not context.may_drop_long:
        raise ConfigError(
            f"{lost_share:.1%} of the tokens would be lost, since {_too_long_advice(context, tally)}\n"
            "To drop them: --too-long drop"
        )
    parts = {"train": corpus.parts}
    for split in filter(tally.copies.get, SPLITS):
        parts[split] = PartList.store(f"{workspace.scratch}/{split}.parts", in_key_order(tally.copies[split]))
    # This covers all that merged parts and shards are made of.
    inputs = [
        corpus.checksum,
        settings.model_dump(),
        context.tokenizer.identity.fingerprint,
        tally.digest,
    ]
    finished = workspace.keep_only_finished(fingerprint_of([*inputs, code_fingerprint(), pa.__version__]))
    rounds = dict.fromkeys(parts, 0)
    for split, number in itertools.product(list(parts), range(1, MAX_ROUNDS + 1)):
        if found := finished.find(path := round_path(split, number)):
            parts[split], rounds[split] = PartList(f"{finished.location}/{path}", *found), number
    plan = Plan(corpus, replace(tally, copies={}), parts, tally.bucket_tokens, rounds, finished)
    if settings.packing == "concat":
        plan.sections(context)  # Impossible sizes are refused before any merging.
    return plan


def _too_long_advice(context: BuildContext, tally: Tally) -> str:
    settings, count = context.settings, plural(tally.statuses[RecordStatus.TOO_LONG], context.kind.noun)
    lines = [
        f"{count} did not fit in a row of {settings.max_seq_len:,} tokens. The tokens are kept in the cache.",
        f"To fit them all: --max-seq-len {tally.longest}",
    ]
    if settings.too_long == "drop":
        lines.append("To keep their starts: --too-long truncate")
    return "\n".join(lines)


def _nothing_to_train_on(context: BuildContext, tally: Tally, corpus: Corpus) -> ShardmillError:
    settings = context.settings
    if held_out := tally.statuses[RecordStatus.VALIDATION]:
        if context.kind.has_held_out:
            return ConfigError(
                f"only {plural(held_out, 'validation document')} are left, which are read first; raise the "
                "limit, or loosen the filters"
            )
        if settings.val_fraction:
            return ConfigError(
                f"--val-fraction {settings.val_fraction} holds out all {plural(held_out, 'document')}; "
                "lower it"
            )
        return ConfigError(
            f"the corpus has only {plural(held_out, 'distinct document')}, so --val-size {settings.val_size} "
            "leaves none to train on; lower it"
        )
    duplicates = tally.statuses[RecordStatus.DUPLICATE] + tally.statuses[RecordStatus.NEAR_DUPLICATE]
    if copies := duplicates + tally.held_out_earlier:
        return SourceError(
            f"nothing is left, since all {plural(copies, context.kind.noun)} are copies of those in "
            "--dedup-against; check that this is the new corpus"
        )
    if tally.statuses[RecordStatus.TOO_LONG]:
        return ConfigError(f"nothing is left, since {_too_long_advice(context, tally)}")
    if settings.max_tokens and any(part.tokens for part in corpus.parts.read()):
        return ConfigError(f"the first document alone exceeds --max-tokens {settings.max_tokens}; raise it")
    stats, records = corpus.stats, plural(tally.statuses.total(), "record")
    lacking = f"\nRecords lack a column, as in {stats.lost.first}" if stats.lost.first else ""
    if drops := stats.steps.describe_drops():
        return SourceError(f"nothing is left of {records}:{drops}{lacking}")
    if not tally.statuses and stats.left_out.by_reason:
        return stats.left_out.nothing_left("the corpus has")
    statuses = "".join(f", {count:,} {status.reason}" for status, count in tally.statuses.items())
    return SourceError(
        f"no document has any text: {records} read{statuses}; check the files and --text-column{lacking}"
    )
