"""`Storage` on S3 and GCS. Each process finds its own credentials, so none travels with a job."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import fsspec

from shardmill.pipelines.runtime.events import note
from shardmill.pipelines.storage.threads import map_in_threads
from shardmill.schemas.errors import BuildError, ConfigError
from shardmill.schemas.io.answers import cause_of, is_store_refusal
from shardmill.schemas.io.gcs import gcs_timeouts
from shardmill.schemas.io.retry import Retry, TransientError

T = TypeVar("T")

_THREADS = 32
# Besides those of the storage library itself.
_RETRIES = 3
_TIMEOUT_SECONDS = 60
# Silence is timed only once a request has been sent, so this is what ends an upload that has stalled.
_LONGEST_REQUEST_SECONDS = 3600

# The buckets of GCS that this process has seen not to be zonal.
_atomic_buckets: set[str] = set()


class Object(NamedTuple):
    size: int
    version: str

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Object":
        return cls(int(entry["size"]), str(entry.get("generation") or entry["ETag"]).strip('"'))


class ObjectStore:
    def __init__(self, url: str, retries: int = _RETRIES, read_timeout: float = _TIMEOUT_SECONDS) -> None:
        """`read_timeout` is for GCS. s3fs has its own."""
        protocol = url.partition("://")[0]
        try:
            options = gcs_timeouts(read_timeout, _LONGEST_REQUEST_SECONDS) if protocol == "gs" else {}
            self._files = fsspec.filesystem(protocol, use_listings_cache=False, **options)
        except ImportError:
            extra = "s3" if protocol == "s3" else "gcp"
            raise ConfigError(f"cannot open {url}; install shardmill with its [{extra}] extra") from None
        self._retries = retries

    def read(self, location: str) -> bytes:
        return bytes(self._ask(self._files.cat_file, location))

    def read_span(self, location: str, start: int, stop: int) -> bytes:
        return (
            bytes(self._ask(self._files.cat_file, location, start=start, end=stop)) if start < stop else b""
        )

    def read_spans(self, spans: Sequence[tuple[str, int, int]]) -> list[memoryview]:
        return _side_by_side(lambda span: memoryview(self.read_span(*span)), spans)

    def write(self, location: str, chunks: Iterable[bytes | memoryview], staging: str | None = None) -> None:
        self._refuse_zonal_bucket(location)
        # In one call, because an open file would publish what it has when an exception closes it.
        try:
            self._ask(self._files.pipe_file, location, b"".join(chunks))
        except FileNotFoundError:
            raise BuildError(f"cannot write {location}: its bucket does not exist; create it") from None

    def _refuse_zonal_bucket(self, location: str) -> None:
        protocol, _, bucket, key = location.split("/", 3)
        # As gcsfs does, take a server without TLS for an emulator, which knows nothing of layouts.
        if protocol != "gs:" or bucket in _atomic_buckets or self._files.base.startswith("http:"):
            return

        def ask_layout(_: str) -> Any:
            # Unlike the bucket's own metadata, this needs only the right to list objects.
            return self._files.call("GET", "b/{}/storageLayout", bucket, prefix=key, json_out=True)

        with contextlib.suppress(FileNotFoundError):  # There is no such bucket, which the write reports.
            if self._ask(ask_layout, location).get("locationType") == "zone":
                raise ConfigError(
                    f"gs://{bucket} is a zonal bucket, where a write is not atomic, so a task that runs "
                    "twice could truncate a shard. Put --out and --cache-dir in a regional bucket"
                )
        _atomic_buckets.add(bucket)

    def flush(self, locations: Sequence[str], evict: bool = False) -> None:
        """An object is durable once it is written."""

    def describe(self, location: str) -> Object | None:
        try:
            entry = self._ask(self._files.info, location)
        except FileNotFoundError:
            return None
        return Object.of(entry) if entry["type"] == "file" else None

    def size(self, location: str) -> int | None:
        found = self.describe(location)
        return found.size if found else None

    def objects(self, folder: str) -> dict[str, Object]:
        """Those below `folder`, by their path there."""
        prefix = f"{folder.partition('://')[2]}/"
        try:
            found = self._ask(self._files.find, folder, detail=True)
        except FileNotFoundError:
            return {}
        return {
            key.removeprefix(prefix): Object.of(entry)
            for key, entry in found.items()
            if key.startswith(prefix) and entry["type"] == "file" and not key.endswith("/")
        }

    def sizes(self, folder: str) -> dict[str, int]:
        return {path: found.size for path, found in self.objects(folder).items()}

    def folders(self, folder: str) -> list[str]:
        try:
            entries = self._ask(self._files.ls, f"{folder}/", detail=True)
        except FileNotFoundError:
            return []
        names = (entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory")
        return [name.rpartition("/")[2] for name in names if name != folder.partition("://")[2]]

    def transfer(self, pairs: Sequence[tuple[str, str]]) -> None:
        _side_by_side(lambda pair: self._ask(self._files.cp_file, *pair), pairs)

    def delete(self, locations: Sequence[str]) -> None:
        # One by one: a bulk delete takes names for globs, and passes over some failures.
        def delete(location: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._ask(self._files.rm_file, location)

        _side_by_side(delete, locations)

    def delete_folder(self, folder: str) -> None:
        self.delete([f"{folder}/{path}" for path in self.objects(folder)])

    def prune(self, folders: Iterable[str]) -> None:
        """A folder here is only a part of its objects' names."""

    def _ask(self, call: Callable[..., Any], location: str, *args: Any, **options: Any) -> Any:
        def attempt() -> Any:
            try:
                return call(location, *args, **options)
            except FileNotFoundError:
                raise FileNotFoundError(f"{location} does not exist") from None
            except Exception as error:  # Each storage library has its own.
                cause = cause_of(error)
                if is_store_refusal(error) or re.search("Credentials|ProfileNotFound", type(error).__name__):
                    raise BuildError(
                        f"{location} is refused ({cause}); check your credentials, and what they may reach"
                    ) from None
                raise TransientError(cause) from None

        return Retry(location, self._retries, note, failure=BuildError, verb="reach").run(attempt)


def _side_by_side(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    return map_in_threads(function, items, min(_THREADS, len(items)))
