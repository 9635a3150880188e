"""Fetch stretches of a file over HTTP with no byte lost or repeated, whether or not Range is honoured."""

import collections
import contextlib
import functools
import queue
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import httpx2

from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.sources.base import Span, changed_error
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.remote.responses import answer_of, sorting_failures
from shardmill.schemas.errors import SourceError
from shardmill.schemas.io.answers import raise_if_transient, refusal
from shardmill.schemas.io.hub import hub_token_for
from shardmill.schemas.io.retry import Retry, TransientError
from shardmill.schemas.io.urls import without_secrets

ENDLESS = 2**62
"""The end of a file of unknown size."""

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")

Block = tuple[int, bytes]
"""Where some bytes start, and they."""


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    fetching: Fetching
    way_out: str = ""
    """What to do if the host refuses the file."""

    @property
    def location(self) -> str:
        return without_secrets(self.url)

    @contextlib.contextmanager
    def get(self, start: int, stop: int) -> Iterator[httpx2.Response]:
        headers = {
            "Accept-Encoding": "identity",
            "Range": f"bytes={start}-{stop - 1 if stop < ENDLESS else ''}",
        }
        headers |= hub_token_for(self.url)  # httpx drops it on a redirect to another origin.
        with (
            sorting_failures(self.location),
            _client().stream(
                "GET", self.url, headers=headers, timeout=self.fetching.read_timeout
            ) as response,
        ):
            answer = answer_of(response)
            raise_if_transient(answer)
            if response.status_code not in (200, 206, 416):
                raise SourceError(refusal(answer, self.location, self.way_out))
            yield response


@functools.cache
def _client() -> httpx2.Client:
    return httpx2.Client(follow_redirects=True)


def start_and_size(response: httpx2.Response, location: str) -> tuple[int, int | None]:
    """The byte of the file at which the body starts, and the file's size where the server gives it."""
    header = response.headers.get("Content-Range", "")
    if response.status_code == 416:
        size = header.rpartition("/")[2]
        return ENDLESS, int(size) if size.isdecimal() else None
    if response.status_code == 200:
        length = response.headers.get("Content-Length")
        return 0, int(length) if length else None
    match = _CONTENT_RANGE.fullmatch(header)
    if not match:
        raise SourceError(f"{location} sent part of the file without saying which; download it instead")
    return int(match[1]), None if match[2] == "*" else int(match[2])


def version_of(response: httpx2.Response) -> str:
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified", "")


class Download:
    """A thread that fetches `spans` in order, a few blocks ahead of `next_block`."""

    def __init__(self, address: Address, size: int | None, version: str, spans: Sequence[Span]) -> None:
        self._address, self._size, self._version = address, size, version
        self._spans = collections.deque(spans)
        self._block = bytearray()  # It ends where the first span starts.
        self._blocks: queue.Queue[Block | BaseException | None] = queue.Queue(
            address.fetching.prefetch_blocks
        )
        self._stopped = threading.Event()
        self._retry = Retry(address.location, address.fetching.retries, note, self._stopped)
        threading.Thread(target=self._run, daemon=True).start()

    def next_block(self) -> Block | None:
        """None once the spans or the file have ended."""
        item = self._blocks.get()
        if not isinstance(item, tuple):
            self._blocks.put(item)  # For whoever asks again.
        if isinstance(item, BaseException):
            raise item
        return item

    def stop(self) -> None:
        self._stopped.set()
        with contextlib.suppress(queue.Empty):
            self._blocks.get_nowait()  # Wakes the thread if it waits for room.

    def _run(self) -> None:
        try:
            while self._spans:
                self._retry.run(self._request)
            self._put(None)
        except BaseException as error:
            if not self._stopped.is_set():
                self._blocks.put(error)

    def _put(self, item: Block | None) -> None:
        if not self._stopped.is_set():
            self._blocks.put(item)

    def _request(self) -> None:
        """Ask for the first span. If the whole file comes instead, take all the spans from it."""
        if not self._spans:
            return
        start, stop = self._spans[0]
        with self._address.get(start, stop) as response:
            at, size = start_and_size(response, self._address.location)
            self._refuse_other_file(size, version_of(response))
            whole = response.status_code == 200
            if response.status_code == 416 and self._size is None:
                self._end_of_file()
                return
            if at > start:
                raise SourceError(
                    f"{self._address.location} does not give byte {start:,}; download it instead"
                )
            for chunk in response.iter_raw():
                if self._size is not None and at + len(chunk) > self._size:
                    self._refuse_other_file(at + len(chunk), "")
                self._take(at, chunk)
                at += len(chunk)
                # At the file's end, read on: more bytes would mean that the listed size is wrong.
                if self._stopped.is_set() or (whole and not self._spans and at != self._size):
                    self._spans.clear()
                    return
        if self._size is None and whole and at >= start:
            self._end_of_file()
        elif self._spans and self._spans[0][0] == start:
            raise TransientError(f"the answer ended at byte {at:,}, before the file's end")

    def _take(self, at: int, chunk: bytes) -> None:
        while self._spans and at <= self._spans[0][0] < at + len(chunk):
            start, stop = self._spans[0]
            data = chunk[start - at : stop - at]
            self._block += data
            self._spans[0] = (start + len(data), stop)
            self._retry.failures = 0
            if start + len(data) == stop or len(self._block) >= self._address.fetching.block_size:
                self._flush()
            if start + len(data) == stop:
                self._spans.popleft()

    def _flush(self) -> None:
        if self._block:
            self._put((self._spans[0][0] - len(self._block), bytes(self._block)))
            self._block.clear()

    def _end_of_file(self) -> None:
        if self._spans:
            self._flush()
            self._spans.clear()

    def _refuse_other_file(self, size: int | None, version: str) -> None:
        location = self._address.location
        if None not in (size, self._size) and size != self._size:
            raise SourceError(
                f"{location} was listed with {self._size:,} bytes, and the server now gives another number. "
                "It has changed, or is being decompressed on the way; build again, or download it first"
            )
        if version and self._version and version != self._version:
            raise changed_error(location)
