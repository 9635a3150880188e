"""Cut a stream of JSON into values, holding one or two at a time.

ijson 3.6 cannot stand in. It gives up on the rest of a file at one NaN, which Python writes, or at one byte
that is not UTF-8, even in a column that is not read. Its C backend silently turns a lone surrogate into "?".
Here each value keeps its own bytes, and so is judged by itself, as a line of JSON Lines is.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator

from shardmill.pipelines.sources.formats.streams import BUFFER_BYTES
from shardmill.schemas.records import MAX_RECORD_BYTES

_SPACE = re.compile(r"[ \t\r\n]*")


class ValueTooLargeError(Exception):
    pass


class JsonScanner:
    """Malformed JSON raises ValueError. Bytes that are not UTF-8 are passed on as they are."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape").decode
        self._raw_decode = json.JSONDecoder().raw_decode
        self._text, self._at = "", 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> bytes:
        """The next value's own JSON."""
        self.peek()
        while True:
            try:
                _, end = self._raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise ValueTooLargeError from None
                if not (may_go_on and self._read_more()):
                    raise
            else:
                if end < len(self._text) - 16 or not self._read_more():  # A number, too, may go on.
                    value, self._at = self._text[self._at : end], end
                    return value.encode("utf-8", "surrogateescape")

    def items(self) -> Iterator[bytes]:
        """Those of the array that comes next."""
        self._take("[")
        ended = self.peek() == "]" and bool(self._take("]"))
        while not ended:
            yield self.value()
            ended = self._take(",]") == "]"

    def enter(self, key: str) -> None:
        """Move to the value of `key`, in the object that comes next."""
        self._take("{")
        while json.loads(self.value().decode("utf-8", "surrogateescape")) != key:
            self._take(":")
            self.value()
            self._take(",")
        self._take(":")

    def _read_more(self) -> bool:
        # Doubling keeps the time for one enormous value linear.
        data = self._stream.read(min(max(BUFFER_BYTES, len(self._text) - self._at), MAX_RECORD_BYTES // 4))
        if data:
            self._text, self._at = self._text[self._at :] + self._decode(data), 0
        return bool(data)

    def _take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            raise ValueError(f"expected one of {allowed!r}, found {repr(found) if found else 'the end'}")
        self._at += 1
        return found
