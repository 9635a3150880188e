"""Choose one split of an archive's members, as they stream past."""

import functools
import posixpath
from dataclasses import dataclass, field
from typing import Any, Self

from shardmill.pipelines.sources.archives.members import Member
from shardmill.pipelines.sources.archives.walk import Walk
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.folders.cards import CARD_FILES, UnusableCardError, configs_in
from shardmill.pipelines.sources.folders.split_names import (
    ALL,
    SUGGESTS_HELD_OUT,
    TRAIN,
    SplitPatterns,
    is_source_tree,
    may_name_split,
    telling_part,
)
from shardmill.pipelines.sources.folders.splits import no_such_split, other_split
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.schemas.errors import SourceError


@dataclass(frozen=True)
class ArchiveSplit:
    name: str
    prefix: str
    """Put before each member's path: `train/`, for an archive that is itself of that split."""
    has_loose: bool
    """Whether the members of no split are wanted."""
    patterns: SplitPatterns = field(repr=False)

    @classmethod
    def of(cls, split: str, archive: SourceFile, is_of_split: bool) -> Self | None:
        """None if every member is wanted."""
        if split == ALL:
            return None
        patterns = SplitPatterns.ask()
        by_name = patterns.splits_of(archive.name)
        # train-003.tar is of one split. training-data.tgz and train_test.zip may well hold several.
        if len(by_name) <= 1 and (is_of_split or patterns.bare_splits_in(archive.name) == {split}):
            return cls(split, f"{TRAIN}/", True, patterns) if split == TRAIN else None
        return cls(split, "", split == TRAIN or by_name == {split}, patterns)


class MemberChoice:
    """For one reading of one archive."""

    def __init__(self, archive: SourceFile, reading: Reading, split: ArchiveSplit | None) -> None:
        self._archive, self._reading, self._split = archive, reading, split
        self._left_out: set[str] = set()

    def reason_to_leave(self, path: str) -> str | None:
        if not (split := self._split):
            return None
        splits = split.patterns.splits_of(self._telling_part(path, split))
        is_wanted = split.name in splits if splits else split.has_loose
        if is_wanted or (split.name == TRAIN and self._is_source_tree):
            return None
        self._left_out |= splits or {TRAIN}
        return other_split(splits)

    def is_doubtful(self, path: str) -> bool:
        """For a member that is read: whether it is read as train, and its name suggests otherwise."""
        if not (self._split and self._split.name == TRAIN and SUGGESTS_HELD_OUT.search(path)):
            return False
        return not self._is_wrapped(path, self._split) or bool(
            SUGGESTS_HELD_OUT.search(posixpath.basename(path))
        )

    def _telling_part(self, path: str, split: ArchiveSplit) -> str:
        path = telling_part(path, self._reading)
        return posixpath.basename(path) if self._is_wrapped(path, split) else split.prefix + path

    def _is_wrapped(self, path: str, split: ArchiveSplit) -> bool:
        """Whether the file's name is contradicted only by a folder that holds everything, as `train_val/`."""
        folder, name = posixpath.split(path)
        if split.prefix or not (by_name := split.patterns.splits_of(name)):
            return False
        by_folder = split.patterns.splits_of(f"{folder}/file")
        if by_folder in (set(), by_name) or split.patterns.bare_splits_in(folder):
            return False
        return not may_name_split(folder.removeprefix(self._top_folder))

    # These two depend on members yet to come, so the archive is opened once more, for its names.

    @functools.cached_property
    def _top_folder(self) -> str:
        top = None
        for folder in map(posixpath.dirname, Walk(self._archive, self._reading).paths()):
            if not (top := posixpath.commonpath([top or folder, folder])):
                break
        return top or ""

    @functools.cached_property
    def _is_source_tree(self) -> bool:
        if self._reading.text_unit != "file":
            return False
        return is_source_tree(Walk(self._archive, self._reading).paths(), self._reading)

    def check_card(self, member: Member) -> None:
        """A card may come after the files that it describes, so it must only repeat what their names say."""
        if not (self._split and member.is_file and posixpath.basename(member.name) in CARD_FILES):
            return
        with member.head().open() as card:
            try:
                configs = configs_in(member.name, card.readall())
            except UnusableCardError:
                return
        if isinstance(configs, list) and not _names_suffice(configs, self._split):
            raise SourceError(
                f"{member.location} is a card that sets configurations or splits, which cannot be followed "
                f"inside an archive; unpack it, or read everything with --split {ALL}"
            )

    def problem(self) -> str | None:
        """Why no member was read, if the split is why."""
        if not (self._split and self._left_out):
            return None
        return no_such_split(self._archive.location, self._split.name, self._left_out)


def _names_suffice(configs: list[Any], split: ArchiveSplit) -> bool:
    configs = [config for config in configs if isinstance(config, dict)]
    for entry in _as_list(configs[0].get("data_files") if configs else []):
        given = entry if isinstance(entry, dict) else {"split": TRAIN, "path": entry}
        for glob in _as_list(given.get("path")):
            by_name = split.patterns.splits_of(f"{split.prefix}{glob}".replace("*", "0")) or {TRAIN}
            if glob and (split.name in by_name) != (split.name == given.get("split")):
                return False
    return len(configs) <= 1


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
