"""A bucket's documents in their final order and rows, and Pack, the stage that counts those rows."""

import bisect
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Selection
from shardmill.pipelines.stages.pack import Packed, pack_best_fit, pack_pad
from shardmill.pipelines.stages.parts import Documents, Part
from shardmill.pipelines.stages.plan import Plan
from shardmill.schemas.hashing import derive_key, mix


class Bucket(NamedTuple):
    split: str
    number: int
    parts: list[Part]
    """Those that can have its keys."""
    selection: Selection

    @classmethod
    def of(cls, plan: Plan, split: str, number: int) -> "Bucket":
        selection, parts = plan.corpus.selection, plan.parts[split]
        width = selection.bucket_keys[split]
        first = bisect.bisect_right(parts, number * width, key=lambda part: part.high)
        stop = bisect.bisect_left(parts, (number + 1) * width, key=lambda part: part.low)
        return cls(split, number, parts[first:stop], selection)

    def read(self, context: BuildContext) -> tuple[Documents, NDArray[np.int64]]:
        """Its documents in order, and their lengths with BOS and EOS."""
        settings, width = context.settings, self.selection.bucket_keys[self.split]
        documents = self.selection.read(
            self.split, self.parts, self.number * width, (self.number + 1) * width
        )
        ids = documents.entries["doc_id"]
        order = np.argsort(mix(ids ^ derive_key("documents", settings.seed)) if settings.shuffle else ids)
        return documents.take(order), documents.entries["length"][order].astype(np.int64) + context.markers

    def pack(self, context: BuildContext, lengths: NDArray[np.int64]) -> Packed:
        """For any packing but `concat`, whose rows run on from one bucket into the next."""
        settings = context.settings
        if settings.packing == "pad":
            return pack_pad(lengths, settings.max_seq_len)
        key = derive_key("rows", settings.seed, self.number) if settings.shuffle else None
        return pack_best_fit(lengths, settings.max_seq_len, key)


def list_buckets(context: BuildContext, plan: Plan) -> Iterator[Bucket]:
    for split in plan.parts:
        yield from (Bucket.of(plan, split, number) for number in np.flatnonzero(plan.sizes[split]).tolist())


def count_rows(context: BuildContext, bucket: Bucket) -> tuple[str, int, int]:
    """Only the count is kept. Packing again in Write costs less than storing the rows and reading them."""
    _, lengths = bucket.read(context)
    return bucket.split, bucket.number, bucket.pack(context, lengths).rows


def resize_buckets(context: BuildContext, plan: Plan, counts: Iterable[tuple[str, int, int]]) -> Plan:
    sizes = {split: np.zeros_like(each) for split, each in plan.sizes.items()}
    for split, number, rows in counts:
        sizes[split][number] = rows * context.settings.max_seq_len
    return dataclasses.replace(plan, sizes=sizes)
