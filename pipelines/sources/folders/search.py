"""Find the files that paths, folders, globs and URLs stand for."""

import collections
import contextlib
import glob
import os

from shardmill.pipelines.sources.archives.peek import reason_to_pass_over
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.files import side_by_side
from shardmill.pipelines.sources.folders import tables
from shardmill.pipelines.sources.folders.clutter import UNKNOWN, PassedOver
from shardmill.pipelines.sources.folders.splits import FolderSplits, Wanted
from shardmill.pipelines.sources.folders.tree import Tree
from shardmill.pipelines.sources.folders.walk import FolderWalk
from shardmill.pipelines.sources.formats.choose import (
    KNOWN_FORMATS,
    advice_for,
    format_of,
    is_archive,
    is_named_archive,
    may_be_tar,
)
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.local_file import LocalTree
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.schemas.errors import SourceError
from shardmill.schemas.urls import is_object_url, is_url, object_url, path_of, without_secrets


class Search:
    """Collects files in the order given, and by name within a folder or glob."""

    def __init__(self, reading: Reading, wanted: Wanted, fetching: Fetching) -> None:
        self._reading, self._wanted, self._fetching = reading, wanted, fetching
        self._names: dict[str, str] = {}  # by location
        self._trees: dict[str, Tree] = {}  # by location, but for HTTP
        self._seen: set[str] = set()
        self._passed_over = PassedOver()
        self._walk = FolderWalk(reading, wanted.split, self._passed_over)
        self._notes: list[str] = []
        self._disk = LocalTree()
        self.is_archive: dict[str, bool] = {}
        """By location, for the files whose start has been read to tell."""
        self.of_split: set[str] = set()
        """The locations of the files that a folder has in the wanted split."""
        self.has_config = False
        """Whether a card had the wanted configuration."""

    @property
    def has_split(self) -> bool:
        return bool(self.of_split) or self._walk.has_saved_split

    def add(self, path: str) -> None:
        if is_url(path):
            self._keep(path, os.path.basename(path_of(path)), path)
            return
        path, tree = self._open(os.path.expanduser(path))
        # A path that exists is never taken for a glob.
        if tree.is_folder(path):
            found = self._in_folder(tree, path)
        else:
            found = {os.path.basename(path): path} if tree.exists(path) else self._by_glob(tree, path)
        if not found:
            raise self._nothing_found(tree, path)
        for name, location in found.items():
            self._trees[location] = tree
            self._keep(location, name, tree.resolve(location))

    def files(self, prefix: str = "") -> list[SourceFile]:
        return [
            self._trees[location].file(prefix + name, location)
            if location in self._trees
            else self._at_url(name, location)
            for location, name in self._unique_names().items()
        ]

    # A build from local files does without the network's libraries, so these two import them late.

    def _open(self, path: str) -> tuple[str, Tree]:
        if is_object_url(path):
            from shardmill.pipelines.sources.remote.objects import ObjectTree

            return object_url(path), ObjectTree(object_url(path), self._fetching)
        if "://" in path and not os.path.lexists(path):
            raise SourceError(
                f"cannot read {without_secrets(path)}: a URL must start with http://, https://, s3:// or gs://"
            )
        return path, self._disk

    def _at_url(self, name: str, url: str) -> SourceFile:
        from shardmill.pipelines.sources.remote.download import Address
        from shardmill.pipelines.sources.remote.file import RemoteFile

        return RemoteFile(name, Address(url, self._fetching))

    def _keep(self, location: str, name: str, identity: str) -> None:
        if identity in self._seen:
            self._passed_over.add("named twice", without_secrets(location))
        else:
            self._seen.add(identity)
            self._names[location] = name

    def _in_folder(self, tree: Tree, folder: str) -> dict[str, str]:
        """The locations of the wanted split's files, by their names."""
        tables.refuse_partition(tree, folder)
        splits = FolderSplits(folder, self._wanted, self._reading)
        found = dict(self._walk.below(tree, folder, [()], splits))
        archives = self._settle_archives(tree, found)
        chosen = splits.choose(list(found), archives, self._passed_over)
        self._notes += splits.notes
        self.has_config |= splits.has_config
        self.of_split |= {found[name] for name in splits.of_split}
        return {name: location for name, location in found.items() if name in chosen}

    def _by_glob(self, tree: Tree, path: str) -> dict[str, str]:
        pattern: list[str] = []
        root = path.rstrip("/")
        while root and not tree.is_folder(root):
            root, name = os.path.split(root)
            pattern.insert(0, name)
        if not any(map(glob.has_magic, pattern)):
            raise SourceError(f"{path} does not exist; give files, folders, globs or URLs, or a preset")
        if not tree.is_folder(root or "."):
            return {}
        found = dict(self._walk.below(tree, root or ".", [tuple(pattern)]))
        self._settle_archives(tree, found)
        return found

    def _settle_archives(self, tree: Tree, found: dict[str, str]) -> set[str]:
        """The names of the archives in `found`, from which those with nothing new to read are removed."""
        archives, names = set(filter(is_named_archive, found)), list(filter(may_be_tar, found))
        unsure = [tree.file(name, found[name]) for name in names]
        answers = side_by_side(lambda file: is_archive(file, self._reading), unsure)
        for name, answer in zip(names, answers, strict=True):
            self.is_archive[found[name]] = answer
            if answer:
                archives.add(name)
            elif not format_of(name, self._reading):
                self._passed_over.add(UNKNOWN, found.pop(name))
        if len(archives) < len(found):  # Beside plain files, an archive is often a download, or pictures.
            names = sorted(archives)
            files = [tree.file(name, found[name]) for name in names]
            reasons = side_by_side(lambda file: reason_to_pass_over(file, tree, self._reading), files)
            for name, reason in zip(names, reasons, strict=True):
                if reason:
                    self._passed_over.add(reason, found.pop(name))
        return archives & found.keys()

    def _nothing_found(self, tree: Tree, path: str) -> SourceError:
        problem = "has" if tree.exists(path) else "matches"
        lines = [f"{path} {problem} no file to read; {KNOWN_FORMATS}", *self.notes()]
        for location in self._passed_over.examples.get(UNKNOWN, [])[-1:]:
            with contextlib.suppress(SourceError, KeyError):  # It may be a pipe, or of an earlier path.
                lines.append(f"For {location}: {advice_for(tree.file(location, location))}")
        return SourceError("\n".join(lines))

    def _unique_names(self) -> dict[str, str]:
        """By location. Files that would share a name get as many folders in front as tell them apart."""
        names = dict(self._names)
        while True:
            uses = collections.Counter(names.values())
            clashes = [location for location, name in names.items() if uses[name] > 1]
            if not clashes:
                return names
            longer = {
                location: "/".join(_full_path(location).split("/")[-names[location].count("/") - 2 :])
                for location in clashes
            }
            if all(names[location] == name for location, name in longer.items()):
                pair = " and ".join(map(without_secrets, clashes[:2]))
                raise SourceError(f"{pair} have the same path, so they cannot be told apart; rename one")
            names |= longer

    def notes(self) -> list[str]:
        return [*self._passed_over.notes(), *self._walk.notes, *self._notes]


def _full_path(location: str) -> str:
    if is_object_url(location):
        return location.partition(":/")[2]
    return path_of(location) if is_url(location) else os.path.abspath(location)
