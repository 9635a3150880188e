"""Open a source's file as bytes, decompressed where its name says so."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from isal import igzip, isal_zlib

from shardmill.pipelines.sources.base import Advance
from shardmill.schemas.errors import SourceError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BUFFER_BYTES = 2**18


def _open_zstd(stream: BinaryIO) -> Any:
    # The default window is too small for files made with `zstd --long=31`.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


# These libraries raise on an archive that is cut short. Several others end silently.
DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": igzip.open,
    ".gzip": igzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
_CORRUPTION: tuple[Any, ...] = (igzip.BadGzipFile, isal_zlib.error, zstd.ZstdError)


class _Metered(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, advance: Advance) -> None:
        self._raw = raw
        self._advance = advance

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._raw.readinto(buffer) or 0
        self._advance(count)
        return count


@dataclass(frozen=True)
class SourceFile:
    name: str
    """Short, unique in the source, and free of this machine's folders. Its suffixes give the format."""
    location: str
    size: int
    version: int
    """The time of the last change."""

    @property
    def compression(self) -> str | None:
        suffix = os.path.splitext(self.name)[1].lower()
        return suffix if suffix in DECOMPRESSORS else None

    @contextlib.contextmanager
    def open(self, advance: Advance = lambda size: None) -> Iterator[BinaryIO]:
        """The content. Reading raises EOFError where an archive is cut short."""
        try:
            with open(self.location, "rb", buffering=0) as raw:
                self._refuse_change(raw)
                stream = cast(BinaryIO, io.BufferedReader(_Metered(raw, advance), _BUFFER_BYTES))
                yield DECOMPRESSORS[self.compression](stream) if self.compression and self.size else stream
                self._refuse_change(raw)
        except _CORRUPTION as error:
            raise SourceError(
                f"{self.location} is damaged, or is not a {self.compression} file ({error}); "
                "fetch it again, correct its name, or leave it out"
            ) from None
        except OSError as error:
            raise SourceError(f"cannot read {self.location}: {error.strerror or error}") from None

    def _refuse_change(self, raw: io.FileIO) -> None:
        status = os.fstat(raw.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
            raise SourceError(f"{self.location} changed during the build; build again once it is complete")
