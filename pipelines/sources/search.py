"""Find the files that paths, folders, globs and URLs stand for."""

import collections
import fnmatch
import glob
import json
import os
import re
from collections.abc import Iterator
from typing import Protocol

from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.files import KNOWN_FORMATS, format_of
from shardmill.pipelines.sources.local_file import LocalTree
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.schemas.errors import SourceError
from shardmill.schemas.manifest import MANIFEST_FILE, SOURCES_FILE
from shardmill.schemas.urls import is_object_url, is_url, object_url, path_of, without_secrets

# Files that describe a corpus, and are no part of it.
_MARKER = re.compile(
    r"(readme|licen[sc]e|notice|(md5|sha\d+|check)sums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json"
    r"|_(success|(common_)?metadata|(started|committed)_\d+)|__macosx|__pycache__|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)

Pattern = tuple[str, ...]
"""The parts of a glob that are still to be matched. With none left, everything below matches."""


class Tree(Protocol):
    """Folders and files, on a disk or in an object store."""

    def exists(self, location: str) -> bool: ...

    def is_folder(self, location: str) -> bool: ...

    def names(self, folder: str) -> list[str]: ...

    def read(self, location: str) -> bytes: ...

    def resolve(self, location: str) -> str:
        """The one spelling that all links to it share."""

    def file(self, name: str, location: str) -> SourceFile: ...


class Search:
    """Collects files in the order given, and by name within a folder or glob."""

    def __init__(self, text_unit: str, split: str, fetching: Fetching) -> None:
        self._text_unit, self._split, self._fetching = text_unit, split, fetching
        self._split_found = False
        self._names: dict[str, str] = {}  # by location
        self._trees: dict[str, Tree] = {}  # by location, but for HTTP
        self._seen: set[str] = set()
        self._passed_over: dict[str, list[str]] = collections.defaultdict(list)
        self._disk = LocalTree()

    def add(self, path: str) -> None:
        if is_url(path):
            self._keep(path, os.path.basename(path_of(path)), path)
            return
        path, tree = self._open(os.path.expanduser(path))
        matches = list(self._expand(tree, path))
        if not matches:
            problem = "has" if tree.exists(path) else "matches"
            raise SourceError(
                "\n".join([f"{path} {problem} no file to read; {KNOWN_FORMATS}", *self.notes()])
            )
        for location, name in matches:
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
            self._passed_over["named twice"].append(without_secrets(location))
        else:
            self._seen.add(identity)
            self._names[location] = name

    def _expand(self, tree: Tree, path: str) -> Iterator[tuple[str, str]]:
        """Each file's location and name. A path that exists is never taken for a glob."""
        if tree.is_folder(path):
            yield from self._walk(tree, path, "", [()], frozenset())
        elif tree.exists(path):
            yield path, os.path.basename(path)
        else:
            pattern: list[str] = []
            root = path.rstrip("/")
            while root and not tree.is_folder(root):
                root, name = os.path.split(root)
                pattern.insert(0, name)
            if not any(map(glob.has_magic, pattern)):
                raise SourceError(f"{path} does not exist; give files, folders, globs or URLs, or a preset")
            if tree.is_folder(root or "."):
                yield from self._walk(tree, root or ".", "", [tuple(pattern)], frozenset())

    def _walk(
        self, tree: Tree, folder: str, prefix: str, patterns: list[Pattern], ancestors: frozenset[str]
    ) -> Iterator[tuple[str, str]]:
        """Globs are matched on the way, since `glob.glob` follows looping links and enters any folder."""
        ancestors |= {tree.resolve(folder)}
        above = os.path.join(folder, "")
        for name in self._entries(tree, folder):
            location = above + name
            rests = list({rest for pattern in patterns for rest in _after(pattern, name)})
            is_folder = tree.is_folder(location)
            if not (rests if is_folder else () in rests):
                continue
            if name.startswith(".") or _MARKER.fullmatch(name):
                self._passed_over["hidden, or about the corpus"].append(location)
            elif is_folder and tree.resolve(location) in ancestors:
                self._passed_over["a link to a folder above"].append(location)
            elif is_folder:
                yield from self._walk(tree, location, f"{prefix}{name}/", rests, ancestors)
            elif format_of(name, self._text_unit):
                yield location, prefix + name
            else:
                self._passed_over["of no known format"].append(location)

    def _entries(self, tree: Tree, folder: str) -> list[str]:
        names = sorted(tree.names(folder))
        if MANIFEST_FILE in names and SOURCES_FILE in names:
            self._passed_over["already built by shardmill"].append(folder)
            return []
        return self._members(tree, folder, names)

    def _members(self, tree: Tree, folder: str, names: list[str]) -> list[str]:
        """A folder from `save_to_disk` says what is its data. The rest is other splits, or `map`'s caches."""
        try:
            if "dataset_dict.json" in names:
                splits = json.loads(tree.read(f"{folder}/dataset_dict.json"))["splits"]
                if self._split not in splits:
                    raise SourceError(
                        f"{folder} has no split {self._split!r}; choose with --split from {splits}"
                    )
                members, self._split_found = [self._split], True
            elif "state.json" in names and "dataset_info.json" in names:
                state = json.loads(tree.read(f"{folder}/state.json"))
                members = [entry["filename"] for entry in state["_data_files"]]
            else:
                return names
        except (ValueError, LookupError, TypeError) as error:
            raise SourceError(
                f"{folder} looks like a saved dataset, but its JSON is damaged ({error!r})"
            ) from None
        if missing := set(members) - set(names):
            raise SourceError(f"{folder} lacks {min(missing)}, which its JSON lists; copy it again")
        others = (name for name in names if name not in members and not _MARKER.fullmatch(name))
        for name in others:
            self._passed_over["not of the saved dataset's split"].append(os.path.join(folder, name))
        return members

    def _unique_names(self) -> dict[str, str]:
        """By location. Files that would share a name get as many folders in front as tell them apart."""
        if self._split != "train" and not self._split_found:
            raise SourceError(
                f"these files have no splits; leave out --split, and name those of {self._split!r}"
            )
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
        return [
            f"Passed over {len(paths):,} ({reason}): {', '.join(paths[:3])}{', ...' if paths[3:] else ''}"
            for reason, paths in self._passed_over.items()
        ]


def _after(pattern: Pattern, name: str) -> Iterator[Pattern]:
    """What can be left of `pattern` once `name` is matched."""
    if pattern[:1] == ("**",):
        yield pattern
        yield from _after(pattern[1:], name)
    elif not pattern or name == pattern[0] or fnmatch.fnmatchcase(name, pattern[0]):
        yield pattern[1:]


def _full_path(location: str) -> str:
    if is_object_url(location):
        return location.partition(":/")[2]
    return path_of(location) if is_url(location) else os.path.abspath(location)
