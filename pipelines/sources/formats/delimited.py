"""CSV and TSV, as spreadsheets and pandas save them."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.sources.base import Advance
from shardmill.pipelines.sources.formats.lines import read_lines, with_line_feeds
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.formats.quotes import RowReader
from shardmill.pipelines.sources.formats.streams import open_content, require_text
from shardmill.schemas.errors import SourceError
from shardmill.schemas.fields import find_column
from shardmill.schemas.records import (
    EMPTY,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    WHOLE_RECORD,
    Fields,
    Record,
    RecordStatus,
    Skip,
    decode,
)

SEPARATORS = ",;\t|"
_HEADER_LINES = 50
_HEADER_CHARACTERS = 2**16
_EXCEL_HINT = re.compile(r"sep=.\s*", re.IGNORECASE)


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    spaced: bool
    """Whether a space follows each separator. Only then is such a space no part of a text."""

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


class Csv(FilePiece):
    """A position is the line on which a row starts. Quoted cells hold line ends, so a file is not cut."""

    format_name = "CSV"
    record_name = "line"
    separator: ClassVar[str] = ","

    def _read(self, advance: Advance) -> Iterator[Record]:
        csv.field_size_limit(MAX_RECORD_BYTES)
        with open_content(self.file, advance, self.reading.encoding) as stream:
            require_text(stream, self.name)
            lines = _text_lines(stream, self.file.location)
            top = list(
                itertools.islice(itertools.dropwhile(lambda line: not line[1].strip(), lines), _HEADER_LINES)
            )
            if header := _find_header(top, self.reading, self.separator, self.file.location):
                if header.line > top[0][0]:
                    note(f"{self.file.location}: line {header.line + 1} is taken for the header")
                below = (line for number, line in itertools.chain(top, lines) if number > header.line)
                yield from _rows(below, header, self.reading, self.file.location)


class Tsv(Csv):
    format_name = "TSV"
    separator = "\t"


def _text_lines(stream: io.BufferedReader, location: str) -> Iterator[tuple[int, str]]:
    for number, (_, line) in enumerate(read_lines(stream)):
        if line is None:
            raise SourceError(f"{location}, line {number + 1}: {TOO_LARGE.cause}")
        # Bytes that are not UTF-8 matter only in the text's cell, which is checked on its own.
        yield number, line.decode("utf-8", "surrogateescape")


def _find_header(top: list[tuple[int, str]], reading: Reading, usual: str, location: str) -> _Header | None:
    """By the first of the wanted columns that a line names."""
    for column in reading.columns:
        readings = _readings(top, column, reading.quoting is not False, usual)
        if header := _header_naming(column, readings, location):
            return header
    widest = [max(line, key=lambda each: each.width) for line in readings[:5]]
    if WHOLE_RECORD in reading.columns:  # Its rows are read, and one of them may be wider under a comma.
        widest = [each for each in widest if each.width > 1][:1] or widest
    return max(widest, key=lambda each: each.width, default=None)


def _readings(top: list[tuple[int, str]], column: str, is_quoted: bool, usual: str) -> list[list[_Header]]:
    """Each line that could be the header, under each separator."""
    readings, in_quotes = [], False
    for number, line in top:
        if line.strip() and not in_quotes and not _EXCEL_HINT.fullmatch(line):
            text = line[:_HEADER_CHARACTERS]
            readings.append([_split_header(number, text, each) for each in dict.fromkeys(usual + SEPARATORS)])
        # Below a line that names the column, a line end may be inside a quoted cell.
        named = any(_names_column(each, column) for line in readings for each in line)
        in_quotes = is_quoted and named and in_quotes != bool(line.count('"') % 2)
    return readings


def _header_naming(column: str, readings: list[list[_Header]], location: str) -> _Header | None:
    """The first line that names the column, under any separator, if only a title or notes are above it."""
    naming = [each for line in readings for each in line if _names_column(each, column)]
    if not naming:
        return None
    header = max((each for each in naming if each.line == naming[0].line), key=lambda each: len(each.names))

    def rivals(other: _Header) -> bool:
        if other.line < header.line:
            return other.separator == header.separator and other.width >= max(2, header.width)
        is_better = other.width > 1 == header.width or (column in other.names and column not in header.names)
        return header.line < other.line <= header.line + 3 and other in naming and is_better

    for other in filter(rivals, itertools.chain.from_iterable(readings)):
        first, second = sorted((header, other))
        raise SourceError(
            f"{location}: lines {first.line + 1} and {second.line + 1} could both be the header; "
            f"remove the first if it is a title, or else set --text-column to one of "
            f"{str(first.names)[:300]}"
        )
    return header


def _split_header(number: int, line: str, separator: str) -> _Header:
    names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return _Header(number, separator, names, spaced=0 < line.count(separator) == line.count(f"{separator} "))


def _names_column(header: _Header, column: str) -> bool:
    return any(name.strip().casefold() == column.casefold() for name in header.names)


def _rows(lines: Iterator[str], header: _Header, reading: Reading, location: str) -> Iterator[Record]:
    cell_numbers = {
        column: _find_cell(header, column) for column in reading.columns if column != WHOLE_RECORD
    }
    keys = _unique_names(header) if WHOLE_RECORD in reading.columns else None
    absent = [each for each in cell_numbers.values() if isinstance(each, Skip)]
    no_text = absent[0] if len(absent) == len(reading.columns) else None
    quoting = reading.quoting is not False if no_text else reading.quoting  # No text, no check.
    reader = RowReader(header.separator, len(header.names), header.spaced, quoting, location)
    position = None
    for position, row_lines, cells, cause in reader.rows(lines, header.line + 1):
        if cause:
            for lost in range(position, position + len(row_lines)):  # An open quote swallows lines.
                yield Record(lost, no_text or Skip(RecordStatus.MALFORMED, cause))
        elif flaw := _flaw_of(cells, header):
            yield Record(position, no_text or flaw)
        else:
            fields: Fields = {column: _value(cells, at) for column, at in cell_numbers.items()}
            if keys:
                fields[WHOLE_RECORD] = _whole_record(keys, cells)
            yield Record(position, fields)
    if no_text and position is None:  # The only line may be a row, which must not vanish.
        yield Record(header.line, no_text)


def _find_cell(header: _Header, column: str) -> int | Skip:
    name = find_column(header.names, column)
    if isinstance(name, str):
        if header.names.count(name) > 1:
            return Skip(RecordStatus.MALFORMED, f"the header has two columns named {name!r}; rename one")
        return header.names.index(name)
    if isinstance(flaw := _checked("".join(header.names)), Skip):
        return flaw
    if name.status == RecordStatus.MISSING_TEXT:
        taken = f"line {header.line + 1} is taken for the header (add one if the table has none)"
        return dataclasses.replace(name, cause=f"{taken}. In it {name.cause}")
    return name


def _unique_names(header: _Header) -> list[str]:
    """As pandas makes them, so that no cell is lost."""
    names: dict[str, None] = {}
    for number, written in enumerate(header.names):
        name = written.strip() or f"Unnamed: {number}"
        choices = itertools.chain([name], (f"{name}.{copy}" for copy in itertools.count(1)))
        names[next(each for each in choices if each not in names)] = None
    return list(names)


def _whole_record(keys: list[str], cells: list[str]) -> dict[str, str] | Skip:
    if isinstance(flaw := _checked("".join([*keys, *cells])), Skip):
        return flaw
    return dict(zip(keys, map(with_line_feeds, cells), strict=False))


def _flaw_of(cells: list[str], header: _Header) -> Skip | None:
    names = header.names
    if len(cells) != len(names) and not "".join(cells).strip():
        return EMPTY
    named = max((index for index, each in enumerate(names) if each.strip()), default=0) + 1
    # One separator too many at the end of the only column may well be the text's own.
    if len(cells) < named or any(cells[len(names) :]) or (len(names) == 1 < len(cells)):
        return Skip(
            RecordStatus.MALFORMED,
            f"the header has {len(names)} cell(s) and this row {len(cells)}; put quotes around any cell "
            f"that holds {header.separator!r} or a line end",
        )
    return None


def _value(cells: list[str], number: int | Skip) -> str | Skip:
    return number if isinstance(number, Skip) else _checked(with_line_feeds(cells[number]))


def _checked(text: str) -> str | Skip:
    return text if text.isascii() else decode(text.encode("utf-8", "surrogateescape"))
