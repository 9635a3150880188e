"""Where each partition's documents go among the buckets.

Each partition has some consecutive buckets of each split, as many as its size needs. Count copies the
documents with new keys, which name those buckets. Merging, packing and writing then work as without
partitions, and a writer of a small partition reads only that partition's tokens.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.parts.part_file import KEYS, Entries, weights_of

Numbers = NDArray[np.int64]
"""One for each partition."""


@dataclass(frozen=True)
class Partitions:
    """They are numbered in the order of their ids."""

    names: list[str]
    ids: NDArray[np.uint64]
    weights: Numbers
    val_sizes: Numbers
    """How many documents --val-size holds out."""
    first_buckets: dict[str, Numbers]
    """By split, each one's first bucket, and at last the number of buckets."""

    def numbers_of(self, entries: Entries) -> NDArray[np.intp]:
        return self.ids.searchsorted(entries["partition"])

    def bucket_keys(self, split: str) -> int:
        return KEYS >> max(0, self.first_buckets[split].item(-1) - 1).bit_length()

    def keys_for(self, split: str, entries: Entries, places: Numbers | None) -> NDArray[np.uint64]:
        """Unshuffled, `places` are the documents' in their partitions."""
        numbers, firsts = self.numbers_of(entries), self.first_buckets[split]
        buckets = np.diff(firsts)[numbers]
        if places is None:
            own = (entries["key"] >> np.uint64(32)).astype(np.int64) * buckets >> 32
        else:
            own = places // -(-self.weights[numbers] // buckets)
        return np.asarray(
            (firsts[numbers] + own).astype(np.uint64) * np.uint64(self.bucket_keys(split) % KEYS)
        )

    def place(self, entries: Entries, weights_before: Numbers) -> Numbers:
        """For documents in the corpus's order: the weight before each in its partition.

        They are added to `weights_before`, which are those of all earlier documents.
        """
        numbers, weights = self.numbers_of(entries), weights_of(entries)
        order, places = np.argsort(numbers, kind="stable"), np.empty(len(entries), np.int64)
        running = np.cumsum(weights[order]) - weights[order]
        places[order] = running - running[numbers[order].searchsorted(numbers[order])]
        places += weights_before[numbers]
        np.add.at(weights_before, numbers, weights)
        return places
