"""Hold out: choose the validation documents by a hash of their text, so that no copy stays in training.

The choice ignores the seed and the tokenizer, so builds that differ in those hold out the same documents.
A kind may give `validation_keys`, which are hashed in place of the texts, or mark documents as `held_out`.
Deduplicate marks those whose key an earlier dataset has.
"""

import dataclasses
import decimal
from dataclasses import dataclass, field

import numpy as np

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.corpus import Corpus, count_buckets
from shardmill.pipelines.parts.part_file import KEYS, Entries, HeldOut, document_hashes
from shardmill.pipelines.parts.partitions import Numbers
from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.partition import GroupTask, list_groups
from shardmill.pipelines.storage.staged import StagedInput
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.settings import Settings

_CANDIDATE = np.dtype([("partition", "<i8"), ("text_hash", "<u8"), ("detail", "<u8"), ("doc_id", "<u8")])


@dataclass
class Candidates:
    """After any `add`: in each partition, the first document of each of the texts with the lowest hashes."""

    sizes: Numbers = field(default_factory=lambda: np.empty(0, np.int64))
    """How many of each partition are wanted."""
    lowest: Entries = field(default_factory=lambda: np.empty(0, _CANDIDATE))
    """In the order of their fields."""
    documents: int = 0
    tokens: int = 0
    """Under `val_fraction` there is nothing to choose, and only these two are counted."""
    lowest_hash: int = KEYS
    """Under `val_fraction`, of any document."""
    trained_earlier: int = 0
    """The documents that may not be held out."""
    by_source: list[bytes] = field(default_factory=list)
    """The `document_hashes` of those that their source holds out, if they may have copies."""

    def add(self, other: "Candidates") -> None:
        self.documents, self.tokens = self.documents + other.documents, self.tokens + other.tokens
        self.trained_earlier += other.trained_earlier
        self.by_source += other.by_source
        self.sizes = max(self.sizes, other.sizes, key=len)
        self.lowest_hash = min(self.lowest_hash, other.lowest_hash)
        # Most are too high for a partition that has its number, and need not be sorted.
        last = self.lowest[self._ranks(self.lowest) == self.sizes[self.lowest["partition"]] - 1]
        highest = np.where(self.sizes > 0, np.uint64(KEYS - 1), np.uint64(0))
        highest[last["partition"]] = last["text_hash"]
        new = other.lowest[other.lowest["text_hash"] <= highest[other.lowest["partition"]]]
        both = np.concatenate([self.lowest, new])
        both = both[np.lexsort((both["doc_id"], both["detail"], both["text_hash"], both["partition"]))]
        is_first = np.ones(len(both), bool)
        is_first[1:] = np.any(
            [np.diff(both[name]) != 0 for name in ("partition", "text_hash", "detail")], axis=0
        )
        both = both[is_first]
        self.lowest = both[self._ranks(both) < self.sizes[both["partition"]]]

    @staticmethod
    def _ranks(candidates: Entries) -> Numbers:
        partitions = np.ascontiguousarray(candidates["partition"])
        return np.asarray(np.arange(len(partitions)) - partitions.searchsorted(partitions))


def is_needed(context: BuildContext) -> bool:
    is_asked = context.settings.val_size or context.settings.val_fraction
    return bool(is_asked) or context.kind.has_held_out or context.follows_earlier_splits


def find_candidates(context: BuildContext, task: GroupTask) -> Candidates:
    partitions = task.partitions
    best = Candidates(partitions.val_sizes if partitions else np.array([context.settings.val_size]))
    for part in task.parts.read():
        entries = task.placement.read("train", [part], 0, KEYS).entries
        if (is_trained := entries["held_out"] == HeldOut.NEVER).any():
            best.trained_earlier += int(is_trained.sum())
            entries = entries[~is_trained]
        if context.kind.may_repeat_held_out:
            best.by_source.append(
                document_hashes(entries[entries["held_out"] == HeldOut.BY_SOURCE]).tobytes()
            )
        if context.settings.val_size:
            found = entries[["partition", "text_hash", "detail", "doc_id"]].astype(_CANDIDATE)
            found["partition"] = partitions.numbers_of(entries) if partitions else 0
            best.add(Candidates(best.sizes, found))
        elif len(entries):
            is_low = entries["text_hash"] < np.uint64(_bound(context.settings))
            lengths = entries["length"][is_low | (entries["held_out"] == HeldOut.BY_SOURCE)]
            tokens, lowest = int(lengths.sum()) + len(lengths) * context.markers, entries["text_hash"].min()
            best.add(Candidates(documents=len(lengths), tokens=tokens, lowest_hash=int(lowest)))
    return best


