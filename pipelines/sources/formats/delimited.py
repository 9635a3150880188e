"""CSV and TSV, as spreadsheets and pandas save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from shardmill.pipelines.events import note, warn
from shardmill.pipelines.sources.base import EMPTY, MAX_RECORD_BYTES, TOO_LARGE, Advance, Fate, Record, Skip
from shardmill.pipelines.sources.formats.columns import decode, find_column
from shardmill.pipelines.sources.formats.lines import read_lines, with_line_feeds
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.formats.quotes import RowReader
from shardmill.pipelines.sources.formats.streams import open_content, refuse_tar
from shardmill.schemas.errors import SourceError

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
            refuse_tar(stream)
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
    """The first line that names the column, under any separator, if only a title or notes are above it."""
    column, is_quoted = reading.column, reading.quoting is not False
    readings, in_quotes = [], False
    for number, line in top:
        if line.strip() and not in_quotes and not _EXCEL_HINT.fullmatch(line):
            text = line[:_HEADER_CHARACTERS]
            readings.append([_split_header(number, text, each) for each in dict.fromkeys(usual + SEPARATORS)])
        # Below a line that names the column, a line end may be inside a quoted cell.
        named = any(_names_column(each, column) for line in readings for each in line)
        in_quotes = is_quoted and named and in_quotes != bool(line.count('"') % 2)
    naming = [each for line in readings for each in line if _names_column(each, column)]
    if not naming:  # The widest is the best guess at which columns there are.
        return max(
            (each for line in readings[:5] for each in line), key=lambda each: each.width, default=None
        )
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
    name = find_column(header.names, reading.column)
    if isinstance(name, str) and header.names.count(name) > 1:
        name = Skip(Fate.MALFORMED, f"the header has two columns named {name!r}; rename one")
    elif isinstance(name, Skip) and isinstance(flaw := _checked("".join(header.names)), Skip):
        name = flaw
    elif isinstance(name, Skip) and name.fate == Fate.MISSING_TEXT:
        name = Skip(name.fate, f"in the header (add one if the table has none), {name.cause}")
    quoting = reading.quoting if isinstance(name, str) else reading.quoting is not False  # No text, no check.
    reader = RowReader(header.separator, len(header.names), header.spaced, quoting)
    for position, row_lines, cells, cause in reader.rows(lines, header.line + 1):
        if cause:
            for lost in range(position, position + len(row_lines)):  # An open quote swallows lines.
                yield lost, name if isinstance(name, Skip) else Skip(Fate.MALFORMED, cause)
        else:
            yield position, name if isinstance(name, Skip) else _text_of(cells, header, name)
    if doubt := reader.doubt():
        warn(f"{location}, {doubt}")


def _text_of(cells: list[str], header: _Header, name: str) -> str | Skip:
    names = header.names
    if len(cells) != len(names) and not "".join(cells).strip():
        return EMPTY
    named = max(index for index, each in enumerate(names) if each.strip()) + 1
    # One separator too many at the end of the only column may well be the text's own.
    if len(cells) < named or any(cells[len(names) :]) or (len(names) == 1 < len(cells)):
        return Skip(
            Fate.MALFORMED,
            f"the header has {len(names)} cell(s) and this row {len(cells)}; put quotes around any cell "
            f"that holds {header.separator!r} or a line end",
        )
    return _checked(with_line_feeds(cells[names.index(name)]))


def _checked(text: str) -> str | Skip:
    return text if text.isascii() else decode(text.encode("utf-8", "surrogateescape"))
