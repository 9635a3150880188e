"""A bucket's documents in their final order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Selection
from shardmill.pipelines.stages.part_list import PartList
from shardmill.pipelines.stages.parts import KEYS, DamagedPartError, Documents, Part
from shardmill.pipelines.stages.plan import Plan
from shardmill.schemas.hashing import derive_key, mix


class Bucket(NamedTuple):
    split: str
    number: int
    parts: PartList
    """Those that can have its keys."""
    selection: Selection
    tokens: int
    size: int
    """Its tokens and, once it is packed, its padding."""

    def read(self, context: BuildContext) -> tuple[Documents, NDArray[np.int64]]:
        """Its documents in order, and their lengths with BOS and EOS."""
        settings, width = context.settings, self.selection.bucket_keys[self.split]
        low = self.number * width
        documents = self.selection.read(self.split, self.parts.read(), low, low + width)
        ids = documents.entries["doc_id"]
        order = np.argsort(mix(ids ^ derive_key("documents", settings.seed)) if settings.shuffle else ids)
        lengths = documents.entries["length"][order].astype(np.int64) + context.markers
        if lengths.sum() != self.tokens:
            raise DamagedPartError("a part's list of records has changed")
        return documents.take(order), lengths


def buckets_of(plan: Plan, split: str) -> Callable[[int], Bucket]:
    """From a number to its bucket."""
    selection, parts, tokens = plan.corpus.selection, plan.parts[split], plan.tally.bucket_tokens[split]
    firsts, stops = find_parts(parts.read(), selection.bucket_keys[split], len(tokens))
    return lambda at: Bucket(
        split,
        at,
        parts.between(firsts.item(at), stops.item(at)),
        selection,
        tokens.item(at),
        plan.sizes[split].item(at),
    )


def find_parts(parts: Sequence[Part], width: int, ranges: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each range of `width` keys, where the sorted `parts` that can have them start, and stop."""
    lows = np.arange(ranges, dtype=np.uint64) * np.uint64(width % KEYS)
    part_lows = np.array([part.low for part in parts], np.uint64)
    part_lasts = np.array([part.high - 1 for part in parts], np.uint64)
    return part_lasts.searchsorted(lows), part_lows.searchsorted(lows + np.uint64(width - 1), "right")
