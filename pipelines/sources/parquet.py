"""Parquet. Only the text column is read."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.pipelines.sources.base import Advance, Record, Skip
from shardmill.pipelines.sources.columns import as_text, find_column
from shardmill.pipelines.sources.piece import FilePiece
from shardmill.schemas.errors import SourceError

_BATCH_BYTES = 2**21


class Parquet(FilePiece):
    """The row groups from `start` to `stop`. A position is a row's number in the file."""

    format_name = "Parquet"
    record_name = "row"

    @contextlib.contextmanager
    def _open(self, advance: Advance = lambda size: None) -> Iterator[pq.ParquetFile]:
        with self.file.open(advance) as stream:
            try:
                # With a buffer, pages are read as needed, however large a row group is.
                yield pq.ParquetFile(
                    stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
                )
            except (pa.ArrowException, OSError) as error:
                raise SourceError(
                    f"{self.file.location} is damaged or cut short, or is not Parquet "
                    f"({str(error).strip()}); fetch it again, or leave it out"
                ) from None

    def cut(self, task_bytes: int) -> Iterator[Self]:
        if self.size <= task_bytes:
            yield self
            return
        with self._open() as parquet:
            groups = parquet.num_row_groups
        count = max(1, min(groups, -(-self.size // task_bytes)))
        for index in range(count):
            start, stop = groups * index // count, groups * (index + 1) // count
            size = self.size * (index + 1) // count - self.size * index // count
            yield dataclasses.replace(self, size=size, start=start, stop=stop)

    def _read(self, advance: Advance) -> Iterator[Record]:
        if not self.file.size:
            return
        with self._open(advance) as parquet:
            first = sum(parquet.metadata.row_group(index).num_rows for index in range(self.start))
            yield from enumerate(self._texts(parquet), first)

    def _texts(self, parquet: pq.ParquetFile) -> Iterator[str | Skip]:
        column = find_column(parquet.schema_arrow.names, self.column)
        for index in range(parquet.num_row_groups)[self.start : self.stop]:
            group = parquet.metadata.row_group(index)
            if isinstance(column, Skip):
                yield from (column for _ in range(group.num_rows))
                continue
            rows = min(1024, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
            for batch in parquet.iter_batches(rows, [index], [column], use_threads=False):
                values = batch.column(0)
                try:
                    texts = values.to_pylist()
                except UnicodeError:  # Decoding one by one finds the row.
                    texts = values.cast(pa.large_binary()).to_pylist()
                yield from (as_text(text, column) for text in texts)

    def place(self, index: int, position: int) -> str:
        return super().place(position, position)
