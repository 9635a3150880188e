"""The one rule for which files are read. Each file is read, or left out for a reason, or stops the build."""

import dataclasses
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from shardmill.pipelines.sources.formats.choose import (
    KNOWN_FORMATS,
    format_of,
    is_named_archive,
    may_be_archive,
    named_format,
)
from shardmill.pipelines.sources.formats.lines import TextLines, WholeText
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.left_out import LeftOut
from shardmill.pipelines.sources.selection import kinds_of_file as kinds
from shardmill.pipelines.sources.selection import tables
from shardmill.pipelines.sources.selection.cards import CARD_FILES, Config, choose_config, configs_in
from shardmill.pipelines.sources.selection.split_names import Split, looks_held_out, splits_by_name
from shardmill.pipelines.sources.selection.splits import other_splits
from shardmill.pipelines.sources.selection.wanted import ALL, TRAIN, Wanted, excluding, flag
from shardmill.schemas.errors import SourceError
from shardmill.schemas.manifest import MANIFEST_FILE, SOURCES_FILE
from shardmill.schemas.quantities import first_few


@dataclass
class Selection:
    files: dict[str, int]
    """The sizes of those to read, by path, in the order given."""
    left_out: LeftOut = field(default_factory=LeftOut)
    inside: dict[str, Wanted] = field(default_factory=dict)
    """For each that may be an archive, what is wanted of its members."""
    used_flags: set[str] = field(default_factory=set)
    """Those of `Wanted.filter_flags` that matched something."""
    configs: list[Config] = field(default_factory=list)
    """Those that were followed, one of each card."""
    notes: list[str] = field(default_factory=list)

    def refuse_card_units(self, reading: Reading, place: str) -> None:
        """For a reader that does not apply a card's options. The others fail loudly where they are needed."""
        units = {config.options.get("sample_by", "line") for config in self.configs} - {"line"}
        if units and not reading.text_unit:
            raise SourceError(
                f"the card of {place} says that each {min(units)} is a record, which only a build from the "
                "Hub follows. Say what a document is: --text-unit file, or --text-unit line"
            )


class UnknownFormatError(SourceError):
    """Whoever can open the file `path` adds which flag would read it."""

    path = ""


def is_description(path: str) -> bool:
    """Whether `select_files` may ask for the file's content."""
    return posixpath.basename(path) in CARD_FILES or bool(tables.LOG.fullmatch(path))


def select_files(
    files: Mapping[str, int],
    read: Callable[[str], bytes],
    wanted: Wanted,
    reading: Reading,
    place: str,
    beside: Collection[str] = (),
) -> Selection:
    """`files` has the sizes by relative path, and `read` gives a card or a log. Messages name `place`.

    `beside` has the paths that are known, though DATASET does not name them, such as the card beside a glob.
    """
    rule = _Rule(files, wanted, reading, place)
    known = rule.apply_flags([*rule.selection.files, *beside])
    rule.refuse_tables(known)
    rule.leave_out_metadata()
    rule.leave_out("not committed, or replaced", tables.dead_files({*files, *beside}, read, place))
    splits = rule.follow_cards(known, read)
    rule.check_formats()
    rule.choose_split(splits)
    rule.refuse_repeats()
    return rule.selection


