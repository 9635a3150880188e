"""A batch of records, and its encoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.partition_names import partition_id
from shardmill.pipelines.kinds.base import DocumentEncoder
from shardmill.pipelines.parts.cache import ReadStats
from shardmill.pipelines.parts.part_file import Entries, document_hashes
from shardmill.pipelines.sources.base import Piece
from shardmill.schemas.columns import Column
from shardmill.schemas.hashing import mix
from shardmill.schemas.records import Fields, Record, RecordStatus, Skip

RecordPlace = tuple[Piece, int, Record]
"""A record, and its number in its piece."""
NamePartition = Callable[[Fields, int], str | Skip]
"""From a document's labels and its number of tokens."""
Ids = NDArray[Any]
Skips = list[tuple[int, Skip]]
"""By record."""


@dataclass
class TextBatch:
    entries: Entries
    """With all that does not depend on the tokenizer."""
    positions: NDArray[np.uint64]
    texts: list[str]
    """Of the entries whose status is STORED."""
    stats: ReadStats
    source_bytes: int
    signatures: bytes = b""
    """Of every record, under --dedup near."""
    passages: dict[int, str] = field(default_factory=dict)
    """By record, what the first few that are contaminated share with a benchmark."""
    places: list[RecordPlace] = field(default_factory=list)
    """Of every record, where a document may yet be found bad."""
    labels: list[Fields] = field(default_factory=list)
    """Of each text, under --partition-by."""
    partitions: set[str] = field(default_factory=set)
    """The names that its documents were given."""

    def encode(
        self, encoder: DocumentEncoder, columns: Sequence[Column], name_partition: NamePartition | None
    ) -> tuple[Ids, Skips]:
        """The tokens, and the bad records. It completes the entries."""
        entries, stats, encoded = self.entries, self.stats, encoder.encode(self.texts)
        records, lengths = np.flatnonzero(entries["status"] == RecordStatus.STORED), encoded.tokens.lengths
        skips = [(records.item(number), skip) for number, skip in encoded.skips.items()]
        numbers = np.delete(np.arange(len(records)), list(encoded.skips))
        values = {"length": lengths, "start": np.cumsum(lengths) - lengths, **encoded.fields}
        assert values.keys() >= {column.field for column in columns if column.field} - {"doc_id"}, (
            "the kind's encoder has to give the field of every column"
        )
        for name, each in values.items():
            entries[name][records[numbers]] = each
        if name_partition:
            skips += self._name_partitions(name_partition, numbers, records[numbers])
        for record, skip in skips:
            entries["status"][record], entries["length"][record] = skip.status, 0
            stats.steps.count(skip)
        bad = sorted((record, skip) for record, skip in skips if skip.is_error)
        stats.errors += len(bad)
        stats.remarks |= encoded.remarks
        return encoded.tokens.ids, bad

    def _name_partitions(self, name_partition: NamePartition, numbers: Ids, records: Ids) -> Skips:
        """Of the documents with these numbers among the texts, and among the records."""
        partitions, lengths, skips = self.entries["partition"], self.entries["length"][records], []
        for number, record, length in zip(numbers.tolist(), records.tolist(), lengths.tolist(), strict=True):
            if isinstance(named := name_partition(self.labels[number], length), Skip):
                skips.append((record, named))
            else:
                self.partitions.add(named)
                partitions[record] = partition_id(named)
        return skips

    def digest(self) -> int:
        """A sum, so that it does not depend on where batches end. Nor does it depend on the files' names."""
        entries = self.entries
        return int(mix(mix(mix(self.positions) ^ document_hashes(entries)) ^ entries["status"]).sum())
