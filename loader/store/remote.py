"""A dataset at a URL."""

import collections
import contextlib
import functools
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import platformdirs
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from shardmill.loader.store.cache import ShardCache
from shardmill.loader.store.over_fsspec import copy_over_fsspec
from shardmill.loader.store.over_http import copy_over_http
from shardmill.schemas.errors import ConfigError, DatasetError, explain
from shardmill.schemas.files import ShardFile
from shardmill.schemas.io.flaws import checksum_flaw, size_flaw
from shardmill.schemas.io.hub import hub_file_url
from shardmill.schemas.io.mapping import UnmappedFile, map_or_open, map_or_read
from shardmill.schemas.io.retry import Retry, TransientError
from shardmill.schemas.io.urls import below, climb, is_url, without_secrets
from shardmill.schemas.manifest import Manifest
from shardmill.schemas.quantities import format_size
from shardmill.schemas.settings import Size

DEFAULT_CACHE_SIZE = "50GB"
_MAX_MANIFEST_BYTES = 2**30
# A wrong address should fail at once, while a run of weeks should outlast an outage of minutes.
_READ_RETRIES, _SHARD_RETRIES = 4, 16
# "Too many requests" is no sign of a wrong address, and is to be expected when all ranks start at once.
_THROTTLED_RETRIES = 20


class RemoteFolder:
    most_open = 2

    def __init__(
        self,
        url: str,
        manifest: Manifest | None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        try:
            size = TypeAdapter(Size).validate_python(DEFAULT_CACHE_SIZE if cache_size is None else cache_size)
        except ValidationError as error:
            raise ConfigError(f"cache_size: {explain(error)}") from None
        root = platformdirs.user_cache_path("shardmill") if cache_dir is None else Path(cache_dir)
        self.cache = ShardCache(root.expanduser().absolute() / "shards", size)
        self.cache_size: int = size
        self._url, self._options = url.rstrip("/"), storage_options or {}
        self.location = without_secrets(self._url).rstrip("/")
        self.manifest = manifest or Manifest.open(
            lambda path: self.read(path, _MAX_MANIFEST_BYTES).to_pybytes(), self.location
        )
        self._ahead: _Ahead | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_ahead": None}

    def check(self, files: Sequence[ShardFile]) -> None:
        largest = max(file.size for file in files)
        if largest > self.cache_size:
            raise ConfigError(
                f"cache_size is {format_size(self.cache_size)}, less than one shard of {self.location} "
                f"({format_size(largest)}); raise it"
            )
        self.cache.check_locks()

    def check_sizes(self, files: Sequence[ShardFile]) -> None:
        pass

    def map(self, file: ShardFile) -> pa.Buffer | UnmappedFile:
        data = self.cache.map(file, functools.partial(self._download, file))
        if self._ahead and self._ahead.pid == os.getpid():
            self._ahead.arrived(file)
        return data

    def verify(self, file: ShardFile, data: pa.Buffer | UnmappedFile) -> None:
        """The cache has done so."""

    def has_changed(self, file: ShardFile) -> bool:
        """The cache only ever replaces a file."""
        return False

    def release(self, file: ShardFile) -> None:
        self.cache.release(file)

    def read(self, path: str, most_bytes: int) -> pa.Buffer:
        with tempfile.TemporaryDirectory() as scratch:
            self._copy(path, Path(scratch, "file"), most_bytes, _READ_RETRIES, lambda: None)
            return map_or_read(Path(scratch, "file"))

    def expect(self, files: Iterable[ShardFile], most_open: int, spare_files: int, afresh: bool) -> None:
        self.most_open = most_open
        if self._ahead and self._ahead.pid == os.getpid() and afresh:
            self._ahead.stop()
        if afresh or not self._ahead or self._ahead.pid != os.getpid():
            self._ahead = _Ahead(self, spare_files)
        self._ahead.add(files)

    def fetch(self, file: ShardFile) -> None:
        self.cache.fetch(file, functools.partial(self._download, file))

    def _download(self, file: ShardFile, target: Path) -> None:
        flaws = []

        def check() -> None:
            flaw = size_flaw(file, target.stat().st_size) or checksum_flaw(file, map_or_open(target))
            if not flaw:
                return
            flaws.append(flaw)
            if len(flaws) < 3:
                raise TransientError(f"it {flaw}")
            raise DatasetError(f"{self.location}/{file.path} {flaw}; upload it again")

        self._copy(file.path, target, file.size, _SHARD_RETRIES, check)

    def _copy(
        self, path: str, target: Path, most_bytes: int, retries: int, check: Callable[[], None]
    ) -> None:
        """`check` may raise `TransientError` about what arrived. A failure may delete `target`."""
        url, path = climb(self._url, path)
        location, headers = f"{without_secrets(url).rstrip('/')}/{path}", self._options.get("headers", {})

        def attempt() -> None:
            if url.startswith("hf://"):
                copy_over_http(hub_file_url(url, path), headers, location, target, most_bytes)
            elif is_url(url):
                copy_over_http(below(url, path), headers, location, target, most_bytes)
            else:
                copy_over_fsspec(url, self._options, path, location, target)
            check()

        log = logging.getLogger("shardmill")
        log.info("fetching %s", location)
        retry = Retry(
            location, retries, log.warning, throttled_retries=_THROTTLED_RETRIES, failure=DatasetError
        )
        retry.run(attempt)


class _Ahead:
    """Its thread lives only while there is something that it may fetch."""

    def __init__(self, folder: RemoteFolder, spare_files: int) -> None:
        self.pid = os.getpid()
        self._folder, self._spare_files = folder, spare_files
        self._waiting: collections.OrderedDict[str, ShardFile] = collections.OrderedDict()
        self._unread: set[str] = set()
        self._lock = threading.Lock()
        self._running = False

    def add(self, files: Iterable[ShardFile]) -> None:
        with self._lock:
            self._waiting |= {file.path: file for file in files}
            self._wake()

    def arrived(self, file: ShardFile) -> None:
        with self._lock:
            self._waiting.pop(file.path, None)
            self._unread.discard(file.path)
            self._wake()

    def stop(self) -> None:
        self._spare_files = 0

    def _has_work(self) -> bool:
        return bool(self._waiting) and len(self._unread) < self._spare_files

    def _wake(self) -> None:
        if self._has_work() and not self._running:
            self._running = True
            threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._has_work():
                    self._running = False
                    return
                path, file = self._waiting.popitem(last=False)
                self._unread.add(path)
            with contextlib.suppress(Exception):  # The reader meets the same failure, where it can raise it.
                self._folder.fetch(file)
