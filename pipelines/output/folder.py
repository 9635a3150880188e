"""The output folder: what may be replaced in it, and how a dataset appears there.

A dataset is put together as a draft in a `Workspace`, so a failed build leaves an earlier dataset as it was.
Before anything outside that changes, a journal lists the files concerned. Only files that a journal or a
manifest lists are ever deleted.
"""

import fnmatch
import json
import os
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from shardmill.pipelines.output.card import Origin, card_to_write, is_unedited
from shardmill.pipelines.output.finished import FinishedWork
from shardmill.pipelines.output.workspace import Workspace
from shardmill.pipelines.storage.base import Storage
from shardmill.schemas.errors import BuildError, DatasetError
from shardmill.schemas.files import ShardFile, StoredFile
from shardmill.schemas.io.flaws import size_flaw
from shardmill.schemas.io.urls import is_object_url
from shardmill.schemas.manifest import (
    BUILD_FILE,
    CARD_FILE,
    DEDUP_FOLDER,
    DROPPED_FOLDER,
    MANIFEST_FILE,
    SOURCES_FILE,
    TOKENIZER_FOLDER,
    Manifest,
)

OVERWRITE_REMEDY = "pass --overwrite to replace it, or choose another --out"

_TOP_FILES = (BUILD_FILE, SOURCES_FILE)
_FOLDERS = ("train", "validation", TOKENIZER_FOLDER, DROPPED_FOLDER, DEDUP_FOLDER)
_RESERVED = (*_TOP_FILES, "tokenizer/tokenizer*.json", "*/shard-*-of-*.arrow", "*/tail.arrow")


class Move(NamedTuple):
    """A file of the dataset, and the folder in which it waits."""

    folder: str
    path: str

    @property
    def source(self) -> str:
        return f"{self.folder}/{self.path}"


