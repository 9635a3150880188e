"""A file at a URL."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.sources.base import RawFile, SourceFile, Span, position_after_seek
from shardmill.pipelines.sources.formats.streams import compression_of
from shardmill.pipelines.sources.remote.download import (
    ENDLESS,
    Address,
    Block,
    Download,
    start_and_size,
    version_of,
)
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.schemas.errors import SourceError
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.io.retry import Retry

# What S3, GCS, CloudFront and Azure sign a URL with. It changes while the file does not.
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|signature|expires|(awsaccesskey|googleaccess|key-pair-)id|policy|sig|s[et]",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RemoteFile:
    name: str
    address: Address
    size: int | None = None
    version: str = ""
    honours_range: bool | None = None
    """None until the server has been asked."""
    content_id: str = ""
    """A hash of its bytes, where a listing gives one."""

    is_remote = True

    @property
    def location(self) -> str:
        return self.address.location

    @property
    def identity(self) -> str | None:
        if self.content_id:
            return f"{self.content_id} {self.size}"
        url, _, query = self.address.url.partition("?")
        lasting = [each for each in query.split("&") if not _SIGNATURE.fullmatch(each.partition("=")[0])]
        return fingerprint_of([url, lasting, self.size, self.version]) if self.version else None

    @property
    def fetching(self) -> Fetching:
        return self.address.fetching

    def download(self, spans: Sequence[Span]) -> Download:
        return Download(self.address, self.size, self.version, spans)

    def measured(self) -> Self:
        """With what the server says about it. A GET, because a signed URL may allow no HEAD."""
        if self.honours_range is not None:
            return self
        return Retry(self.location, self.address.fetching.retries, note).run(self._measure)

    def _measure(self) -> Self:
        with self.address.get(0, 1) as response:
            _, size = start_and_size(response, self.location)
        headers = response.headers
        if headers.get("Content-Encoding", "identity") != "identity" and not compression_of(self.name):
            raise SourceError(
                f"{self.location} is only served compressed, unlike its name; download it instead"
            )
        if (
            size is None
            and response.status_code == 200
            and "chunked" not in headers.get("Transfer-Encoding", "")
        ):
            raise SourceError(
                f"{self.location} comes without a length, so a broken connection would pass for its end; "
                "download it instead"
            )
        size = 0 if response.status_code == 416 else size
        ranges = response.status_code == 206
        return dataclasses.replace(self, size=size, version=version_of(response), honours_range=ranges)

    def can_seek(self) -> bool:
        return bool(self.measured().honours_range)

    @contextlib.contextmanager
    def open(self) -> Iterator[RawFile]:
        with OpenRemoteFile(self) as raw:
            yield raw


class _Blocks(Protocol):
    def next_block(self) -> Block | None: ...

    def stop(self) -> None: ...


class _Downloadable(SourceFile, Protocol):
    @property
    def fetching(self) -> Fetching: ...

    def download(self, spans: Sequence[Span]) -> _Blocks: ...


class OpenRemoteFile(RawFile):
    """Reading from the start fetches the whole file ahead, unless `expect` has named other bytes."""

    def __init__(self, file: _Downloadable) -> None:
        super().__init__()
        self._file = file
        self._end = ENDLESS if file.size is None else file.size
        self._expected: list[Span] = []
        self._download: _Blocks | None = None
        self._coming: list[Span] = []
        self._block_start, self._block = 0, memoryview(b"")
        self._position = 0

    def expect(self, spans: Sequence[Span]) -> None:
        self._expected = [(start, min(stop, self._end)) for start, stop in spans]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._file.size is None:
            raise SourceError(
                f"{self._file.location} comes without a length, which its format needs; download it"
            )
        self._position = position_after_seek(offset, whence, self._position, self._end)
        return self._position

    def readinto(self, buffer: Any) -> int:
        output = memoryview(buffer).cast("B")
        count = 0
        while count < len(output) and self._position < self._end:
            at = self._position - self._block_start
            if 0 <= at < len(self._block):
                data = self._block[at : at + len(output) - count]
                output[count : count + len(data)] = data
                count += len(data)
                self._position += len(data)
            else:
                self._fetch(len(output) - count)
        self.advance(count)
        return count

    def close(self) -> None:
        if self._download:
            self._download.stop()
        super().close()

    def _fetch(self, wanted: int) -> None:
        """Move to a block at or towards the position."""
        position = self._position
        while self._coming and self._coming[0][1] <= position:
            self._coming.pop(0)
        on_its_way = self._coming and max(self._coming[0][0], self._block_start) <= position
        if not (self._download and on_its_way):
            if self._download:
                self._download.stop()
            self._coming = self._spans_from(position, wanted)
            self._download = self._file.download(self._coming)
        block = self._download.next_block()
        if block is None:
            assert self._file.size is None, "a download of known bytes gives them or raises"
            self._end = position
        else:
            self._block_start, self._block = block[0], memoryview(block[1])
            if block[0] + len(block[1]) == self._end:
                self._download.next_block()  # Raises if the file turns out to be longer than was listed.

    def _spans_from(self, position: int, wanted: int) -> list[Span]:
        for index, (start, stop) in enumerate(self._expected):
            if start <= position < stop:
                return [(position, stop), *self._expected[index + 1 :]]
        if not position and not self._expected:
            return [(0, self._end)]
        # Reading on past what was expected: a very long line, or a format that jumps about.
        return [(position, min(position + max(wanted, self._file.fetching.block_size), self._end))]
