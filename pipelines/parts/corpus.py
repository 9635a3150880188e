"""The tokenized corpus: its parts in the corpus's order, which gives every record its id and its bucket."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.parts.cache import ReadStats
from shardmill.pipelines.parts.part_file import KEYS, Documents, Entries, HeldOut, Part, read_entries
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.parts.partitions import Numbers, Partitions
from shardmill.pipelines.storage.staged import StagedInput
from shardmill.schemas.columns import Column
from shardmill.schemas.files import StoredFile
from shardmill.schemas.hashing import derive_key, mix
from shardmill.schemas.manifest import DedupIndex
from shardmill.schemas.records import RecordStatus
from shardmill.schemas.settings import Settings

# A writer orders a whole bucket in memory.
BUCKET_TOKENS = 2**25
BUCKET_RECORDS = 2**20
_MOST_GROUPED_PARTS = 128

SPLITS = {"train": RecordStatus.STORED, "validation": RecordStatus.VALIDATION}
KEPT = (*SPLITS.values(), RecordStatus.VALIDATION_COPY)
"""What Hold out makes of the documents that it is given."""


class Placement(NamedTuple):
    """What becomes of a record under this build's settings, of which a part knows nothing."""

    records: int
    """Those within the limits. The last part may hold more."""
    markers: int
    shuffle: bool
    bucket_keys: dict[str, int]
    """By split, how many keys a bucket spans. Shuffled, it is a uniform sample of the whole corpus."""
    last_held_out: int | None = None
    """No text with a hash up to this is trained on."""
    validation_below: int = 0
    """Under `val_fraction`, every document whose text has a lower hash is held out."""
    fitting: tuple[str, int] | None = None
    """`Kind.fitting`."""
    is_split: bool = False
    """Whether Hold out has run. Until then, a document stays in training whatever its `held_out` says."""

    def statuses(self, entries: Entries) -> NDArray[np.uint16]:
        status = np.array(entries["status"], np.uint16)
        if not self.markers:
            status[(status == RecordStatus.STORED) & (entries["length"] == 0)] = RecordStatus.NO_TOKENS
        if self.fitting:
            field, most = self.fitting
            status[(status == RecordStatus.STORED) & (entries[field] > most)] = RecordStatus.TOO_LONG
        status[entries["doc_id"] >= self.records] = RecordStatus.PAST_LIMIT
        if self.is_split:
            hashes, held_out = entries["text_hash"], entries["held_out"]
            is_free = (status == RecordStatus.STORED) & (held_out != HeldOut.NEVER)
            status[is_free & (held_out == HeldOut.EARLIER)] = RecordStatus.VALIDATION_COPY
            if self.last_held_out is not None:
                status[is_free & (hashes <= self.last_held_out)] = RecordStatus.VALIDATION_COPY
            is_chosen = (hashes < np.uint64(self.validation_below)) | (held_out == HeldOut.BY_SOURCE)
            status[is_free & is_chosen] = RecordStatus.VALIDATION
        return status

    def read(self, split: str, parts: list[Part], low: int, high: int) -> Documents:
        """The split's documents in a range of keys."""
        records = read_entries(parts, low, high)
        return records.take(self.statuses(records.entries) == SPLITS[split])

    def buckets(self, split: str, entries: Entries) -> NDArray[np.int64]:
        width = self.bucket_keys[split]
        return (
            np.zeros(len(entries), np.int64) if width == KEYS else (entries["key"] // width).astype(np.int64)
        )

    def digest(self, split: str, entries: Entries, columns: Sequence[Column]) -> int:
        """Of the documents' tokens, columns and buckets. Being a sum, it ignores how the work was cut."""
        place = np.full(len(entries), derive_key(split))
        for values in (entries[column.field] for column in columns if column.per == "document"):
            place = mix(place ^ values.view(f"u{values.itemsize}"))
        if self.shuffle:
            place = mix(place ^ self.buckets(split, entries).astype(np.uint64))
        return int(mix(place ^ entries["token_hash"] ^ entries["partition"]).sum())


@dataclass(frozen=True)
class Corpus:
    parts: PartList
    keys: int
    """One more than the highest that its parts can have."""
    placement: Placement
    stats: ReadStats
    """Its `records` go as far as the limits reach."""
    reused_documents: int
    spent_cache_keys: list[str]
    """Of the tokens that are deleted once the dataset is whole."""
    held_out: NDArray[np.uint64]
    """The validation documents' ids, sorted."""
    checksum: str = ""
    """Of its parts as they are in the cache, whose names hold their own."""
    dropped: Sequence[StoredFile] = ()
    dedup_index: DedupIndex | None = None
    partitions: Partitions | None = None
    weights_before: Sequence[Numbers] = ()
    """With partitions, and unshuffled: for each of `group_parts`, the partitions' weights in earlier ones."""
    held_out_hashes: StagedInput | None = None
    """With partitions, it stands in for `last_held_out`. No text with one of these is trained on."""
    held_out_by_source: StagedInput | None = None
    """In a merge of datasets, the `document_hashes` of their validation splits, sorted."""


def read_hashes(staged: StagedInput | None) -> NDArray[np.uint64]:
    return np.frombuffer(staged.read() if staged else b"", np.uint64)


def bucket_keys_for(settings: Settings, records: int, documents: int, tokens: int) -> dict[str, int]:
    held_out = min(settings.val_size, documents)
    if not settings.shuffle:
        return {"train": BUCKET_TOKENS, "validation": BUCKET_TOKENS * (documents // (held_out or 1) + 1)}
    return {
        "train": KEYS // count_buckets(tokens, records),
        "validation": KEYS // count_buckets(tokens * held_out // max(1, documents), held_out),
    }


def count_buckets(tokens: int, records: int) -> int:
    """A power of two, so that merged parts' ranges of keys end where buckets do."""
    return 1 << (buckets_for(tokens, records) - 1).bit_length()


def buckets_for(tokens: int, records: int) -> int:
    return max(1, -(-tokens // BUCKET_TOKENS), -(-records // BUCKET_RECORDS))


def group_parts(parts: PartList) -> list[PartList]:
    """In stretches, for tasks that read only their entries. Few, since each counts every bucket."""
    size = min(max(8, -(-parts.length // 256)), _MOST_GROUPED_PARTS)
    return [parts.between(first, first + size) for first in range(0, parts.length, size)]
