"""JSON Lines, and a JSON array of records."""

import codecs
import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from shardmill.pipelines.sources.base import EMPTY, MAX_RECORD_BYTES, TOO_LARGE, Fate, Record, Skip
from shardmill.pipelines.sources.formats.columns import decode, text_in
from shardmill.pipelines.sources.formats.lines import Lines
from shardmill.pipelines.sources.formats.streams import BUFFER_BYTES, open_content

_SPACE = re.compile(r"[ \t\r\n]*")
# An array's positions start past any byte, which tells `place` that they are no lines.
_FIRST_ITEM = 2**62


class JsonLines(Lines):
    format_name = "JSON Lines"

    def _line_parser(self) -> Callable[[bytes], str | Skip]:
        return _record_parser(self.reading.column)


class Json(JsonLines):
    """`.json` is used for both forms, so the first character decides. An array is not cut."""

    format_name = "JSON"

    def _can_cut(self) -> bool:
        if not super()._can_cut():
            return False
        with open_content(self.file, lambda size: None, span=(0, BUFFER_BYTES)) as stream:
            return not _is_array(stream)

    def _parse(self, stream: io.BufferedReader) -> Iterator[Record]:
        if self.stop or not _is_array(stream):
            return super()._parse(stream)
        records = _ArrayReader(stream).records(self.reading.column)
        return ((_FIRST_ITEM + number, record) for number, record in enumerate(records))

    def place(self, index: int, position: int) -> str:
        if position >= _FIRST_ITEM:
            return f"{self.file.location}, item {index + 1} of the array"
        return super().place(index, position)


def _is_array(stream: io.BufferedReader) -> bool:
    return stream.peek(1).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def _describe(error: Exception) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)


@functools.cache
def _record_parser(column: str) -> Callable[[bytes], str | Skip]:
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
            return Skip(
                Fate.MALFORMED,
                f"this is not one whole JSON object ({_describe(error)}): {text.strip()[:60]!r}; mend or "
                "remove the line. A file must hold an object on each line, or be a .json array of objects",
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


class _ArrayReader:
    """Holds an item or two of the array at a time."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape").decode
        self._raw_decode = json.JSONDecoder().raw_decode
        self._text, self._at = "", 0

    def records(self, column: str) -> Iterator[str | Skip]:
        parse = _record_parser(column)
        try:
            self._take("[")
            ended = self._peek() == "]" and bool(self._take("]"))
            while not ended:
                item = self._item()
                if item is None:
                    yield Skip(Fate.DAMAGED_FILE, TOO_LARGE.cause)
                    return
                yield parse(item.encode("utf-8", "surrogateescape")) if item != "null" else EMPTY
                ended = self._take(",]") == "]"
            if self._peek():
                raise ValueError("more follows its end")
        except (ValueError, RecursionError) as error:
            yield Skip(
                Fate.DAMAGED_FILE,
                f"the JSON array is malformed or cut short here ({_describe(error)}), so the rest of it "
                "cannot be read; mend the file",
            )

    def _read_more(self) -> bool:
        # Doubling keeps the time for one enormous item linear.
        data = self._stream.read(min(max(BUFFER_BYTES, len(self._text) - self._at), MAX_RECORD_BYTES // 4))
        if data:
            self._text, self._at = self._text[self._at :] + self._decode(data), 0
        return bool(data)

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, allowed: str) -> str:
        found = self._peek()
        if not found or found not in allowed:
            raise ValueError(f"expected one of {allowed!r}, found {repr(found) if found else 'the end'}")
        self._at += 1
        return found

    def _item(self) -> str | None:
        """The next item's own JSON, or None if it is too long."""
        self._peek()
        while True:
            try:
                _, end = self._raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and len(self._text) - self._at > MAX_RECORD_BYTES:
                    return None
                if not (may_go_on and self._read_more()):
                    raise
            else:
                if end < len(self._text) - 16 or not self._read_more():  # A number, too, may go on.
                    item, self._at = self._text[self._at : end], end
                    return item
