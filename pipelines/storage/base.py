"""What a build needs of storage, and which kind a location has."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from shardmill.pipelines.storage.disk import Disk
from shardmill.schemas.files import Checksum, StoredFile
from shardmill.schemas.io.urls import is_object_url

Chunk = bytes | memoryview


class Storage(Protocol):
    """Reading what is absent raises FileNotFoundError. Deleting it is no error."""

    def read(self, location: str) -> bytes: ...

    def read_spans(self, spans: Sequence[tuple[str, int, int]]) -> list[memoryview]:
        """For each (location, start, stop), those bytes, or fewer if the file is shorter."""

    def write(self, location: str, chunks: Iterable[Chunk], staging: str | None = None) -> None:
        """The file appears whole or not at all, even if two tasks write it at once.

        On a disk it grows in the folder `staging`, by default its own.
        """

    def flush(self, locations: Sequence[str], evict: bool = False) -> None:
        """Wait until these would outlast a power cut. With `evict`, they then leave the page cache."""

    def size(self, location: str) -> int | None:
        """None if it is absent."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every file below `folder`, by its path there."""

    def folders(self, folder: str) -> list[str]:
        """The names of those right inside `folder`."""

    def transfer(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Put each (source, target) in place. The source may or may not remain."""

    def delete(self, locations: Sequence[str]) -> None: ...

    def delete_folder(self, folder: str) -> None: ...

    def prune(self, folders: Iterable[str]) -> None:
        """Remove those that are empty, in order."""


def storage_for(location: str) -> Storage:
    if not is_object_url(location):
        return Disk()
    from shardmill.pipelines.storage.objects import ObjectStore

    return ObjectStore(location)


def store_file(dataset: str, path: str, chunks: Sequence[Chunk]) -> StoredFile:
    """Write a file of the dataset at `dataset`, and return its entry for the manifest."""
    storage_for(dataset).write(f"{dataset}/{path}", chunks)
    size = sum(memoryview(chunk).nbytes for chunk in chunks)
    return StoredFile(path=path, size=size, checksum=str(Checksum(*chunks)))
