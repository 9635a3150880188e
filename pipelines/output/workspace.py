"""Where one build puts a dataset together, and how it keeps other builds from the same output folder.

Each build has a folder of its own in `DIR/.shardmill-building`, with a *ticket* in it, and may publish only
while the ticket exists. A build takes over by deleting the others' tickets and then their drafts, which
leaves them nothing to publish. On a disk, a lock refuses the second build first. An object store has
no lock that a killed build would give back, and some file systems have none at all, so there the newer build
wins.

Beside the builds' folders is `finished`, with the merged parts and shards of the latest plan. A build deletes
those of any other plan before it writes a shard. It also has the tokens that may serve a restart and no later
build: here no build into another folder finds them, and they go when this folder is deleted.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from pydantic import TypeAdapter

from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.runtime.events import Note, emit
from shardmill.pipelines.storage.base import Storage, storage_for
from shardmill.pipelines.storage.disk import Disk
from shardmill.schemas.errors import BuildError
from shardmill.schemas.files import InsidePath
from shardmill.schemas.io.locks import is_lock_refusal
from shardmill.schemas.io.urls import is_object_url
from shardmill.schemas.manifest import BUILD_FILE

_FINISHED = "finished"
_PATHS = TypeAdapter(list[InsidePath])


class _OutputDisk(Disk):
    """Deletes a file of the output folder by way of the build's *trash*, a folder that a newer build removes.

    A build can stall after it has seen its ticket. When it wakes, it can then delete nothing of the newer
    build's, just as it can put nothing in place without its draft.
    """

    def __init__(self, workspace: "Workspace") -> None:
        self._workspace = workspace

    def delete(self, locations: Sequence[str]) -> None:
        super().delete([self._move_to_trash(location) for location in locations])

    def _move_to_trash(self, location: str) -> str:
        workspace = self._workspace
        if location.startswith(f"{workspace.folder}/") or os.path.isdir(location):
            return location
        target = f"{workspace.trash}/{uuid.uuid4().hex}"
        try:
            os.rename(location, target)
        except FileNotFoundError:
            if not os.path.isdir(workspace.trash):
                raise _overtaken(workspace.output) from None
        return target


def _overtaken(output: str) -> BuildError:
    return BuildError(f"a newer build has taken {output} over; let it finish, or choose another --out")


@dataclass(frozen=True)
class Workspace:
    output: str
    build_id: str

    @property
    def storage(self) -> Storage:
        return storage_for(self.output) if is_object_url(self.output) else _OutputDisk(self)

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

    @property
    def _finished(self) -> str:
        return f"{self._root}/{_FINISHED}"

    @property
    def single_use_tokens(self) -> str:
        return f"{self._finished}/tokens"

    @property
    def trash(self) -> str:
        return f"{self.folder}/trash"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """On a disk with locks, keep other builds out. Leave no folder that was made only for that."""
        if is_object_url(self.output):
            yield
            return
        root = Path(self._root)
        created = [str(folder) for folder in root.parents if not folder.exists()]
        root.mkdir(parents=True, exist_ok=True)
        try:
            with self._lock():
                try:
                    yield
                finally:
                    self._remove_ended_builds()
        finally:
            self.storage.prune([self._root, *created])

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        path = Path(self._root, "lock")
        # A soft lock is a file, and one that a build left when its machine died would keep all others out.
        lock = filelock.FileLock(path, fallback_to_soft=False)
        with contextlib.ExitStack() as stack:
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise BuildError(
                    f"another build is writing to {self.output}; wait for it, or choose another --out"
                ) from None
            except OSError as error:
                if not is_lock_refusal(error):
                    raise
                stack.enter_context(self._without_lock(error))
            stack.callback(lock.release)
            stack.callback(path.unlink, missing_ok=True)
            yield

    @contextlib.contextmanager
    def _without_lock(self, refusal: OSError) -> Iterator[None]:
        """Warn, and say so if the build fails because a newer one has removed its files."""
        warning = (
            f"cannot lock {self.output} ({refusal.strerror}), so a second build into it is not refused: "
            "it takes over, and the first one fails. Run one build at a time there"
        )
        emit(Note(warning, warning=True))
        newest = Path(self._root, "newest")
        self.storage.write(str(newest), [self.build_id.encode()])

        def is_newest() -> bool:
            try:
                return newest.read_text() == self.build_id
            except OSError:
                return False

        try:
            yield
        except Exception as error:
            if is_newest():
                raise
            raise _overtaken(self.output) from error
        finally:
            if is_newest():
                newest.unlink(missing_ok=True)

    def _remove_ended_builds(self) -> None:
        """A journal stays for the next build. Another's ticket means that the lock did not keep it out."""
        with contextlib.suppress(FileNotFoundError):
            for entry in Path(self._root).iterdir():
                is_running = entry.name != self.build_id and (entry / "ticket").exists()
                if entry.name != _FINISHED and not is_running and not (entry / "journal").exists():
                    self.storage.delete_folder(str(entry))

    def enter(self) -> None:
        self.storage.write(f"{self.folder}/ticket", [b"\n"])
        if not is_object_url(self.output):
            os.mkdir(self.trash)

    def read_build_info(self) -> dict[str, Any]:
        """The draft's build.json."""
        return dict(json.loads(self.storage.read(f"{self.draft}/{BUILD_FILE}")))

    def write_build_info(self, info: dict[str, Any]) -> None:
        self.storage.write(f"{self.draft}/{BUILD_FILE}", [json.dumps(info, indent=2).encode(), b"\n"])

    def refuse_if_locked(self) -> None:
        """For a build that has no launcher to hold the lock."""
        path = Path(self._root, "lock")
        if not is_object_url(self.output) and path.exists():
            with contextlib.suppress(OSError), self._lock():
                pass

    def has_ticket(self) -> bool:
        return self.storage.size(f"{self.folder}/ticket") is not None

    def require_ticket(self) -> None:
        if not self.has_ticket():
            raise BuildError(
                f"this build no longer has {self.folder}. Either a newer build has taken {self.output} over, "
                "or a worker does not see the same storage as the launcher"
            )

    def take_over(self) -> None:
        """End every other build of this folder, running or killed, and answer for what they left in it."""
        self.require_ticket()
        for other in self._builds() - {self}:
            if not is_object_url(self.output):
                with contextlib.suppress(FileNotFoundError):  # In one step, since it may be in use.
                    os.rename(other.trash, f"{other.trash}-closed")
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

    def prune(self) -> None:
        """Remove the folders in which nothing is left."""
        for plan in self.finished_folders():
            self.storage.prune([*(f"{plan}/{name}" for name in self.storage.folders(plan)), plan])
        self.storage.prune([self._finished, self._root])

    def finished_folder(self, plan_key: str) -> str:
        return f"{self._finished}/{plan_key}"

    def finished_folders(self) -> list[str]:
        return [self.finished_folder(name) for name in self.storage.folders(self._finished)]

    def keep_only_finished(self, plan_key: str) -> FinishedWork:
        """That of one plan. No build of another plan can then publish."""
        self.require_ticket()
        own, found = self.finished_folder(plan_key), self.finished_folders()
        for location in set(found) - {own, self.single_use_tokens}:
            self.storage.delete_folder(location)
        return FinishedWork(own, is_resumed=own in found)

    def remove_single_use_tokens(self) -> None:
        if self.has_ticket():  # Or else a newer build may be using them.
            self.storage.delete_folder(self.single_use_tokens)

    def remove_finished_if_alone(self) -> None:
        # By tickets, since some stores go on listing a folder that has been emptied.
        if not any(other.has_ticket() for other in self._builds() - {self}):
            self.storage.delete_folder(self._finished)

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
        return {
            Workspace(self.output, name) for name in self.storage.folders(self._root) if name != _FINISHED
        }
