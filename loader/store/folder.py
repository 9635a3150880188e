"""Where a reader's files come from."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

import pyarrow as pa

from shardmill.loader.store.local import LocalFolder
from shardmill.schemas.files import ShardFile
from shardmill.schemas.io.mapping import UnmappedFile
from shardmill.schemas.manifest import Manifest


class Folder(Protocol):
    location: str
    """For messages. It holds no secret."""
    manifest: Manifest
    most_open: int
    """How many shards a reader may keep mapped."""

    def check(self, files: Sequence[ShardFile]) -> None:
        """Raise now about what would stop the reading later, if a few calls can find it."""

    def check_sizes(self, files: Sequence[ShardFile]) -> None:
        """Raise now about a short file, if that takes no download."""

    def map(self, file: ShardFile) -> pa.Buffer | UnmappedFile:
        """The second where the file system refuses to map it."""

    def verify(self, file: ShardFile, data: pa.Buffer | UnmappedFile) -> None:
        """Raise unless what `map` gave is known to have the manifest's checksum, or need not be checked."""

    def has_changed(self, file: ShardFile) -> bool:
        """Whether the file has been written to since it was mapped."""

    def release(self, file: ShardFile) -> None:
        """The reader has done with it."""

    def read(self, path: str, most_bytes: int) -> pa.Buffer:
        """Any file, unchecked and past any cache."""


@runtime_checkable
class CachedFolder(Folder, Protocol):
    """A remote one, whose files pass through a cache."""

    cache_size: int

    def expect(self, files: Iterable[ShardFile], most_open: int, spare_files: int, afresh: bool) -> None:
        """Fetch these in order, in a thread, while at most `spare_files` wait unread."""


def open_folder(
    data: str | os.PathLike[str],
    verify_checksums: bool = True,
    manifest: Manifest | None = None,
    **remote_options: Any,
) -> Folder:
    """A dataset at a path or a URL, even a damaged one. Its `location`, `manifest` and `read` are public.

    `manifest` is the folder's own, if the caller has it already.
    """
    if "://" not in os.fspath(data):
        return LocalFolder(data, verify_checksums, manifest)
    from shardmill.loader.store.remote import RemoteFolder

    return RemoteFolder(os.fspath(data), manifest, **remote_options)
