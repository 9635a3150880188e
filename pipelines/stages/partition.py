"""Partition: learn the partitions' names and sizes, and give each its buckets."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.partition_names import MAX_PARTITIONS, PartitionNames, partition_id
from shardmill.pipelines.parts.corpus import Corpus, Placement, buckets_for, group_parts
from shardmill.pipelines.parts.part_file import KEYS, RECORD_WEIGHT, read_entries
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.parts.partitions import Numbers, Partitions
from shardmill.pipelines.parts.sidecars import read_partition_names
from shardmill.pipelines.stage import Round
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.records import RecordStatus
from shardmill.schemas.settings import MAX_VAL_SIZE, Settings

# --val-size takes at most one document in this many.
_SMALLEST_PER_HELD_OUT = 10


class GroupTask(NamedTuple):
    """To look through the entries of some parts."""

    parts: PartList
    placement: Placement
    partitions: Partitions | None


def list_groups(context: BuildContext, corpus: Corpus) -> list[GroupTask]:
    return [GroupTask(parts, corpus.placement, corpus.partitions) for parts in group_parts(corpus.parts)]


@dataclass
class Survey:
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By name, the documents and their tokens, without BOS and EOS. All may have been duplicates."""
    weights: dict[int, tuple[NDArray[np.uint64], Numbers]] = field(default_factory=dict)
    """Unshuffled: by a task's first part, its partitions' ids and weights."""

    def add(self, other: "Survey") -> None:
        for name, (documents, tokens) in other.sizes.items():
            before = self.sizes.get(name, (0, 0))
            if name in self.sizes or len(self.sizes) <= MAX_PARTITIONS:  # One too many is enough to refuse.
                self.sizes[name] = before[0] + documents, before[1] + tokens
        self.weights |= other.weights


def survey(context: BuildContext, task: GroupTask) -> Survey:
    found = Survey()
    for part in task.parts.read():
        entries, names = (
            read_entries([part]).entries,
            {partition_id(name): name for name in read_partition_names(part)},
        )
        entries = entries[(entries["partition"] != 0) & (entries["doc_id"] < task.placement.records)]
        ids, numbers = np.unique(entries["partition"], return_inverse=True)
        is_stored = task.placement.statuses(entries) == RecordStatus.STORED
        sums = (
            np.bincount(numbers, each).astype(np.int64) for each in (is_stored, entries["length"] * is_stored)
        )
        sizes = zip(ids.tolist(), *(each.tolist() for each in sums), strict=True)
        found.add(Survey({names[id_]: (documents, tokens) for id_, documents, tokens in sizes}))
    if not context.settings.shuffle:
        _, ids, documents, tokens = _in_order(found)
        found.weights[task.parts.start] = ids, tokens + documents * RECORD_WEIGHT
    return found


def _in_order(found: Survey) -> tuple[list[str], NDArray[np.uint64], Numbers, Numbers]:
    """The names, ids, documents and tokens of the partitions that have a document."""
    names = sorted((name for name, (documents, _) in found.sizes.items() if documents), key=partition_id)
    documents, tokens = np.array([found.sizes[name] for name in names], np.int64).reshape(-1, 2).T
    return names, np.array(list(map(partition_id, names)), np.uint64), documents, tokens


def assign_buckets(context: BuildContext, corpus: Corpus, found: Survey) -> Corpus:
    met, settings = PartitionNames(), context.settings
    for name in sorted(found.sizes):
        met.add(name)
    names, ids, documents, tokens = _in_order(found)
    val_sizes = _val_sizes(settings, documents)
    shares = {"train": np.ones(len(names)), "validation": settings.val_fraction + val_sizes / documents}
    first_buckets = {}
    for split, share in shares.items():
        sizes = zip(
            ((tokens + documents * context.markers) * share).tolist(),
            (documents * share).tolist(),
            strict=True,
        )
        first_buckets[split] = np.cumsum([0, *(buckets_for(*map(round, each)) for each in sizes)])
    partitions = Partitions(names, ids, tokens + documents * RECORD_WEIGHT, val_sizes, first_buckets)

    weights_before, total = [], np.zeros(len(names), np.int64)
    for _, (own_ids, weights) in sorted(found.weights.items()):
        weights_before.append(total.copy())
        total[ids.searchsorted(own_ids)] += weights
    placement = corpus.placement._replace(
        bucket_keys={split: partitions.bucket_keys(split) for split in shares}
    )
    return dataclasses.replace(
        corpus, keys=KEYS, placement=placement, partitions=partitions, weights_before=weights_before
    )


def _val_sizes(settings: Settings, documents: Numbers) -> Numbers:
    sizes = np.minimum(settings.val_size, documents // _SMALLEST_PER_HELD_OUT)
    if sizes.sum() > MAX_VAL_SIZE:
        raise ConfigError(
            f"--val-size {settings.val_size} would hold out {sizes.sum():,} documents of the {len(sizes):,} "
            f"partitions, and the limit is {MAX_VAL_SIZE:,}; lower it, or use --val-fraction"
        )
    if settings.val_size and len(sizes) and not sizes.any():
        raise ConfigError(
            f"no partition has {_SMALLEST_PER_HELD_OUT} documents, so --val-size, which takes at most a "
            "tenth of each, would hold out none; leave it out"
        )
    return np.asarray(sizes)


ACTIONS = (Round(list_groups, survey, assign_buckets, total=Survey),)
