"""The output folder: who may write to it, what may be replaced, and how a dataset appears in it.

A dataset is put together in the hidden folder `.shardmill-building`, so a failed build leaves an earlier
dataset as it was. Before anything outside it changes, a journal lists the files concerned. Outside it, only
files that a journal or a manifest lists are ever deleted.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from pydantic import TypeAdapter

from shardmill.pipelines.storage import write_whole
from shardmill.schemas.errors import BuildError, DatasetError
from shardmill.schemas.manifest import (
    BUILD_FILE,
    MANIFEST_FILE,
    SOURCES_FILE,
    TOKENIZER_FOLDER,
    InsidePath,
    Manifest,
)

_RESERVED = (BUILD_FILE, SOURCES_FILE, "tokenizer/tokenizer*.json", "*/shard-*-of-*.arrow", "*/tail.arrow")
_FOLDERS = ("train", "validation", TOKENIZER_FOLDER)
_JOURNAL = TypeAdapter(list[InsidePath])


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @property
    def _work(self) -> Path:
        return self.path / ".shardmill-building"

    @property
    def parts(self) -> Path:
        return self._work / "parts"

    @property
    def draft(self) -> Path:
        return self._work / "dataset"

    @property
    def _journal(self) -> Path:
        return self._work / "journal" / "files.json"

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other builds out. However this one ends, it leaves a dataset or nothing."""
        created = [folder for folder in (self._work, *self._work.parents) if not folder.exists()]
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise BuildError(f"{self.path} is not a folder; choose another --out")
        self._work.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._work / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BuildError(
                f"another build is writing to {self.path}; wait for it, or choose another --out"
            ) from None
        try:
            self._tidy()
            yield
        finally:
            self._tidy()
            (self._work / "lock").unlink(missing_ok=True)
            lock.release()
            _remove_if_empty([self._work, *created])

    def existing(self) -> Manifest | None:
        """The dataset that is here. Raises if something that no build wrote is in the way."""
        manifest = None
        if os.path.lexists(self.path / MANIFEST_FILE):
            try:
                manifest = Manifest.read(self.path)
            except DatasetError as error:
                raise BuildError(f"{error}\nIt will not be replaced; choose another --out") from None
        for name in _FOLDERS:
            folder = self.path / name
            # Found out now, before the old dataset is deleted to make room for the new one.
            if os.path.lexists(folder) and not _takes_renames(folder, self._work):
                raise BuildError(
                    f"{folder} is in the way: it must be a writable folder on the same disk as {self.path}; "
                    "move it, or choose another --out"
                )
        reserved = (path for pattern in _RESERVED for path in self.path.glob(pattern))
        self._refuse_foreign((path.relative_to(self.path).as_posix() for path in reserved), manifest)
        return manifest

    def report(self) -> dict[str, Any]:
        """build.json, or nothing if it is lost."""
        try:
            return dict(json.loads((self.path / BUILD_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def publish(self, manifest: Manifest, report: dict[str, Any]) -> None:
        """Move the draft into place. The old manifest goes first, and the new one comes last."""
        old = self.existing()
        new = _files_of(manifest)
        if old == manifest and not (self.draft / manifest.tokenizer.files[0].path).exists():
            return  # Beam ran this task twice, and the draft has been moved.
        self._refuse_foreign(new, old)
        for name, text in (
            (BUILD_FILE, json.dumps(report, indent=2)),
            (MANIFEST_FILE, manifest.model_dump_json(indent=1)),
        ):
            with write_whole(self.draft / name) as file:
                file.write(f"{text}\n".encode())
        with write_whole(self._journal) as file:
            file.write(_JOURNAL.dump_json(sorted(new | _files_of(old))))
        (self.path / MANIFEST_FILE).unlink(missing_ok=True)
        self._delete(_files_of(old))
        for path in [*sorted(new), MANIFEST_FILE]:
            (self.path / path).parent.mkdir(parents=True, exist_ok=True)
            (self.draft / path).replace(self.path / path)

    def _refuse_foreign(self, paths: Iterable[str], manifest: Manifest | None) -> None:
        for path in sorted(set(paths) - _files_of(manifest)):
            if os.path.lexists(self.path / path):
                raise BuildError(
                    f"{self.path / path} is in the way, and no manifest there lists it; "
                    "move it, or choose another --out"
                )

    def _tidy(self) -> None:
        """Remove what an unfinished build left, this one or a killed one."""
        if self._journal.exists() and not (self.path / MANIFEST_FILE).exists():
            self._delete(_JOURNAL.validate_json(self._journal.read_bytes()))
        for folder in (self._journal.parent, self.parts, self.draft):
            shutil.rmtree(folder, ignore_errors=True)

    def _delete(self, paths: Iterable[str]) -> None:
        folders = set()
        for path in paths:
            (self.path / path).unlink(missing_ok=True)
            folders |= {self.path / folder for folder in Path(path).parents[:-1]}
        _remove_if_empty(sorted(folders, reverse=True))


def _files_of(manifest: Manifest | None) -> set[str]:
    return {BUILD_FILE, *(file.path for file in manifest.files())} if manifest else set()


def _takes_renames(folder: Path, source: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK) and folder.stat().st_dev == source.stat().st_dev


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