def _bound(settings: Settings) -> int:
    return int(settings.val_fraction * KEYS)


def hold_out(context: BuildContext, corpus: Corpus, chosen: Candidates) -> Corpus:
    corpus = dataclasses.replace(corpus, placement=corpus.placement._replace(is_split=True))
    if chosen.by_source:
        hashes = np.unique(np.frombuffer(b"".join(chosen.by_source), np.uint64))
        staged = StagedInput.store(f"{context.workspace.scratch}/by-source.hashes", [hashes.tobytes()])
        corpus = dataclasses.replace(corpus, held_out_by_source=staged)
    if chosen.documents:
        placement = corpus.placement
        if corpus.partitions:
            width = placement.bucket_keys["validation"]
        elif placement.shuffle:
            width = KEYS // count_buckets(chosen.tokens, chosen.documents)
        else:
            width = placement.bucket_keys["train"] * (placement.records // chosen.documents)
        placement = placement._replace(
            bucket_keys=placement.bucket_keys | {"validation": width},
            validation_below=_bound(context.settings),
        )
        return dataclasses.replace(corpus, placement=placement)
    if context.settings.val_fraction and chosen.lowest_hash < KEYS:  # The plan explains an empty corpus.
        raise _nothing_held_out(context.settings.val_fraction, chosen)
    if chosen.trained_earlier:
        _require_enough(context.settings, len(chosen.lowest))
    if not len(chosen.lowest):
        return corpus
    corpus, hashes = (
        dataclasses.replace(corpus, held_out=np.sort(chosen.lowest["doc_id"])),
        chosen.lowest["text_hash"],
    )
    if corpus.partitions:  # A text that one partition holds out may have a copy in any other.
        location = f"{context.workspace.scratch}/held-out.hashes"
        return dataclasses.replace(
            corpus, held_out_hashes=StagedInput.store(location, [np.unique(hashes).tobytes()])
        )
    return dataclasses.replace(corpus, placement=corpus.placement._replace(last_held_out=int(hashes[-1])))


def _require_enough(settings: Settings, found: int) -> None:
    """A partition may get fewer than `val_size` in any case."""
    least = settings.val_size if not settings.partition_by else min(settings.val_size, 1)
    if settings.val_fraction or found < least:
        remedy = f"Pass --val-size {found}, or leave" if found else "Leave"
        raise ConfigError(
            f"only {found:,} of these conversations can be held out, since a dataset of --dedup-against "
            f"trains on the first questions of the others. {remedy} out "
            f"{'--val-size' if settings.val_size else '--val-fraction'}"
        )


def _nothing_held_out(fraction: float, chosen: Candidates) -> ConfigError:
    rounded_up = decimal.Context(prec=1, rounding=decimal.ROUND_UP)
    enough = rounded_up.divide(chosen.lowest_hash + 1, KEYS)
    raised = f"Pass --val-fraction {enough:f} or more, or" if enough < 1 else "Leave it out, or"
    if chosen.trained_earlier:
        raised = f"--dedup-against trains on the questions of {chosen.trained_earlier:,} of them. {raised}"
    return ConfigError(
        f"--val-fraction {fraction} holds out no document of this corpus, so there would be no validation "
        f"split. {raised} replace it with --val-size N, which holds out exactly N"
    )


ACTIONS = (Round(list_groups, find_candidates, hold_out, total=Candidates),)
