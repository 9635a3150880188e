"""Choose one split of an archive's members, as they stream past."""

import functools
from dataclasses import dataclass, field
from typing import Any, Self

from shardmill.pipelines.sources.archives.members import Member
from shardmill.pipelines.sources.archives.walk import Walk
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.folders.cards import UnusableCardError, configs_in
from shardmill.pipelines.sources.folders.split_names import (
    ALL,
    HELD_OUT_HINT,
    TRAIN,
    SplitPatterns,
    is_source_tree,
    telling_part,
)
from shardmill.pipelines.sources.folders.splits import doubtful_names, no_such_split, other_split
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.terminal import one_line
from shardmill.schemas.errors import SourceError


@dataclass(frozen=True)
class ArchiveSplit:
    name: str
    prefix: str
    """Put before each member's path: `train/`, for an archive that is itself of that split."""
    patterns: SplitPatterns = field(repr=False)

    @classmethod
    def of(cls, split: str, archive: SourceFile, is_of_split: bool) -> Self | None:
        """None if every member is wanted."""
        if split == ALL:
            return None
        patterns = SplitPatterns.ask()
        if not (is_of_split or patterns.splits_of(archive.name) == {split}):
            return cls(split, "", patterns)
        return cls(split, f"{TRAIN}/", patterns) if split == TRAIN else None


class MemberChoice:
    """For one reading of one archive."""

    def __init__(self, archive: SourceFile, reading: Reading, split: ArchiveSplit | None) -> None:
        self._archive, self._reading, self._split = archive, reading, split
        self._left_out: set[str] = set()
        self._doubtful, self._first_doubtful = 0, ""

    def reason_to_leave(self, path: str) -> str | None:
        if not (split := self._split):
            return None
        splits = split.patterns.splits_of(split.prefix + telling_part(path, self._reading))
        if split.name not in (splits or {TRAIN}) and not (split.name == TRAIN and self._is_source_tree):
            self._left_out |= splits or {TRAIN}
            return other_split(splits)
        if split.name == TRAIN and HELD_OUT_HINT.search(path):
            self._doubtful, self._first_doubtful = self._doubtful + 1, self._first_doubtful or path
        return None

    @functools.cached_property
    def _is_source_tree(self) -> bool:
        """That depends on members yet to come, so the archive is opened once more, for its names."""
        if self._reading.text_unit != "file":
            return False
        found = Walk(self._archive, self._reading).files()
        return is_source_tree((each[0] for each in found if isinstance(each, tuple)), self._reading)

    def check_card(self, member: Member) -> None:
        """A card may come after the files that it describes, so it must only repeat what their names say."""
        if not self._split:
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

    def notes(self) -> list[str]:
        return (
            [doubtful_names(self._doubtful, one_line(self._first_doubtful[-300:]))] if self._doubtful else []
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
