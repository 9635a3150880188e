"""Find the files that local paths, folders and globs stand for."""

import collections
import functools
import glob
import os
import re
import stat
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardmill.pipelines.sources.files import KNOWN_FORMATS, FileSource, format_of
from shardmill.pipelines.sources.streams import SourceFile
from shardmill.schemas.errors import SourceError
from shardmill.schemas.manifest import MANIFEST_FILE, SOURCES_FILE

# Files that describe a corpus, and are no part of it.
_MARKER = re.compile(
    r"(readme|licen[sc]e|notice|(md5|sha\d+|check)sums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json"
    r"|_(success|(common_)?metadata|(started|committed)_\d+)|__macosx|__pycache__|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)


class LocalLineTextSource(FileSource):
    """Local files, folders and globs, in the order given, and by name within each."""

    def __init__(
        self,
        paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        text_column: str = "text",
        text_unit: str = "line",
    ) -> None:
        search = _Search(text_unit)
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            search.add(os.path.expanduser(path))
        super().__init__(search.files(), text_column, text_unit, search.notes())


def demo_source() -> FileSource:
    """The source files of Python's standard library. Its tests hold broken encodings on purpose."""
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"site-packages", "dist-packages", "test", "tests", "idle_test"})
        paths = [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
        files += [_stat(path.relative_to(root).as_posix(), str(path)) for path in paths if path.is_file()]
    return FileSource(files, "text", "file")


def _stat(name: str, location: str) -> SourceFile:
    try:
        status = os.stat(location)
    except OSError as error:
        raise SourceError(f"cannot read {location}: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise SourceError(f"{location} is a pipe or a device; save its content to a file first")
    # A name is stored as UTF-8, whatever bytes the file system holds.
    name = os.fsencode(name).decode("utf-8", "backslashreplace")
    return SourceFile(name, location, status.st_size, status.st_mtime_ns)


class _Search:
    def __init__(self, text_unit: str) -> None:
        self._text_unit = text_unit
        self._names: dict[str, str] = {}  # by location
        self._seen: set[str] = set()
        self._passed_over: dict[str, list[str]] = collections.defaultdict(list)
        self._real_folder = functools.cache(os.path.realpath)

    def add(self, path: str) -> None:
        matches = list(self._expand(path))
        if not matches:
            raise SourceError("\n".join([f"{path} has no file to read; {KNOWN_FORMATS}", *self.notes()]))
        for location, name in matches:
            folder, base = os.path.split(location)
            entry = os.path.join(self._real_folder(folder), base)
            if entry in self._seen:
                self._passed_over["named twice"].append(location)
            else:
                self._seen.add(entry)
                self._names[location] = name

    def _expand(self, path: str) -> Iterator[tuple[str, str]]:
        """Each file's location and name. A path that exists is never taken for a glob."""
        if os.path.isdir(path):
            yield from self._walk(path, "", frozenset())
        elif os.path.lexists(path):
            yield path, os.path.basename(path)
        else:
            root = next(parent for parent in Path(path).parents if parent.is_dir()) if path else Path()
            pattern = str(Path(path).relative_to(root))
            names = sorted(glob.glob(pattern, root_dir=root, recursive=True))
            if not names:
                problem = "matches no file" if glob.has_magic(pattern) else "does not exist"
                raise SourceError(f"{path} {problem}; give files, folders or globs, or `demo`")
            for name in names:
                if not (pattern.endswith(("**", "**/*")) and (root / name).is_dir()):
                    yield from self._visit(str(root / name), name, frozenset())

    def _walk(self, folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, str]]:
        real = self._real_folder(folder)
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            raise SourceError(f"cannot read {folder}: {error.strerror}") from None
        if real in ancestors:
            self._passed_over["a link to a folder above"].append(folder)
        elif MANIFEST_FILE in names and SOURCES_FILE in names:
            self._passed_over["already built by shardmill"].append(folder)
        else:
            for name in names:
                yield from self._visit(os.path.join(folder, name), prefix + name, ancestors | {real})

    def _visit(self, location: str, name: str, ancestors: frozenset[str]) -> Iterator[tuple[str, str]]:
        base = os.path.basename(name)
        if base.startswith(".") or _MARKER.fullmatch(base):
            self._passed_over["hidden, or about the corpus"].append(location)
        elif os.path.isdir(location):
            yield from self._walk(location, f"{name}/", ancestors)
        elif format_of(base, self._text_unit):
            yield location, name
        else:
            self._passed_over["of no known format"].append(location)

    def files(self) -> list[SourceFile]:
        """Files that would share a name get as many of their folders in front as tell them apart."""
        names = dict(self._names)
        while True:
            uses = collections.Counter(names.values())
            clashes = [location for location, name in names.items() if uses[name] > 1]
            if not clashes:
                return [_stat(name, location) for location, name in names.items()]
            longer = {
                location: "/".join(os.path.abspath(location).split("/")[-names[location].count("/") - 2 :])
                for location in clashes
            }
            if all(names[location] == name for location, name in longer.items()):
                raise SourceError(f"{' and '.join(clashes[:2])} cannot be told apart; name them without `..`")
            names |= longer

    def notes(self) -> list[str]:
        return [
            f"Passed over {len(paths):,} ({reason}): {', '.join(paths[:3])}{', ...' if paths[3:] else ''}"
            for reason, paths in self._passed_over.items()
        ]