@dataclass(frozen=True)
class OutputFolder:
    workspace: Workspace
    overwrite: bool

    @property
    def location(self) -> str:
        return self.workspace.output

    @property
    def _storage(self) -> Storage:
        return self.workspace.storage

    def manifest(self) -> Manifest | None:
        location = f"{self.location}/{MANIFEST_FILE}"
        try:
            return Manifest.parse(self._storage.read(location), location)
        except FileNotFoundError:
            return None
        except DatasetError as error:
            raise BuildError(f"{error}\nIt will not be replaced; choose another --out") from None

    def build_info(self) -> dict[str, Any]:
        """build.json, or nothing if it is lost."""
        try:
            return dict(json.loads(self._storage.read(f"{self.location}/{BUILD_FILE}")))
        except (OSError, ValueError, TypeError):
            return {}

    def inspect(self, coming: Iterable[str] = ()) -> Manifest | None:
        """The dataset that is here. Raises if something that no build wrote is in the way.

        `coming` are paths that the new dataset has, besides those that any might.
        """
        manifest, coming = self.manifest(), set(coming)
        ours = _files_of(manifest) | self.workspace.journals()
        for folder in (f"{self.location}/{name}" for name in sorted(_folders_of(coming).union(_FOLDERS))):
            # Found out now, before the old dataset is deleted to make room for the new one.
            if os.path.lexists(folder) and not _takes_renames(folder, self.workspace.folder):
                raise BuildError(
                    f"{folder} is in the way: it must be a writable folder on the same disk as "
                    f"{self.location}; move it, or choose another --out"
                )
        present = self._present(self.location, coming)
        needed = (present.keys() & coming).union(*(fnmatch.filter(present, name) for name in _RESERVED))
        # A new partition shares its folder with nothing, which might be the corpus.
        new_folders = tuple(f"{name}/" for name in _tops_of(coming) - _tops_of(ours) - set(_FOLDERS))
        needed |= {path for path in present if path.startswith(new_folders)}
        if foreign := needed - ours:
            raise BuildError(
                f"{self.location}/{min(foreign)} is in the way, and no manifest there lists it; "
                "move it, or choose another --out"
            )
        return manifest

    def first_flaw(self, files: Sequence[StoredFile], folder: str) -> str | None:
        """A file that is not in `folder` with its listed size."""
        present = self._present(folder, {file.path for file in files})
        for file in files:
            if file.path not in present:
                return f"{folder}/{file.path} is missing"
            if flaw := size_flaw(file, present[file.path]):
                return f"{folder}/{file.path} {flaw}"
        return None

    def edited_card(self) -> bytes | None:
        """The README.md that is here, if it is somebody's own work."""
        try:
            card = self._storage.read(f"{self.location}/{CARD_FILE}")
        except FileNotFoundError:
            return None
        return None if is_unedited(card) else card

    def is_published(self) -> bool:
        """By this very build."""
        return self.build_info().get("build_id") == self.workspace.build_id and self._has_manifest()

    def complete_draft(self, manifest: Manifest, origin: Origin, finished: FinishedWork) -> list[Move]:
        """Check that all is there and durable. Gives every file's way into place, but for the manifest's."""
        draft, files = self.workspace.draft, manifest.files()
        shards = [file for file in files if isinstance(file, ShardFile)]
        others = [file for file in files if not isinstance(file, ShardFile)]
        if flaw := self.first_flaw(others, draft) or self.first_flaw(shards, finished.location):
            raise BuildError(f"{flaw}, though it was written; check the storage, and run the command again")
        self._storage.write(f"{draft}/{MANIFEST_FILE}", [manifest.model_dump_json(indent=1).encode(), b"\n"])
        drafted = [BUILD_FILE, *(file.path for file in others)]
        if card := card_to_write(self.edited_card(), manifest, origin):
            self._storage.write(f"{draft}/{CARD_FILE}", [card])
            drafted.append(CARD_FILE)
        # The draft's go first: a build that has been overtaken has lost those, and so stops at once.
        moves = [Move(draft, path) for path in drafted] + [
            Move(finished.location, file.path) for file in shards
        ]
        try:
            self._storage.flush([move.source for move in (*moves, Move(draft, MANIFEST_FILE))])
        except BuildError:
            finished.discard()  # They may read well from memory, and yet not be on the disk.
            raise
        return moves

    def make_room(self, manifest: Manifest, moves: list[Move]) -> None:
        """Delete the old manifest, and the old files that no new one replaces.

        Beam may run this twice at once, so the others are not deleted, but replaced.
        """
        workspace, new = self.workspace, {move.path for move in moves}
        old = self.inspect(new - {CARD_FILE})
        workspace.require_ticket()
        if old and old != manifest and not self.overwrite:
            raise BuildError(
                f"another build has put a dataset in {self.location}; pass --overwrite to replace it"
            )
        workspace.add_to_journal(new | _files_of(old))
        workspace.require_ticket()
        if old and not self.is_published():
            self._storage.delete([f"{self.location}/{MANIFEST_FILE}"])
            # A twin that did everything just before that has lost its manifest, and removed its journal.
            workspace.add_to_journal(new)
        self._delete(workspace.journal() - new)

    def put_in_place(self, moves: list[Move]) -> None:
        try:
            self._storage.transfer([(move.source, f"{self.location}/{move.path}") for move in moves])
        except BuildError as error:
            raise BuildError(
                f"{error}\nThis happened while putting the files in place, so {self.location} now holds no "
                "dataset, old or new; the same command goes on from what is finished"
            ) from None

    def clean_up(self) -> None:
        """Remove what this build leaves, however it ended, but for finished work that a restart can use."""
        workspace = self.workspace
        was_overtaken = not workspace.has_ticket()
        workspace.stand_down()
        if was_overtaken:
            workspace.remove_finished_if_alone()
        unfinished = workspace.journal()
        if unfinished and not self._has_manifest():
            if is_object_url(self.location):
                return  # A newer build may be writing these very names. It, or the next, takes the journal.
            self._delete(unfinished)
        workspace.remove()
        workspace.prune()

    def remove_litter(self) -> None:
        """The build that published may have been killed before it had cleaned up."""
        info = self.build_info()
        if (publisher := str(info.get("build_id"))).isalnum():
            Workspace(self.location, publisher).remove()
        if (plan_key := str(info.get("plan_key"))).isalnum():
            self._storage.delete_folder(self.workspace.finished_folder(plan_key))

    def _has_manifest(self) -> bool:
        return self._storage.size(f"{self.location}/{MANIFEST_FILE}") is not None

    def _present(self, folder: str, paths: set[str]) -> dict[str, int]:
        """The sizes of the files there that could be a dataset's, if it has these `paths`."""
        top = {name: self._storage.size(f"{folder}/{name}") for name in _TOP_FILES}
        return {name: size for name, size in top.items() if size is not None} | {
            f"{name}/{path}": size
            for name in _tops_of(paths).union(_FOLDERS)
            for path, size in self._storage.sizes(f"{folder}/{name}").items()
        }

    def _delete(self, paths: Iterable[str]) -> None:
        paths = {path for path in paths if path != CARD_FILE or self.edited_card() is None}
        self._storage.delete([f"{self.location}/{path}" for path in paths])
        self._storage.prune([f"{self.location}/{name}" for name in sorted(_folders_of(paths), reverse=True)])


def _folders_of(paths: set[str]) -> set[str]:
    """With those above them."""
    return {
        str(above)
        for folder in set(map(posixpath.dirname, paths))
        for above in PurePosixPath(folder, "_").parents
    } - {"."}


def _tops_of(paths: set[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths if "/" in path}


def _files_of(manifest: Manifest | None) -> set[str]:
    return {BUILD_FILE, *(file.path for file in manifest.files())} if manifest else set()


def _takes_renames(folder: str, source: str) -> bool:
    is_writable = os.path.isdir(folder) and os.access(folder, os.W_OK)
    return is_writable and os.stat(folder).st_dev == os.stat(source).st_dev
