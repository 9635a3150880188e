"""The shards of a dataset that shardmill built, read as whole documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines.sources.base import Advance, SourceFile, Span
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.formats.token_ids import OnlyIds, StoredIds
from shardmill.schemas.columns import shard_schema
from shardmill.schemas.documents import Stretch, documents_of
from shardmill.schemas.errors import DatasetError, SourceError
from shardmill.schemas.files import ShardFile
from shardmill.schemas.io.flaws import checksum_flaw, size_flaw
from shardmill.schemas.records import Record
from shardmill.schemas.settings import Settings
from shardmill.schemas.shard import Shard

# A shard has less than this before its ids, and all other columns after them.
_MOST_HEADER_BYTES = 2**13


class SplitOfDataset(NamedTuple):
    location: str
    settings: Settings
    dtype: str
    fingerprint: str
    partition: str
    is_held_out: bool


@dataclass(frozen=True, kw_only=True)
class Shards(FilePiece):
    """A stretch of one split. Its file is the first shard, and a position is a document's id there."""

    format_name = "shard"

    split: SplitOfDataset
    stretch: Stretch
    shards: dict[int, tuple[SourceFile, ShardFile]]
    """By number, those that are near."""

    @property
    def size(self) -> int:
        return sum(self.shards[number][1].size for number in self.stretch.own)

    @property
    def identity(self) -> str:
        """A shard's checksum covers the dataset's fingerprint."""
        checksums = [self.shards[number][1].checksum for number in self.stretch.own]
        return f"{checksums} {self.split.partition} {self.split.is_held_out}"

    def place(self, index: int, position: int) -> str:
        return f"{self.split.location}, document {position:,}"

    def _read(self, advance: Advance) -> Iterator[Record]:
        fields = OnlyIds(self.reading.columns, partition=self.split.partition)
        buffers: dict[int, NDArray[np.uint8]] = {}

        def open_shard(number: int) -> Shard:
            file, entry = self.shards[number]
            # Pages that are never filled take no memory.
            data = buffers[number] = np.zeros(entry.size, np.uint8)
            ids_size = entry.rows * self.split.settings.max_seq_len * np.dtype(self.split.dtype).itemsize
            is_whole = number in self.stretch.own or ids_size <= _MOST_HEADER_BYTES
            flaw = size_flaw(entry, file.size or 0)
            if not flaw:
                _fill(
                    data,
                    file,
                    [(0, entry.size)] if is_whole else [(0, _MOST_HEADER_BYTES), (ids_size, entry.size)],
                )
            if flaw := flaw or (checksum_flaw(entry, pa.py_buffer(data)) if is_whole else None):
                raise SourceError(f"{file.location} {flaw}; copy it again")
            schema = shard_schema(self.split.settings, self.split.dtype, self.split.fingerprint, entry.path)
            return Shard(pa.py_buffer(data), file.location, entry, schema)

        def need_rows(shard: Shard, number: int, rows: NDArray[np.int64]) -> None:
            size = shard.input_ids[0].nbytes
            starts = (len(shard.header) + rows * size).tolist()
            spans = [(start, start + size) for start in starts]
            # A request costs more than the rows between.
            file = self.shards[number][0]
            _fill(buffers[number], file, [(spans[0][0], spans[-1][1])] if file.is_remote else spans)

        try:
            for document in documents_of(self.stretch, open_shard, need_rows):
                yield Record(
                    document.doc_id, fields(StoredIds(document.ids, document.mask, self.split.is_held_out))
                )
                advance(document.ids.nbytes)
        except DatasetError as error:
            raise SourceError(f"{self.split.location}: {error}") from None


def _fill(data: NDArray[Any], file: SourceFile, spans: list[Span]) -> None:
    with file.open() as raw:
        raw.expect(spans)
        for start, stop in spans:
            raw.seek(start)
            while start < stop and (count := raw.readinto(data[start:stop].data)):
                start += count
