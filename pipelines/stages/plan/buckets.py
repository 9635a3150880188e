"""A bucket's documents in their final order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.corpus import Placement
from shardmill.pipelines.parts.merging import find_parts
from shardmill.pipelines.parts.part_file import DamagedPartError, Documents
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.stages.plan.planning import Plan
from shardmill.schemas.hashing import derive_key, mix


class Bucket(NamedTuple):
    split: str
    number: int
    parts: PartList
    """Those that can have its keys."""
    placement: Placement
    tokens: int
    size: int
    """Its tokens and, once it is packed, its padding."""

    def read(self, context: BuildContext) -> tuple[Documents, NDArray[np.int64]]:
        """Its documents in order, and their lengths with BOS and EOS."""
        settings, width = context.settings, self.placement.bucket_keys[self.split]
        low = self.number * width
        documents = self.placement.read(self.split, self.parts.read(), low, low + width)
        ids = documents.entries["doc_id"]
        order = np.argsort(mix(ids ^ derive_key("documents", settings.seed)) if settings.shuffle else ids)
        lengths = documents.entries["length"][order].astype(np.int64) + context.markers
        if lengths.sum() != self.tokens:
            raise DamagedPartError("a part's list of records has changed")
        return documents.take(order), lengths


def buckets_of(plan: Plan, split: str) -> Callable[[int], Bucket]:
    """From a number to its bucket."""
    placement, parts, tokens = plan.corpus.placement, plan.parts[split], plan.tally.bucket_tokens[split]
    firsts, stops = find_parts(parts.read(), placement.bucket_keys[split], len(tokens))
    return lambda at: Bucket(
        split,
        at,
        parts.between(firsts.item(at), stops.item(at)),
        placement,
        tokens.item(at),
        plan.sizes[split].item(at),
    )
