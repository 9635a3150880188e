"""What searching needs of a disk or an object store.

One walk serves both. `LocalTree` asks the disk as it goes, and knows links; `ObjectTree` answers from a
single listing, since each question would be a request.
"""

from typing import Protocol

from shardmill.pipelines.sources.base import SourceFile


class Tree(Protocol):
    """Folders and files, on a disk or in an object store."""

    def exists(self, location: str) -> bool: ...

    def is_folder(self, location: str) -> bool: ...

    def is_file(self, location: str) -> bool: ...

    def names(self, folder: str) -> list[str]: ...

    def read(self, location: str) -> bytes: ...

    def resolve(self, location: str) -> str:
        """The one spelling that all links to it share."""

    def file(self, name: str, location: str) -> SourceFile: ...
