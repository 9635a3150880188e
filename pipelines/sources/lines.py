"""Formats that hold a record on each line: JSON Lines and plain text. Also a whole file as one document."""

import abc
import codecs
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, Self

import msgspec

from shardmill.pipelines.sources.base import EMPTY, MAX_RECORD_BYTES, TOO_LARGE, Advance, Fate, Record, Skip
from shardmill.pipelines.sources.columns import decode, text_in
from shardmill.pipelines.sources.piece import FilePiece

# Further into a file, an error gives the byte: counting the lines before it would take minutes.
_MAX_COUNTED_BYTES = 2**31


class _Lines(FilePiece):
    """The lines that begin between the bytes `start` and `stop`. A position is a line's first byte."""

    record_name = "line"

    def cut(self, task_bytes: int) -> Iterator[Self]:
        if self.file.compression:
            yield self
            return
        count = -(-self.size // task_bytes)
        for index in range(count):
            start, stop = self.size * index // count, self.size * (index + 1) // count
            yield dataclasses.replace(self, size=stop - start, start=start, stop=stop)

    def _read(self, advance: Advance) -> Iterator[Record]:
        parse = self._parser()
        for position, line in self._lines(advance):
            yield position, TOO_LARGE if line is None else parse(line)

    @abc.abstractmethod
    def _parser(self) -> Callable[[bytes], str | Skip]: ...

    def _lines(self, advance: Advance) -> Iterator[tuple[int, bytes | None]]:
        """Each line with its line end, or None in place of one that is too long."""
        with self.file.open(advance) as stream:
            position, stop = self.start, self.stop
            if position and stop:
                # A line that began earlier belongs to the piece in which it began.
                stream.seek(position - 1)
                position += len(stream.readline(stop - position + 1)) - 1
            while (stop is None or position < stop) and (line := stream.readline(MAX_RECORD_BYTES + 1)):
                start, position = position, position + len(line)
                if len(line) > MAX_RECORD_BYTES:
                    yield start, None
                    while not line.endswith(b"\n") and (line := stream.readline(2**20)):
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

    def place(self, index: int, position: int) -> str:
        if self.start > _MAX_COUNTED_BYTES:
            return f"{self.file.location}, the line at byte {position:,}"
        earlier = dataclasses.replace(self, start=0, stop=self.start)._lines(lambda size: None)
        return super().place(index + sum(1 for _ in earlier), position)


class TextLines(_Lines):
    format_name = "text"

    def _parser(self) -> Callable[[bytes], str | Skip]:
        return lambda line: decode(line.rstrip(b"\r\n"))


class JsonLines(_Lines):
    format_name = "JSON Lines"

    def _parser(self) -> Callable[[bytes], str | Skip]:
        return _json_parser(self.column)


@functools.cache
def _json_parser(column: str) -> Callable[[bytes], str | Skip]:
    def thorough(line: bytes) -> str | Skip:
        """Reads what msgspec refuses and Python writes (NaN, lone surrogates), and explains the rest."""
        text = decode(line, "utf-8-sig")
        if isinstance(text, Skip):
            return text
        if not text.strip():
            return EMPTY
        try:
            return text_in(json.loads(text), column)
        except (ValueError, RecursionError) as error:
            cause = re.sub(r"line \d+ column \d+ \(char (\d+)\)", r"character \1", str(error))
            return Skip(
                Fate.MALFORMED,
                f"this is not one whole JSON object ({cause}): {text.strip()[:60]!r}; "
                "mend or remove the line",
            )

    try:
        # Only the text is built, so the other keys may hold anything.
        record = msgspec.defstruct("Record", [("text", str)], rename={"text": column}, gc=False)
    except ValueError:  # msgspec takes no key that needs escapes.
        return thorough
    decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(record)

    def parse(line: bytes) -> str | Skip:
        try:
            text: str = decoder.decode(line).text
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return thorough(line)
        return text

    return parse


class WholeText(FilePiece):
    format_name = "text"

    def _read(self, advance: Advance) -> Iterator[Record]:
        data = bytearray()
        with self.file.open(advance) as stream:
            while len(data) <= MAX_RECORD_BYTES and (block := stream.read1(2**18)):  # type: ignore[attr-defined]
                data += block
        text = TOO_LARGE if len(data) > MAX_RECORD_BYTES else decode(bytes(data), "utf-8-sig")
        # Line ends become LF, as in Python's text mode, so a file reads the same from any system.
        yield 0, text.replace("\r\n", "\n").replace("\r", "\n") if isinstance(text, str) else text

    def place(self, index: int, position: int) -> str:
        return self.file.location
