"""From a file's bytes to its content: decompressed where its name says so, and in UTF-8."""

import bz2
import codecs
import contextlib
import io
import lzma
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

from isal import igzip, isal_zlib

from shardmill.pipelines.sources.base import Advance, SourceFile, Span

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BUFFER_BYTES = 2**18


class CorruptArchiveError(Exception):
    pass


def _open_zstd(stream: io.BufferedReader) -> Any:
    # The default window is too small for files made with `zstd --long=31`.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


class _Streams(io.RawIOBase):
    """`lzma.open` and `bz2.open` take padding, or a damaged second stream, for the end of the file."""

    def __init__(self, stream: io.BufferedReader, new_decompressor: Callable[[], Any]) -> None:
        self._stream, self._new_decompressor = stream, new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data
                while not (compressed := compressed.lstrip(b"\0")):
                    if not (compressed := self._stream.read(BUFFER_BYTES)):
                        return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (compressed := self._stream.read(BUFFER_BYTES)):
                raise EOFError
            data = self._decompressor.decompress(compressed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


# These raise on an archive that is cut short. Several others end silently.
DECOMPRESSORS: dict[str, Callable[[io.BufferedReader], Any]] = {
    ".gz": igzip.open,
    ".gzip": igzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".xz": lambda stream: io.BufferedReader(_Streams(stream, lzma.LZMADecompressor), BUFFER_BYTES),
    ".bz2": lambda stream: io.BufferedReader(_Streams(stream, bz2.BZ2Decompressor), BUFFER_BYTES),
}
# gzip and bzip2 raise OSError. A `SourceFile`'s own failures arrive as SourceError.
_CORRUPTION: tuple[Any, ...] = (OSError, isal_zlib.error, zstd.ZstdError, lzma.LZMAError)

# What cannot be decoded becomes invalid UTF-8, so that the record that holds it is the one refused.
codecs.register_error("shardmill.mark", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def suffix_of(name: str) -> str:
    """In lower case, with its dot."""
    return name[name.rfind(".") :].lower()


def compression_of(name: str) -> str | None:
    suffix = suffix_of(name)
    return suffix if suffix in DECOMPRESSORS else None


class _AsUtf8(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, encoding: str) -> None:
        self._text = io.TextIOWrapper(stream, encoding, "shardmill.mark", newline="")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._text.read(len(buffer) // 4).encode("utf-8", "surrogatepass")
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def open_content(
    file: SourceFile, advance: Advance, encoding: str = "utf-8", span: Span | None = None
) -> Iterator[io.BufferedReader]:
    """Reading raises EOFError where an archive is cut short. `span` is what will be read, if not all."""
    with file.open() as raw:
        raw.advance = advance
        if span:
            raw.expect([span])
        stream: Any = io.BufferedReader(raw, min(BUFFER_BYTES, file.size or BUFFER_BYTES))
        content = stream
        compression = compression_of(file.name) if file.size != 0 else None
        try:
            if compression:
                content = DECOMPRESSORS[compression](stream)
            text = (
                content
                if encoding == "utf-8"
                else io.BufferedReader(_AsUtf8(content, encoding), BUFFER_BYTES)
            )
            yield text
        except _CORRUPTION as error:
            raise CorruptArchiveError(str(error)) from None
