"""Find the files that local paths, folders and globs stand for."""

import collections
import fnmatch
import functools
import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from shardmill.pipelines.sources.files import KNOWN_FORMATS, format_of
from shardmill.schemas.errors import SourceError
from shardmill.schemas.manifest import MANIFEST_FILE, SOURCES_FILE
from shardmill.schemas.urls import is_url, path_of, without_secrets

# Files that describe a corpus, and are no part of it.
_MARKER = re.compile(
    r"(readme|licen[sc]e|notice|(md5|sha\d+|check)sums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json"
    r"|_(success|(common_)?metadata|(started|committed)_\d+)|__macosx|__pycache__|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)

Pattern = tuple[str, ...]
"""The parts of a glob that are still to be matched. With none left, everything below matches."""


class Search:
    """Collects files in the order given, and by name within a folder or glob."""

    def __init__(self, text_unit: str, split: str) -> None:
        self._text_unit, self._split = text_unit, split
        self._split_found = False
        self._names: dict[str, str] = {}  # by location
        self._seen: set[str] = set()
        self._passed_over: dict[str, list[str]] = collections.defaultdict(list)
        self._real_folder = functools.cache(os.path.realpath)

    def add(self, path: str) -> None:
        if "://" in path and not os.path.lexists(path):
            raise SourceError(
                f"cannot read {without_secrets(path)}: a URL must start with http:// or https://"
            )
        matches = list(self._expand(path))
        if not matches:
            problem = "has" if os.path.exists(path) else "matches"
            raise SourceError(
                "\n".join([f"{path} {problem} no file to read; {KNOWN_FORMATS}", *self.notes()])
            )
        for location, name in matches:
            folder, base = os.path.split(os.path.realpath(location) if os.path.islink(location) else location)
            self._keep(location, name, os.path.join(self._real_folder(folder), base))

    def add_url(self, url: str, name: str) -> None:
        self._keep(url, name, url)

    def _keep(self, location: str, name: str, identity: str) -> None:
        if identity in self._seen:
            self._passed_over["named twice"].append(without_secrets(location))
        else:
            self._seen.add(identity)
            self._names[location] = name

    def _expand(self, path: str) -> Iterator[tuple[str, str]]:
        """Each file's location and name. A path that exists is never taken for a glob."""
        if os.path.isdir(path):
            yield from self._walk(path, "", [()], frozenset())
        elif os.path.lexists(path):
            yield path, os.path.basename(path)
        else:
            root = next((parent for parent in Path(path).parents if parent.is_dir()), Path())
            pattern = Path(path).relative_to(root)
            if not glob.has_magic(str(pattern)):
                raise SourceError(f"{path} does not exist; give files, folders, globs or URLs, or a preset")
            yield from self._walk(str(root), "", [pattern.parts], frozenset())

    def _walk(
        self, folder: str, prefix: str, patterns: list[Pattern], ancestors: frozenset[str]
    ) -> Iterator[tuple[str, str]]:
        """Globs are matched on the way, since `glob.glob` follows looping links and enters any folder."""
        ancestors |= {self._real_folder(folder)}
        for name in self._entries(folder):
            location = os.path.join(folder, name)
            rests = list({rest for pattern in patterns for rest in _after(pattern, name)})
            is_folder = os.path.isdir(location)
            if not (rests if is_folder else () in rests):
                continue
            if name.startswith(".") or _MARKER.fullmatch(name):
                self._passed_over["hidden, or about the corpus"].append(location)
            elif is_folder and self._real_folder(location) in ancestors:
                self._passed_over["a link to a folder above"].append(location)
            elif is_folder:
                yield from self._walk(location, f"{prefix}{name}/", rests, ancestors)
            elif format_of(name, self._text_unit):
                yield location, prefix + name
            else:
                self._passed_over["of no known format"].append(location)

    def _entries(self, folder: str) -> list[str]:
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            raise SourceError(f"cannot read {folder}: {error.strerror}") from None
        if MANIFEST_FILE in names and SOURCES_FILE in names:
            self._passed_over["already built by shardmill"].append(folder)
            return []
        return self._members(folder, names)

    def _members(self, folder: str, names: list[str]) -> list[str]:
        """A folder from `save_to_disk` says what is its data. The rest is other splits, or `map`'s caches."""
        try:
            if "dataset_dict.json" in names:
                splits = json.loads(Path(folder, "dataset_dict.json").read_bytes())["splits"]
                if self._split not in splits:
                    raise SourceError(
                        f"{folder} has no split {self._split!r}; choose with --split from {splits}"
                    )
                members, self._split_found = [self._split], True
            elif "state.json" in names and "dataset_info.json" in names:
                state = json.loads(Path(folder, "state.json").read_bytes())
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

    def names(self) -> dict[str, str]:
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
    return path_of(location) if is_url(location) else os.path.abspath(location)
