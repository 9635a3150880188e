"""Where one build puts a dataset together, and how it keeps other builds from the same output folder.

Each build has a folder of its own in `DIR/.shardmill-building`, with a *ticket* in it, and may publish only
while the ticket exists. A build takes over by deleting the others' tickets and then their drafts, which
leaves them nothing to publish. On a disk, a lock refuses the second build first. An object store has
no lock that a killed build would give back, so there the newer build wins.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
from pydantic import TypeAdapter

from shardmill.pipelines.storage.base import Storage, storage_for
from shardmill.schemas.errors import BuildError
from shardmill.schemas.manifest import InsidePath
from shardmill.schemas.urls import is_object_url

_PATHS = TypeAdapter(list[InsidePath])


@dataclass(frozen=True)
class Workspace:
    output: str
    build_id: str

    @property
    def storage(self) -> Storage:
        return storage_for(self.output)

    @property
    def _root(self) -> str:
        return f"{self.output}/.shardmill-building"

    @property
    def folder(self) -> str:
        return f"{self._root}/{self.build_id}"

    @property
    def draft(self) -> str:
        return f"{self.folder}/dataset"

    @property
    def scratch(self) -> str:
        return f"{self.folder}/scratch"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """On a disk, keep other builds out, and leave no folder that was made only for that."""
        if is_object_url(self.output):
            yield
            return
        root = Path(self._root)
        created = [str(folder) for folder in root.parents if not folder.exists()]
        root.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(root / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BuildError(
                f"another build is writing to {self.output}; wait for it, or choose another --out"
            ) from None
        try:
            yield
        finally:
            for entry in root.iterdir():
                if not (entry / "journal").exists():
                    self.storage.delete_folder(str(entry))
            (root / "lock").unlink(missing_ok=True)
            lock.release()
            self.storage.prune([self._root, *created])

    def enter(self) -> None:
        self.storage.write(f"{self.folder}/ticket", [b"\n"])

    def require_ticket(self) -> None:
        if self.storage.size(f"{self.folder}/ticket") is None:
            raise BuildError(
                f"this build no longer has {self.folder}. Either a newer build has taken {self.output} over, "
                "or a worker does not see the same storage as the launcher"
            )

    def take_over(self) -> None:
        """End every other build of this folder, running or killed, and answer for what they left in it."""
        self.require_ticket()
        for other in self._builds() - {self}:
            other.stand_down()
            if paths := other.journal():
                self.add_to_journal(paths)
            other.remove()

    def stand_down(self) -> None:
        """After this the build can publish nothing. Its journal stays."""
        self.storage.delete([f"{self.folder}/ticket"])
        self.storage.delete_folder(self.draft)
        self.storage.delete_folder(self.scratch)

    def remove(self) -> None:
        self.storage.delete_folder(self.folder)

    def journal(self) -> set[str]:
        """Files of the output folder that this build, or one before it, had begun to replace."""
        try:
            return set(_PATHS.validate_json(self.storage.read(f"{self.folder}/journal")))
        except FileNotFoundError:
            return set()

    def journals(self) -> set[str]:
        """Those of every build."""
        return {path for build in self._builds() for path in build.journal()}

    def add_to_journal(self, paths: Iterable[str]) -> None:
        listed = sorted(self.journal().union(paths))
        self.storage.write(f"{self.folder}/journal", [_PATHS.dump_json(listed)])
        self.storage.flush([f"{self.folder}/journal"])

    def _builds(self) -> set["Workspace"]:
        names = {path.partition("/")[0] for path in self.storage.sizes(self._root) if "/" in path}
        return {Workspace(self.output, name) for name in names}
