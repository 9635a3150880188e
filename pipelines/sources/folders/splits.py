"""Choose one split of a folder's files."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from shardmill.pipelines.sources.folders.cards import UnusableCardError, configs_in, configure
from shardmill.pipelines.sources.folders.clutter import PassedOver
from shardmill.pipelines.sources.folders.doubts import (
    Doubt,
    held_out_doubt,
    unlisted_doubt,
    unusable_card_doubt,
)
from shardmill.pipelines.sources.folders.split_names import (
    ALL,
    TRAIN,
    SplitPatterns,
    Splits,
    is_source_tree,
    may_hold_other_split,
    splits_by_name,
    suggesting_held_out,
    telling_part,
)
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.schemas.errors import SourceError


@dataclass(frozen=True)
class Wanted:
    split: str = TRAIN
    config: str | None = None


def other_split(splits: Collection[str]) -> str:
    """The reason for passing over a file. One of no split counts as train."""
    if not splits:
        return "in no split, so counted as train and not as the split asked for"
    return f"of the split {' and '.join(sorted(splits))}"


def no_such_split(location: str, split: str, splits: Collection[str]) -> str:
    return (
        f"{location} has no split {split!r}; choose with --split from {', '.join(sorted(splits))}, "
        f"or read everything with --split {ALL}"
    )


class FolderSplits:
    """The splits of one folder that the user named. Paths start below it, and prefixes end in a slash."""

    def __init__(self, folder: str, wanted: Wanted, reading: Reading) -> None:
        self._folder, self._wanted, self._reading = folder.rstrip("/"), wanted, reading
        self._cards: dict[str, Any] = {}  # by prefix, the outer ones first
        self._saved: list[str] = []
        self._unlisted: list[str] = []  # below a card that is followed
        self.notes: list[str] = []
        self.doubtful: list[str] = []
        """The paths that a warning among `notes` is about."""
        self.has_config = False
        self.of_split: set[str] = set()
        """The paths that were chosen for being in the split, and not for being in none."""

    def add_card(self, prefix: str, name: str, content: bytes) -> None:
        try:
            if configs := configs_in(name, content):
                self._cards[prefix] = configs
        except UnusableCardError as error:
            self._ignore_card(prefix, error)

    def add_saved(self, prefix: str) -> None:
        """A saved `DatasetDict`, of which only the wanted split was searched."""
        self._saved.append(prefix)

    def choose(self, paths: list[str], archives: Collection[str], passed_over: PassedOver) -> set[str]:
        """The paths to read. `archives` are among them, and may have splits inside."""
        split = self._wanted.split
        splits, other_configs = self._find(paths)
        for path in filter(other_configs.__contains__, paths):
            passed_over.add("of another --dataset-config", f"{self._folder}/{path}")
        paths = [path for path in paths if path not in other_configs]
        self.of_split = {path for path, each in splits.items() if split in each}
        loose = [path for path in paths if path not in splits]
        names = set().union(*splits.values())
        if split == ALL or not splits:
            chosen = set(paths)
        elif split == TRAIN and (self.of_split or names <= {"validation", "test"}):
            chosen = self.of_split.union(loose)
        else:
            chosen = self.of_split or {path for path in loose if path in archives and split != TRAIN}
        if paths and not chosen:
            raise SourceError(no_such_split(self._folder, split, names))
        for path in paths:
            if path not in chosen:
                passed_over.add(other_split(splits.get(path, ())), f"{self._folder}/{path}")
        if split == TRAIN:
            self.doubtful = [path for path in suggesting_held_out(paths) if path in chosen]
            if unlisted := [f"{self._folder}/{path}" for path in self._unlisted if path in chosen]:
                self.notes.append(unlisted_doubt(unlisted, len(unlisted)))
        if self.doubtful:
            examples = [f"{self._folder}/{path}" for path in self.doubtful[:3]]
            self.notes.append(held_out_doubt(examples, len(self.doubtful)))
        return chosen

    def _find(self, paths: list[str]) -> tuple[Splits, set[str]]:
        """The files' splits, and the files of other configurations."""
        saved = tuple(self._saved)
        splits = {path: {self._wanted.split} for path in paths if path.startswith(saved)}
        rest, other_configs = [path for path in paths if path not in splits], set()
        for prefix, configs in self._cards.items():
            if not (below := [path.removeprefix(prefix) for path in rest if path.startswith(prefix)]):
                continue
            folder = f"{self._folder}/{prefix}"
            try:
                found = configure(configs, below, self._wanted.config, folder)
            except UnusableCardError as error:
                self._ignore_card(prefix, error)
                continue
            self.has_config = True
            self.notes.append(f"The card of {folder} gives the splits of {found.name!r}")
            if found.absent:
                self.notes.append(
                    Doubt(
                        f"the card of {folder} has splits that match no file to read: "
                        f"{', '.join(found.absent)}. If their files were renamed, unpacked or compressed, "
                        "correct the card's paths"
                    )
                )
            by_card = self._with_bare_names({}, below) | found.splits
            splits |= {prefix + path: each for path, each in by_card.items()}
            other_configs |= {prefix + path for path in found.others}
            self._unlisted += [prefix + path for path in below if path not in found.splits]
            rest = [path for path in rest if not path.startswith(prefix)]
        splits |= self._by_name(rest)
        return {path: each for path, each in splits.items() if path not in other_configs}, other_configs

    def _by_name(self, paths: list[str]) -> Splits:
        if self._wanted.split == ALL or (self._wanted.split == TRAIN and not may_hold_other_split(paths)):
            return {}
        if self._wanted.split == TRAIN and is_source_tree(paths, self._reading):
            return {}
        telling = {path: telling_part(path, self._reading) for path in paths}
        found = splits_by_name(set(telling.values()))
        return self._with_bare_names(
            {path: found[part] for path, part in telling.items() if part in found}, paths
        )

    def _with_bare_names(self, splits: Splits, paths: list[str]) -> Splits:
        """`datasets` stops at the first rule that fits, and so misses `test.jsonl` beside `train/`."""
        patterns = SplitPatterns.ask()
        unsettled = (path for path in paths if len(splits.get(path, ())) != 1)
        bare = {path: patterns.bare_split(telling_part(path, self._reading)) for path in unsettled}
        return splits | {path: each for path, each in bare.items() if each}

    def _ignore_card(self, prefix: str, error: UnusableCardError) -> None:
        self.notes.append(unusable_card_doubt(f"the card of {self._folder}/{prefix}", error))
