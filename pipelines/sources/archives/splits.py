"""Choose one split of an archive's members, as they stream past."""

import collections
import functools
import itertools
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from shardmill.pipelines.runtime.events import HELD_OUT, warn
from shardmill.pipelines.runtime.terminal import one_line
from shardmill.pipelines.sources.archives.members import Member
from shardmill.pipelines.sources.archives.peek import first_files
from shardmill.pipelines.sources.archives.walk import Walk
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.folders.cards import CARD_FILES, UnusableCardError, configs_in
from shardmill.pipelines.sources.folders.doubts import unlisted_doubt, unusable_card_doubt
from shardmill.pipelines.sources.folders.split_names import (
    ALL,
    SUGGESTS_HELD_OUT,
    TRAIN,
    SplitPatterns,
    compile_globs,
    is_source_tree,
    may_name_split,
    telling_part,
)
from shardmill.pipelines.sources.folders.splits import no_such_split, other_split
from shardmill.pipelines.sources.formats.choose import format_of
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.schemas.errors import SourceError

# The layouts of `push_to_hub` and `save_to_disk`, in which a split may have any name.
_PUSHED = re.compile(r"(.*/|)data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")
_SAVED = re.compile(r"(.*/|)([^/]+)/data-\d{5}-of-\d{5}\.arrow")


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

    def __init__(
        self, archive: SourceFile, reading: Reading, split: ArchiveSplit | None, is_limited: bool
    ) -> None:
        self._archive, self._reading, self._split, self._is_limited = archive, reading, split, is_limited
        self._left_out: set[str] = set()

    def reason_to_leave(self, path: str) -> str | None:
        if not (split := self._split):
            return None
        splits = self._splits_of(path, split)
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

    def _splits_of(self, path: str, split: ArchiveSplit) -> set[str]:
        by_name = split.patterns.splits_of(self._telling_part(path, split))
        if (saved := _SAVED.fullmatch(path)) and by_name != {saved[2]} and saved[1] in self._saved_folders:
            return {saved[2]}
        if (pushed := _PUSHED.fullmatch(path)) and by_name != {pushed[2]}:
            # As in a folder, data/part-00000-of-00016 is a split only beside one that is named for training.
            names = self._pushed_names[pushed[1]]
            has_train = any(split.patterns.splits_of(f"{name}.") == {TRAIN} for name in names)
            if TRAIN in names or (has_train and not split.patterns.splits_of(path)):
                return {pushed[2]}
        return by_name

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

    # These depend on members yet to come, so the archive is opened once more, for its names.

    @functools.cached_property
    def _saved_folders(self) -> set[str]:
        paths, name = Walk(self._archive, self._reading).paths(with_clutter=True), "dataset_dict.json"
        return {path.removesuffix(name) for path in paths if posixpath.basename(path) == name}

    @functools.cached_property
    def _pushed_names(self) -> dict[str, set[str]]:
        """By the folder above `data/`."""
        names = collections.defaultdict(set)
        for found in filter(None, map(_PUSHED.fullmatch, Walk(self._archive, self._reading).paths())):
            names[found[1]].add(found[2])
        return names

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
            except UnusableCardError as error:
                warn(unusable_card_doubt(member.location, error), HELD_OUT)
                return
        listed = _listed(configs[0]) if configs else []
        if len(configs) > 1 or not _names_suffice(listed, self._split):
            raise SourceError(
                f"{member.location} is a card that sets configurations or splits, which cannot be followed "
                f"inside an archive; unpack it, or read everything with --split {ALL}"
            )
        if listed and self._split.name == TRAIN:
            folder = str(configs[0].get("data_dir") or ".")
            self._warn_of_unlisted(member, [posixpath.join(folder, glob) for _, glob in listed])

    def _warn_of_unlisted(self, card: Member, globs: list[str]) -> None:
        prefix = card.path.removesuffix(posixpath.basename(card.name))
        pattern = compile_globs(glob + inside for glob in globs for inside in ("", "/**"))
        paths: Iterable[str] = Walk(self._archive, self._reading).paths()
        if self._is_limited:  # A short build must not go through the whole archive for a warning.
            paths = (path for path, _ in first_files(self._archive, self._reading).files)
        unlisted = (
            f"{self._archive.location}, member {one_line(path[-300:])}"
            for path in paths
            if path.startswith(prefix) and not pattern.match(path.removeprefix(prefix))
            if format_of(path, self._reading) and not self.reason_to_leave(path)
        )
        if first := list(itertools.islice(unlisted, 3)):
            warn(unlisted_doubt(first, len(first) + sum(1 for _ in unlisted)), HELD_OUT)

    def problem(self, is_alone: bool) -> str | None:
        """Why no member was read, if the split is why. Beside other files, --split is no remedy."""
        if not (self._split and self._left_out):
            return None
        if is_alone:
            return no_such_split(self._archive.location, self._split.name, self._left_out)
        return f"{self._archive.location} is left out, as it has no split {self._split.name!r}"


def _listed(config: dict[str, Any]) -> list[tuple[object, str]]:
    """Each glob of a card's configuration, after its split."""
    entries = (
        entry if isinstance(entry, dict) else {"split": TRAIN, "path": entry}
        for entry in _as_list(config.get("data_files"))
    )
    return [(each.get("split"), str(glob)) for each in entries for glob in _as_list(each.get("path")) if glob]


def _names_suffice(listed: list[tuple[object, str]], split: ArchiveSplit) -> bool:
    for given, glob in listed:
        by_name = split.patterns.splits_of(f"{split.prefix}{glob}".replace("*", "0")) or {TRAIN}
        if (split.name in by_name) != (split.name == given):
            return False
    return True


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
