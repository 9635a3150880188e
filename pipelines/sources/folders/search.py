"""Find the files that paths, folders, globs and URLs stand for."""

import collections
import contextlib
import glob
import os
from collections.abc import Iterable, Mapping

from shardmill.pipelines.sources.archives.peek import Neighbours, Verdict, copy_doubt
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.files import side_by_side
from shardmill.pipelines.sources.folders import tables
from shardmill.pipelines.sources.folders.clutter import UNKNOWN, PassedOver
from shardmill.pipelines.sources.folders.doubts import Doubt, held_out_doubt, repeats_by_name
from shardmill.pipelines.sources.folders.split_names import SUGGESTS_HELD_OUT, TRAIN, suggesting_held_out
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
from shardmill.schemas.io.urls import is_object_url, is_url, object_url, path_of, without_secrets

_LARGEST_ARCHIVES = 8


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
        self._named: list[str] = []  # the files that were given one by one
        self._named_folders: set[str] = set()
        self._warned_of: set[str] = set()
        self._unpacked_held_out: dict[str, str] = {}  # by location, the archive that it came from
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
        elif tree.exists(path):
            found = {os.path.basename(path): path}
            self._add_named(tree, path)
        else:
            found = self._by_glob(tree, path)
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

    def _add_named(self, tree: Tree, path: str) -> None:
        """The shell may have made it of a glob."""
        self._named.append(path)
        if (folder := os.path.dirname(path) or ".") not in self._named_folders:
            self._named_folders.add(folder)
            if kind := tables.table_around(tree, folder):
                self._notes.append(tables.table_note(f"{path} is part of", kind))

    def _in_folder(self, tree: Tree, folder: str) -> dict[str, str]:
        """The locations of the wanted split's files, by their names."""
        if kind := tables.table_above(tree, folder):
            raise tables.table_refusal(f"{folder} is part of", kind)
        splits = FolderSplits(folder, self._wanted, self._reading)
        found = dict(self._walk.below(tree, folder, [()], splits))
        archives = self._settle_archives(tree, found)
        chosen = splits.choose(list(found), archives, self._passed_over)
        self._notes += splits.notes
        self._warned_of |= {found[name] for name in splits.doubtful}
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
        if kind := tables.table_above(tree, root or "."):
            self._notes.append(tables.table_note(f"{root or '.'} is part of", kind))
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
        name_at = {location: name for name, location in found.items()}
        # Beside plain files, an archive is often a download, or pictures.
        has_plain = len(archives) < len(found)
        for file, verdict in self._judge(
            map(found.__getitem__, archives), dict.fromkeys(name_at, tree), has_plain
        ):
            for copy, path in verdict.copies:
                if SUGGESTS_HELD_OUT.search(f"{name_at[file.location]}/{path}"):
                    self._unpacked_held_out[copy] = file.location
            if verdict.reason and (has_plain or verdict.copies):
                self._passed_over.add(verdict.reason, found.pop(name_at[file.location]))
            if verdict.doubt and (has_plain or verdict.copies):
                self._notes.append(verdict.doubt)
        return archives & found.keys()

    def _judge(
        self, archives: Iterable[str], trees: Mapping[str, Tree], every: bool
    ) -> Iterable[tuple[SourceFile, Verdict]]:
        """Unless `every`, only the largest are opened, since one that holds the others is among them."""
        files = [
            trees[each].file(os.path.basename(each), each) for each in sorted(archives) if len(trees) > 1
        ]
        if not every:
            files = sorted(files, key=lambda file: -(file.size or 0))[:_LARGEST_ARCHIVES]
        verdicts = side_by_side(Neighbours(trees, self._reading).judge, files) if files else []
        return zip(files, verdicts, strict=True)

    def _nothing_found(self, tree: Tree, path: str) -> SourceError:
        problem = "has" if tree.exists(path) else "matches"
        lines = [f"{path} {problem} no file to read; {KNOWN_FORMATS}", *self._search_notes()]
        for location in self._passed_over.job_parts or self._passed_over.examples.get(UNKNOWN, [])[::-1]:
            with contextlib.suppress(SourceError, KeyError):  # It may be a pipe, or of an earlier path.
                if (file := tree.file(location, location)).size:  # Spark writes empty parts too.
                    lines.append(f"For {location}: {advice_for(file)}")
                    break
        else:
            lines += self._passed_over.doubts()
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
        """Once all paths are added. Those that are warnings are `Doubt`s."""
        shown = {each: each if each in self._trees else without_secrets(each) for each in self._names}
        archives = filter(is_named_archive, set(self._named))
        judged = self._judge((each for each in archives if each in self._trees), self._trees, every=False)
        return [
            *self._search_notes(),
            *self._passed_over.doubts(),
            *self._held_out_among_named(shown),
            *self._held_out_among_unpacked(),
            *repeats_by_name(shown.values()),
            *(copy_doubt(file, verdict.copies[0][0]) for file, verdict in judged if verdict.copies),
        ]

    def _search_notes(self) -> list[str]:
        return [*self._passed_over.notes(), *self._walk.notes, *self._notes]

    def _held_out_among_named(self, shown: Mapping[str, str]) -> list[Doubt]:
        """Files and globs are read as given. Held-out files alone are meant, but hardly among others."""
        if self._wanted.split != TRAIN:
            return []
        shared = os.path.commonprefix(list(shown.values()))  # noqa: RUF071  # URLs are no paths.
        start = shared.rfind("/") + 1
        paths = {text[start:]: location for location, text in shown.items()}
        found = [paths[path] for path in suggesting_held_out(paths)]
        doubtful = [shown[location] for location in found if location not in self._warned_of]
        return [held_out_doubt(doubtful, len(doubtful))] if doubtful and len(found) < len(paths) else []

    def _held_out_among_unpacked(self) -> list[Doubt]:
        """Unpacking `test.zip` loses the name that told of the split."""
        doubtful = [
            f"{copy} (unpacked from {archive})"
            for copy, archive in self._unpacked_held_out.items()
            if copy in self._names and copy not in self._warned_of and copy not in self.of_split
        ]
        return [held_out_doubt(doubtful, len(doubtful))] if doubtful and self._wanted.split == TRAIN else []


def _full_path(location: str) -> str:
    if is_object_url(location):
        return location.partition(":/")[2]
    return path_of(location) if is_url(location) else os.path.abspath(location)