class _Rule:
    def __init__(self, files: Mapping[str, int], wanted: Wanted, reading: Reading, place: str) -> None:
        self.selection = Selection({})
        for path, size in files.items():  # A hidden folder is one entry, since not every listing enters it.
            entry = path[: hidden.end()] if (hidden := kinds.HIDDEN.search(path)) else path
            self.selection.files[entry] = self.selection.files.get(entry, 0) + size
        self._files, self._wanted, self._reading, self._place = self.selection.files, wanted, reading, place
        self._included: set[str] = set()

    def leave_out(self, reason: str, paths: Iterable[str]) -> None:
        for path in sorted(self._files.keys() & paths):
            self.selection.left_out.count(reason, [(f"{self._place}/{path}", self._files.pop(path))])

    def _excluding(self, paths: Iterable[str]) -> str:
        """Flags that spare the other files, and the archives that these are in."""
        around = filter(may_be_archive, self._wanted.folder.split("/"))
        return excluding(paths, [*self._files, *around], by_suffix=True)

    def apply_flags(self, known: list[str]) -> list[str]:
        """The `known` paths that are not excluded. A card counts even if it is not included."""
        wanted, excluded = self._wanted, set[str]()
        for name, patterns, paths, matched in (
            ("include", wanted.include, list(self._files), self._included),
            ("exclude", wanted.exclude, known, excluded),
        ):
            for pattern in patterns:
                if found := wanted.matching(pattern, paths):
                    matched |= found
                    self.selection.used_flags.add(flag(name, pattern))
        self.leave_out("--exclude", excluded)
        if wanted.include:  # Where no file matches, the members of archives may.
            kept = self._included or set(filter(may_be_archive, self._files))
            self.leave_out("not in --include", self._files.keys() - kept)
        return [path for path in known if path not in excluded]

    def refuse_tables(self, known: list[str]) -> None:
        if not (table := tables.table_among(known)):
            return
        subject = f"{self._place}: {table[0]} is part of {table[1]}"
        if not any(pattern.strip("*/") for pattern in self._wanted.own_patterns):
            raise SourceError(
                f"{subject}, whose files also hold deleted and replaced rows. Export the live rows with the "
                "table's own tools, as Parquet in a new folder. If rows were only ever appended, and never "
                "compacted, choose the data files: --include '*.parquet'"
            )
        self.selection.notes.append(f"{subject}. The files chosen are read with any deleted or replaced rows")

    def leave_out_metadata(self) -> None:
        files = self._files
        self.leave_out(kinds.IS_HIDDEN, filter(kinds.HIDDEN.search, files))
        folders = (path.removesuffix(SOURCES_FILE) for path in files if path.endswith(SOURCES_FILE))
        built = tuple(folder for folder in folders if folder + MANIFEST_FILE in files)
        self.leave_out("a dataset that shardmill built", (path for path in files if path.startswith(built)))
        self.leave_out("metadata", filter(kinds.METADATA.search, files))
        self.leave_out("left by an unfinished job", filter(kinds.STAGING.search, files))
        caches = set(filter(kinds.MAP_CACHE.search, files))
        if caches and any(path.endswith(".arrow") for path in files.keys() - caches):
            self.leave_out("a cache of `datasets`", caches)

    def follow_cards(self, known: list[str], read: Callable[[str], bytes]) -> dict[str, Split]:
        """The splits that cards give. A card covers all below its folder, unless the user chose files."""
        cards = [path for path in known if posixpath.basename(path) in CARD_FILES]
        cards.sort(key=lambda path: (path.count("/"), CARD_FILES.index(posixpath.basename(path))))
        splits: dict[str, Split] = {}
        followed: tuple[str, ...] = ()
        for card in cards:
            folder = card.removesuffix(posixpath.basename(card))
            if folder.startswith(followed) or kinds.HIDDEN.search(folder):
                continue
            if configs := configs_in(card, read(card), self._place):
                followed += (folder,)
                for path, names in self._listed(configs, card, folder).items():
                    if names:
                        splits[folder + path] = self._split_among(names)
        return splits

    def _listed(self, configs: list[Config], card: str, folder: str) -> dict[str, set[str]]:
        wanted, listed = self._wanted, dict[str, set[str]]()
        below = [path.removeprefix(folder) for path in self._files if path.startswith(folder)]
        if not below or (wanted.own_patterns and not wanted.config):
            for config in configs:
                listed = config.listed(below) | listed
            return listed
        config = choose_config(configs, below, wanted.config, f"{self._place}: {card}")
        self.selection.configs.append(config)
        self.selection.used_flags.add(flag("dataset-config", config.name))
        listed = config.listed(below)
        unlisted = (folder + path for path in below if path not in listed)
        self.leave_out(f"not in the card's configuration {config.name!r}", unlisted)
        return listed

    def _split_among(self, names: set[str]) -> Split:
        wanted = self._wanted.split
        if wanted == TRAIN and wanted in names and (held_out := sorted(filter(looks_held_out, names))):
            return Split(held_out[0], is_certain=False)
        return Split(wanted if wanted in names else min(names))

    def check_formats(self) -> None:
        files, reading = self._files, self._reading
        side = set(filter(kinds.PROJECT_FILE.search, files))
        images = set(filter(kinds.IMAGE.search, files))
        unnamed = {path for path in files.keys() - side - images if not _has_named_format(path)}
        if reading.text_unit == "file" or (reading.format and not unnamed):  # The flag is for them.
            side = set()
        side |= images
        if side and 2 * sum(map(files.__getitem__, side)) >= sum(files.values()):
            raise self._mostly_side_files([path for path in files if path in side], images)
        self.leave_out("scripts, notes and images", side)
        if unfinished := list(filter(kinds.UNFINISHED.search, files)):
            raise SourceError(
                f"{self._place} has files that are named as unfinished: {first_few(unfinished)}.\n"
                f"Finish the download or the job. To leave them out: {self._excluding(unfinished)}"
            )
        unknown = [path for path in files if not (may_be_archive(path) or format_of(path, reading))]
        self.leave_out("empty", (path for path in unknown if not files[path]))
        if unknown := [path for path in unknown if path in files]:
            leaving = f"\nTo leave them out: {self._excluding(unknown)}" if len(unknown) < len(files) else ""
            error = UnknownFormatError(
                f"{self._place} has files whose names do not tell their format: {first_few(unknown)}.\n"
                f"They may be a part of the corpus. By their names, {KNOWN_FORMATS}.{leaving}"
            )
            error.path = max(unknown, key=files.__getitem__)
            raise error

    def _mostly_side_files(self, side: list[str], images: set[str]) -> SourceError:
        lines = [
            f"{self._place} has no more data than it has scripts, notes and images: {first_few(side)}.",
            "They may be the corpus itself, so they are not passed over.",
        ]
        if len(side) > len(images):
            records = (path for path in self._files if named_format(path) not in (None, TextLines))
            no_documents = [*sorted(images), *filter(is_named_archive, self._files), *records]
            flags = f"--text-unit file {self._excluding(no_documents)}"
            lines.append(f"To read each file as one document: {flags.strip()}")
        if len(side) < len(self._files):
            lines.append(f"To leave them out: {self._excluding(side)}")
        return SourceError("\n".join(lines))

    def choose_split(self, splits: dict[str, Split]) -> None:
        files, wanted, held_out_flags = self._files, self._wanted, ""
        splits = {path: splits[path] for path in files if path in splits}
        if wanted.split != ALL:
            unlisted = [path for path in files if path not in splits]
            splits |= splits_by_name(unlisted, wanted.split, self._is_titled)
            others = other_splits(files, splits, wanted, self._place)
            if others and any(map(may_be_archive, files)):
                held_out_flags = excluding(others, files)
            for path in others:
                self.leave_out(f"of the split {splits[path].name if path in splits else TRAIN}", [path])
        for path in filter(may_be_archive, files):
            is_settled = path in splits and splits[path].name != TRAIN
            self.selection.inside[path] = dataclasses.replace(
                wanted,
                split=ALL if is_settled else wanted.split,
                config=None if self.selection.configs else wanted.config,
                include=() if path in self._included else wanted.include,
                glob="",
                folder=f"{wanted.folder}/{path}",
                held_out_flags=f"{wanted.held_out_flags} {held_out_flags}".strip(),
            )

    def _is_titled(self, path: str) -> bool:
        """Whether it is one document, whose name is a title, as `Turing_test.txt` is."""
        return format_of(path, self._reading) is WholeText and not may_be_archive(path)

    def refuse_repeats(self) -> None:
        files = self._files
        archives = list(filter(is_named_archive, files))
        if archives and (plain := [path for path in files if not may_be_archive(path)]):
            patterns = dict.fromkeys(f"*{posixpath.splitext(path)[1]}" for path in archives)
            raise SourceError(
                f"{self._place} has archives, {first_few(archives)}, beside plain files, "
                f"{first_few(plain)}.\n"
                "If those were unpacked from them, their documents would be stored twice.\n"
                f"To read the archives: {' '.join(flag('include', each) for each in patterns)}\n"
                f"To read the plain files: {self._excluding(archives)}\n"
                "To read both, name each on the command line"
            )
        firsts: dict[str, str] = {}
        twins = [path for path in files if firsts.setdefault(kinds.without_suffixes(path), path) != path]
        if twins:
            originals = [firsts[kinds.without_suffixes(path)] for path in twins]
            raise SourceError(
                f"{self._place} has files that differ only in their suffixes, such as {originals[0]} and "
                f"{twins[0]}.\nIf they are copies, their documents would be stored twice.\n"
                f"To read the first: {self._excluding(twins)}\n"
                f"To read the second: {self._excluding(originals)}\n"
                "To read both, name each on the command line"
            )


def _has_named_format(path: str) -> bool:
    return bool(named_format(path)) or is_named_archive(path)
