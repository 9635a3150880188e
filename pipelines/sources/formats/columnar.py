"""Parquet, of which only the wanted columns are read, and Arrow."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.pipelines.sources.base import Advance, RawFile, Span
from shardmill.pipelines.sources.formats.arrow_values import BATCH_ROWS, fields_of_rows, find_field
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.formats.streams import open_content, raise_if_out_of_memory
from shardmill.schemas.records import WHOLE_RECORD, Fields, Record, RecordStatus, Skip, numbered

_BATCH_BYTES = 2**21
# pyarrow reports damage as OSError too. A `SourceFile`'s own failures arrive as SourceError.
_DAMAGE = (pa.ArrowException, OSError)
# Past any row, for a piece that cannot tell which rows it has.
_NO_ROW = 2**62


def _damaged(format_name: str, error: Exception) -> Skip:
    raise_if_out_of_memory(error)
    return Skip(
        RecordStatus.DAMAGED_FILE,
        f"the file is damaged or cut short, or is not {format_name} ({str(error).strip()}); "
        "fetch it again, or leave it out",
    )


class Parquet(FilePiece):
    """A piece has the same share of the row groups as of the bytes, so cutting needs no footer."""

    format_name = "Parquet"

    def _can_cut(self) -> bool:
        return True

    def _read(self, advance: Advance) -> Iterator[Record]:
        if self.file.size == 0:
            return
        with self.file.open() as raw:
            try:
                # With a buffer, pages are read as needed, however large a row group is.
                parquet = pq.ParquetFile(
                    raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
                )
            except _DAMAGE as error:
                damage = _damaged(self.format_name, error)
                if not self.start:
                    yield Record(0, damage)
                elif self._has_its_end(raw):  # Otherwise the first piece fails too, and counts the file.
                    place = f"{self.file.location}, from byte {self.start:,}"
                    yield Record(_NO_ROW + self.start, damage, lambda: place)
                return
            groups = self._share(parquet.num_row_groups)
            first = sum(parquet.metadata.row_group(index).num_rows for index in range(groups.start))
            paths, absent = _find_columns(parquet.schema_arrow, self.reading.columns)
            if not paths:
                rows = sum(parquet.metadata.row_group(index).num_rows for index in groups)
                yield from numbered((dict(absent) for _ in range(rows)), first)
                return
            spans = _spans(parquet, groups, paths)
            raw.expect(spans)
            # The other columns count as read along with the text.
            scale = self.size / max(1, sum(stop - start for start, stop in spans))
            raw.advance = lambda size: advance(round(size * scale))
            yield from numbered(
                (row for index in groups for row in self._group(parquet, index, paths, absent)), first
            )

    def _has_its_end(self, raw: RawFile) -> bool:
        raw.seek(max(0, (self.file.size or 0) - 4))
        return raw.read(4) == b"PAR1"

    def _share(self, groups: int) -> range:
        if not (self.stop and self.file.size):
            return range(groups)
        return range(*(-(-groups * byte // self.file.size) for byte in (self.start, self.stop)))

    def _group(
        self, parquet: pq.ParquetFile, index: int, paths: list[str], absent: Fields
    ) -> Iterator[Fields | Skip]:
        """The messages in `absent` list all of the file's columns, and not only those that are read."""
        group = parquet.metadata.row_group(index)
        left = group.num_rows
        rows = min(BATCH_ROWS, 1 + _BATCH_BYTES * left // max(1, group.total_byte_size))
        try:
            for batch in parquet.iter_batches(rows, [index], paths, use_threads=False):
                left -= batch.num_rows
                yield from (fields | absent for fields in fields_of_rows(batch, self.reading.columns))
            if left:
                raise OSError(f"row group {index} lacks {left} rows")
        except _DAMAGE as error:
            yield from itertools.repeat(_damaged(self.format_name, error), max(1, left))


def _find_columns(schema: pa.Schema, columns: Sequence[str]) -> tuple[list[str], Fields]:
    """The paths to read, of which none is inside another, and why each of the other columns is absent."""
    found = {name: find_field(schema, name) for name in columns if name != WHOLE_RECORD}
    absent: Fields = {name: each for name, each in found.items() if isinstance(each, Skip)}
    if WHOLE_RECORD in columns:
        return schema.names, absent
    paths = dict.fromkeys(".".join(each.path) for each in found.values() if not isinstance(each, Skip))
    return [path for path in paths if not path.startswith(tuple(f"{outer}." for outer in paths))], absent


def _spans(parquet: pq.ParquetFile, groups: range, paths: list[str]) -> list[Span]:
    """Where the columns' chunks are. A gap that is small beside them is read, to save a request."""
    leaves = [parquet.schema.column(number).path for number in range(parquet.metadata.num_columns)]
    prefixes = tuple(f"{path}." for path in paths)
    numbers = [number for number, leaf in enumerate(leaves) if f"{leaf}.".startswith(prefixes)]
    spans: list[Span] = []
    for index, number in itertools.product(groups, numbers):
        chunk = parquet.metadata.row_group(index).column(number)
        start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
        stop = start + chunk.total_compressed_size
        if spans and 0 <= start - spans[-1][1] <= max(chunk.total_compressed_size // 2, 2**14):
            start = spans.pop()[0]
        spans.append((start, stop))
    return spans


class Arrow(FilePiece):
    """Either form of Arrow IPC, a record batch at a time."""

    format_name = "Arrow"

    def _read(self, advance: Advance) -> Iterator[Record]:
        with open_content(self.file, advance) as stream:
            if stream.peek(1):
                yield from numbered(self._rows(stream))

    def _rows(self, stream: Any) -> Iterator[Fields | Skip]:
        try:
            is_file = stream.peek(8).startswith(b"ARROW1")
            reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                batch.validate(full=True)
                yield from fields_of_rows(batch, self.reading.columns)
            if not is_file and stream.read(1):
                raise OSError("more follows the stream's end")
        except _DAMAGE as error:
            yield _damaged(self.format_name, error)
