"""Go through a folder, and pass over what is no part of the corpus."""

import fnmatch
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.pipelines.sources.folders import tables
from shardmill.pipelines.sources.folders.cards import CARD_FILES
from shardmill.pipelines.sources.folders.clutter import CACHE, UNKNOWN, PassedOver, clutter_kind, is_marker
from shardmill.pipelines.sources.folders.doubts import MAP_CACHE
from shardmill.pipelines.sources.folders.split_names import ALL
from shardmill.pipelines.sources.folders.splits import FolderSplits
from shardmill.pipelines.sources.folders.tree import Tree
from shardmill.pipelines.sources.formats.choose import may_be_readable
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.schemas.errors import SourceError
from shardmill.schemas.manifest import MANIFEST_FILE, SOURCES_FILE

Pattern = tuple[str, ...]
"""The parts of a glob that are still to be matched. With none left, everything below matches."""

_NOT_LIVE = "not committed, or replaced, by Spark's log"


class _Place(NamedTuple):
    folder: str
    prefix: str
    """Of the names of its files."""
    patterns: list[Pattern]
    ancestors: frozenset[str]
    live: set[str] | None = None
    """The names of the only files that count, where a log lists them."""


class FolderWalk:
    def __init__(self, reading: Reading, split: str, passed_over: PassedOver) -> None:
        self._reading, self._split, self._passed_over = reading, split, passed_over
        self.notes: list[str] = []
        self.has_saved_split = False

    def below(
        self, tree: Tree, folder: str, patterns: list[Pattern], splits: FolderSplits | None = None
    ) -> Iterator[tuple[str, str]]:
        """The name and location of each file that may be read. `splits` is told of the cards on the way."""
        return self._walk(tree, _Place(folder, "", patterns, frozenset()), splits)

    def _walk(self, tree: Tree, place: _Place, splits: FolderSplits | None) -> Iterator[tuple[str, str]]:
        """Globs are matched on the way, since `glob.glob` follows looping links and enters any folder."""
        ancestors = place.ancestors | {tree.resolve(place.folder)}
        above = os.path.join(place.folder, "")
        names = sorted(tree.names(place.folder))
        if MANIFEST_FILE in names and SOURCES_FILE in names:
            self._passed_over.add("already built by shardmill", place.folder)
            return
        self._check_table(tree, place, names)
        if splits:
            _tell_of_splits(splits, tree, place, names)
        dead, live = tables.uncommitted(tree, place.folder, names), place.live
        if "_spark_metadata" in names and tree.is_folder(f"{above}_spark_metadata"):
            live = tables.streamed_files(tree, place.folder)
        for name in self._members(tree, place.folder, names):
            location = above + name
            rests = place.patterns
            if () not in rests:
                rests = list({rest for pattern in rests for rest in _after(pattern, name)})
            is_folder = tree.is_folder(location)
            if not (rests if is_folder else () in rests):
                continue
            if reason := clutter_kind(name, self._reading):
                self._passed_over.add(reason, location)
            elif is_folder and tree.resolve(location) in ancestors:
                self._passed_over.add("a link to a folder above", location)
            elif is_folder:
                yield from self._walk(
                    tree, _Place(location, f"{place.prefix}{name}/", rests, ancestors, live), splits
                )
            elif () in place.patterns and MAP_CACHE.match(name) and "dataset_info.json" in names:
                self._passed_over.add(CACHE, location)
            elif name in dead or (live is not None and name not in live):
                self._passed_over.add(_NOT_LIVE, location)
            elif may_be_readable(name, self._reading):
                yield place.prefix + name, location
            else:
                self._passed_over.add(UNKNOWN, location)

    def _check_table(self, tree: Tree, place: _Place, names: list[str]) -> None:
        if not (kind := tables.table_in(tree, place.folder, names)):
            return
        if any(set(pattern) <= {"*", "**"} for pattern in place.patterns):
            raise tables.table_refusal(f"{place.folder} is", kind)
        self.notes.append(tables.table_note(f"{place.folder} is", kind))

    def _members(self, tree: Tree, folder: str, names: list[str]) -> list[str]:
        """A folder from `save_to_disk` says what is its data. The rest is other splits, or `map`'s caches."""
        try:
            if "dataset_dict.json" in names:
                splits = json.loads(tree.read(f"{folder}/dataset_dict.json"))["splits"]
                if self._split not in (*splits, ALL):
                    raise SourceError(
                        f"{folder} has no split {self._split!r}; choose with --split from {splits}"
                    )
                members, self.has_saved_split = sorted(splits) if self._split == ALL else [self._split], True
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
        others = (name for name in names if name not in members and not is_marker(name))
        for name in others:
            self._passed_over.add("not of the saved dataset's split", os.path.join(folder, name))
        return members


def _tell_of_splits(splits: FolderSplits, tree: Tree, place: _Place, names: list[str]) -> None:
    if "dataset_dict.json" in names:
        splits.add_saved(place.prefix)
    for name in CARD_FILES:
        location = os.path.join(place.folder, name)
        if name in names and tree.is_file(location):
            splits.add_card(place.prefix, name, tree.read(location))


def _after(pattern: Pattern, name: str) -> Iterator[Pattern]:
    """What can be left of `pattern` once `name` is matched."""
    if pattern[:1] == ("**",):
        yield pattern
        yield from _after(pattern[1:], name)
    elif not pattern or name == pattern[0] or fnmatch.fnmatchcase(name, pattern[0]):
        yield pattern[1:]
