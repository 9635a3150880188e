"""What the user's flags say about which files to read."""

import functools
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from glob import escape

from fsspec.utils import glob_translate

from shardmill.schemas.errors import SourceError

TRAIN = "train"
ALL = "all"
"""As in `datasets`, where no split may have this name."""

_MOST_FLAGS = 40


@dataclass(frozen=True)
class Wanted:
    split: str = TRAIN
    config: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    glob: str = ""
    """The pattern in DATASET that has chosen the files already, if any."""
    folder: str = field(default="", repr=False)
    """The full path of what holds the files. A pattern may start with its last names."""
    held_out_flags: str = field(default="", repr=False)
    """For an archive: those that leave out the held-out files beside it, for advice to use --split all."""

    @property
    def own_patterns(self) -> list[str]:
        """Those with which the user has chosen files."""
        return [*self.include, self.glob] if self.glob else list(self.include)

    def filter_flags(self) -> list[str]:
        """Each has to match something, since a typing error would otherwise read what was not meant."""
        flags = [flag("include", each) for each in self.include]
        flags += [flag("exclude", each) for each in self.exclude]
        if self.config and self.config != "default":
            flags.append(flag("dataset-config", self.config))
        return flags

    def matching(self, pattern: str, paths: Collection[str]) -> set[str]:
        """The paths that a pattern of --include or --exclude matches, by themselves or by a folder."""
        globs = [pattern if "/" in pattern.rstrip("/") else f"**/{pattern}"]
        names = posixpath.normpath(pattern).lstrip("/").split("/")
        for count in range(1, len(names)):
            if self.folder.endswith("/" + "/".join(names[:count])):
                globs.append("/".join(names[count:]))
        matches = (set(filter(compile_globs(glob, f"{glob}/**").match, paths)) for glob in globs)
        return next(filter(None, matches), set())


def flag(name: str, value: str) -> str:
    return f"--{name} {shlex.quote(value)}"


def require_used(flags: Iterable[str], used: Collection[str]) -> None:
    for each in flags:
        if each not in used:
            raise SourceError(f"{each} matches nothing in the corpus; correct it, or leave it out")


@functools.lru_cache(maxsize=1024)
def compile_globs(*globs: str) -> re.Pattern[str]:
    """With the same translation as `datasets` uses."""
    try:
        return re.compile("|".join(glob_translate(posixpath.normpath(each).lstrip("/")) for each in globs))
    except ValueError:
        raise SourceError(f"in {globs[0]}, ** has to stand alone, as in 'data/**/*.txt'") from None


def excluding(paths: Iterable[str], among: Iterable[str], by_suffix: bool = False) -> str:
    """A few --exclude flags that match `paths`, and nothing else `among` the files."""
    rest = dict.fromkeys(paths)
    kept, flags = [path for path in among if path not in rest], list[str]()
    while rest and len(flags) < _MOST_FLAGS:
        path = next(iter(rest))
        harmless = (each for each in _patterns_for(path, by_suffix) if not Wanted().matching(each, kept))
        pattern = next(harmless, exact_pattern(path))
        flags.append(flag("exclude", pattern))
        for matched in Wanted().matching(pattern, rest) | {path}:
            del rest[matched]
    if rest:
        flags.append(f"(and more, for {len(rest):,} other files)")
    return " ".join(flags)


def exact_pattern(path: str) -> str:
    return escape(path) if "/" in path else f"./{escape(path)}"


def _patterns_for(path: str, by_suffix: bool) -> Iterator[str]:
    """The widest first."""
    *folders, name = map(escape, path.split("/"))
    if by_suffix and (suffix := posixpath.splitext(name)[1]):
        yield f"*{suffix}"
    for count in range(1, len(folders) + 1):
        yield "/".join([*folders[:count], "**"])
    yield re.sub(r"(?<=.)\d.*", "*", name, count=1)
    yield name
