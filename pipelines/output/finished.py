"""Merged parts and shards that outlive a failed or killed build, so that a restart need not redo them."""

import json
from dataclasses import dataclass
from typing import Any

from shardmill.pipelines.storage.base import storage_for
from shardmill.pipelines.storage.checked import has_checksum, read_checked, write_checked
from shardmill.schemas.files import StoredFile


@dataclass(frozen=True)
class FinishedWork:
    location: str
    """A folder that is named after all that decides its files' bytes."""
    is_resumed: bool
    """Whether an earlier build left anything there."""

    def find(self, path: str) -> Any:
        """What `keep` was told of this file, or None unless it is there and whole."""
        if not self.is_resumed or not (data := read_checked(self._meta(path))):
            return None
        checksum, result = json.loads(data)
        return result if has_checksum(f"{self.location}/{path}", checksum) else None

    def keep(self, file: StoredFile, result: Any) -> None:
        """`result` is JSON: what the job needs to know of the file."""
        write_checked(self._meta(file.path), json.dumps([file.checksum, result]).encode())

    def forget(self, paths: list[str]) -> None:
        storage_for(self.location).delete(list(map(self._meta, paths)))

    def discard(self) -> None:
        storage_for(self.location).delete_folder(self.location)

    def _meta(self, path: str) -> str:
        return f"{self.location}/{path}.meta"
