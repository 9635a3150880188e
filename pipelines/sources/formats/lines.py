"""Plain text, as a document on each line or in each file, and the cutting of any file into lines."""

import abc
import codecs
import collections
import io
import itertools
from collections.abc import Callable, Iterator

from shardmill.pipelines.sources.base import Advance
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.formats.streams import (
    BUFFER_BYTES,
    compression_of,
    open_content,
    require_text,
    take_head,
)
from shardmill.schemas.errors import SourceError
from shardmill.schemas.fields import only_text
from shardmill.schemas.records import MAX_RECORD_BYTES, TOO_LARGE, Fields, Record, Skip, decode

# Further into a file, an error gives the byte: counting the lines before it would take minutes.
_MAX_COUNTED_BYTES = 2**31
_SAMPLE_BYTES = 2**15
_WRAPPING_WIDTHS = range(30, 161)


def read_lines(
    stream: io.BufferedReader, position: int = 0, stop: int | None = None
) -> Iterator[tuple[int, bytes | None]]:
    """Each line that begins from `position` to `stop`: its first byte, and it, or None if too long."""
    if position and stop:
        # A line that began earlier belongs to the piece in which it began.
        stream.seek(position - 1)
        position += len(stream.readline(stop - position + 1)) - 1
    while (stop is None or position < stop) and (line := stream.readline(MAX_RECORD_BYTES + 1)):
        start, position = position, position + len(line)
        if len(line) > MAX_RECORD_BYTES:
            yield start, None
            while not line.endswith(b"\n") and (line := stream.readline(BUFFER_BYTES)):
                position += len(line)
            continue
        if not start:
            line = line.removeprefix(codecs.BOM_UTF8)
        if b"\r" not in line:
            yield start, line
            continue
        for part in line.splitlines(keepends=True):  # CR alone ends a line too.
            yield start, part
            start += len(part)


def with_line_feeds(text: str) -> str:
    """Line ends become LF, as in Python's text mode, so that a file reads the same from any system."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Lines(FilePiece):
    """A record on each line. A position is a line's first byte."""

    record_name = "line"

    def _can_cut(self) -> bool:
        return not compression_of(self.name) and self.reading.encoding == "utf-8"

    def _read(self, advance: Advance) -> Iterator[Record]:
        # The last line ends a little past `stop`.
        span = (max(0, self.start - 1), self.stop + 2 * BUFFER_BYTES) if self.stop else None
        with open_content(self.file, advance, self.reading.encoding, span) as stream:
            if not self.start:
                require_text(stream, self.name)
            yield from self._parse(stream)

    def _parse(self, stream: io.BufferedReader) -> Iterator[Record]:
        parse = self._line_parser()
        for position, line in read_lines(stream, self.start, self.stop):
            yield Record(position, TOO_LARGE if line is None else parse(line))

    @abc.abstractmethod
    def _line_parser(self) -> Callable[[bytes], Fields | Skip]: ...

    def place(self, index: int, position: int) -> str:
        if self.start > (0 if self.file.is_remote else _MAX_COUNTED_BYTES):
            return f"{self.file.location}, the line at byte {position:,}"
        if self.start:
            with open_content(self.file, lambda size: None) as stream:
                index += sum(1 for _ in read_lines(stream, 0, self.start))
        return super().place(index, index)


class TextLines(Lines):
    format_name = "text"

    def _parse(self, stream: io.BufferedReader) -> Iterator[Record]:
        if not (self.start or self.reading.text_unit):
            head, stream = take_head(stream, _SAMPLE_BYTES)
            if width := _wrapping_width(head.decode("utf-8", "replace")):
                raise SourceError(
                    f"{self.file.location} looks like running text, wrapped at about {width} columns.\n"
                    "Each line would be a document of its own, and the lines would be shuffled.\n"
                    "To read each file as one document: --text-unit file\n"
                    "If each line is a document: --text-unit line"
                )
        return super()._parse(stream)

    def _line_parser(self) -> Callable[[bytes], Fields | Skip]:
        column, columns = self.reading.text_columns[0], self.reading.columns
        return lambda line: only_text(decode(line.rstrip(b"\r\n")), column, columns)


def _wrapping_width(text: str) -> int | None:
    """Lines are wrapped if most end within a sentence, just where the next word no longer fits."""
    lines = [line.rstrip() for line in text.splitlines()]
    breaks = [(line, after.split()[0]) for line, after in itertools.pairwise(lines) if line and after]
    if len(breaks) < 5:
        return None
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    carried = collections.Counter(
        word
        for line, word in breaks
        if width - min(len(word), 15) - 2 <= len(line) and line[-1] not in ".!?。" and not word[0].isdigit()
        if " " in line or not line.isascii()  # A URL or a name is no sentence.
    )
    # Lines that a program made from one pattern are as even, but they all start alike.
    starts = collections.Counter(word.partition("_")[0].rstrip("0123456789:.") for _, word in breaks)
    is_wrapped = carried.total() >= 0.6 * len(breaks) >= max(starts.values())
    return width if is_wrapped and width in _WRAPPING_WIDTHS else None


class WholeText(FilePiece):
    format_name = "text"

    def _read(self, advance: Advance) -> Iterator[Record]:
        data = bytearray()
        with open_content(self.file, advance, self.reading.encoding) as stream:
            require_text(stream, self.name)
            while len(data) <= MAX_RECORD_BYTES and (block := stream.read1(BUFFER_BYTES)):
                data += block
        text = TOO_LARGE if len(data) > MAX_RECORD_BYTES else decode(bytes(data), "utf-8-sig")
        text = with_line_feeds(text) if isinstance(text, str) else text
        yield Record(0, only_text(text, self.reading.text_columns[0], self.reading.columns))

    def place(self, index: int, position: int) -> str:
        return self.file.location
