"""Which split a file's path puts it in. The rules are those of `datasets`.

Importing `datasets` takes a second, and workers lack it. So the launcher asks it only if some path has a word
that could matter, and hands workers its patterns.
"""

import functools
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

from shardmill.pipelines.sources.formats.choose import format_of, is_named_archive, may_be_tar, named_format
from shardmill.pipelines.sources.formats.lines import WholeText
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.formats.streams import suffix_of
from shardmill.schemas.errors import SourceError

TRAIN = "train"
ALL = "all"
"""As in `datasets`, where no split may have this name."""

Splits = dict[str, set[str]]
"""By path, its splits. A path of none is left out."""

# These say only whether to ask. They match more than `datasets` does, and a test holds them to that.
_HELD_OUT_WORDS = "val|valid|validation|dev|test|testing|eval|evaluation"
_HELD_OUT_HINT = re.compile(rf"(?<![a-z])({_HELD_OUT_WORDS})(?![a-z])", re.IGNORECASE)
_SUGGESTING_WORDS = f"{_HELD_OUT_WORDS}|devtest|heldout|holdout|held-out|hold-out|held_out|hold_out"
_NEW_WORD = r"(?-i:(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z]))"  # as in wikiTest and PTBTest
SUGGESTS_HELD_OUT = re.compile(
    rf"((?<![a-z])|{_NEW_WORD})({_SUGGESTING_WORDS})(set|data)?((?![a-z])|{_NEW_WORD})", re.IGNORECASE
)
"""Enough for a warning, and never for leaving a file out."""
_TRAIN_HINT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_SHARDED_HINT = re.compile(r"data/([^/]*)-\d{5}-of-\d{5}")

_BARE_NAME = re.compile(r"([a-z]+)([-_ ]?\d[^.]*)?(\..*)?")
_CODE = re.compile(
    r"\.(pyi?|ipynb|[ch](pp|xx)?|cc|cu|cs|[cm]?[jt]sx?|vue|java|kts?|scala|go|rs|rb|php|swift|m|r|jl|lua|p[lm]"
    r"|(ba|z)?sh|hs|ml|exs?|erl|clj|dart|zig|nim|f90|sql|sol|lean|el|lisp|toml|cmake|gradle)"
)
_MARKUP = re.compile(r"\.(mdx?|markdown|rst|adoc|org|tex|x?html?|css|ya?ml|ini|cfg|conf|log)")


def import_data_files() -> Any:
    try:
        from datasets import data_files
    except ImportError:
        raise SourceError(
            "finding the splits of a folder or an archive needs `datasets`; install shardmill[build]"
        ) from None
    return data_files


def compile_globs(globs: Iterable[str]) -> re.Pattern[str]:
    """With the same translation as `datasets` uses."""
    from fsspec.utils import glob_translate

    return re.compile("|".join(glob_translate(posixpath.normpath(each)) for each in globs) or "(?!)")


def match_splits(globs: dict[str, list[str]], paths: Collection[str]) -> Splits:
    splits: Splits = {}
    for split, each in globs.items():
        for path in filter(compile_globs(each).match, paths):
            splits.setdefault(path, set()).add(str(split))
    return splits


def may_name_split(path: str) -> bool:
    return bool(_HELD_OUT_HINT.search(path) or _TRAIN_HINT.search(path) or _SHARDED_HINT.match(path))


def suggesting_held_out(paths: Collection[str]) -> list[str]:
    every = "/".join(paths).lower()  # One look at all is several times faster, and mostly finds nothing.
    is_any = any(word in every for word in _SUGGESTING_WORDS.split("|"))
    return list(filter(SUGGESTS_HELD_OUT.search, paths)) if is_any else []


def may_hold_other_split(paths: Collection[str]) -> bool:
    """Than train. `data/part-00000-of-00016` counts as a split only beside one that is named for training."""
    sharded = {found[1] for path in paths if (found := _SHARDED_HINT.match(path))}
    has_word = any(map(_HELD_OUT_HINT.search, suggesting_held_out(paths)))
    return has_word or (len(sharded) > 1 and any(map(_TRAIN_HINT.search, sharded)))


def splits_by_name(paths: Collection[str]) -> Splits:
    """As `datasets` would find them in a folder of these files."""
    data_files = import_data_files()
    named = list(filter(may_name_split, paths))

    def ask(prefix: str) -> dict[str, list[str]]:
        # The public `get_data_patterns` would list the folder anew for each of some eighty patterns.
        globs: dict[str, list[str]] = data_files._get_data_files_patterns(
            lambda glob: list(filter(compile_globs([glob]).match, (prefix + path for path in named)))
        )
        return {} if globs == data_files.DEFAULT_PATTERNS_ALL else globs

    try:
        return match_splits(ask(""), named) if named else {}
    except ValueError:  # It refuses data/c4-test-00000-of-00001, where "c4-test" is no name for a split.
        return match_splits(ask("folder/"), named)


@dataclass(frozen=True)
class SplitPatterns:
    """The patterns of `datasets`, for judging one path at a time, where the others are not known."""

    by_folder: dict[str, re.Pattern[str]]
    by_file: dict[str, re.Pattern[str]]

    @classmethod
    @functools.cache
    def ask(cls) -> Self:
        data_files = import_data_files()
        rules = (data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, data_files.DEFAULT_PATTERNS_SPLIT_IN_FILENAME)
        return cls(*({str(split): compile_globs(globs) for split, globs in rule.items()} for rule in rules))

    def splits_of(self, path: str) -> set[str]:
        if not may_name_split(path):
            return set()
        # The inner name wins, since a top folder is often named for all of it, as in training-data/test/.
        by_folders = (_matching(self.by_folder, f"{name}/file") for name in reversed(path.split("/")[:-1]))
        by_folder = next((splits for splits in by_folders if splits), set())
        return self.bare_split(path) or by_folder or _matching(self.by_file, path)

    def bare_split(self, path: str) -> set[str]:
        """The split of a file whose name says that and no more, as `test.jsonl.zst` and `val-003.csv` do."""
        found = _BARE_NAME.fullmatch(posixpath.basename(path))
        return _matching(self.by_file, f"{found[1]}.") if found else set()

    def bare_splits_in(self, path: str) -> set[str]:
        """Those of the innermost folder or file that is named only for a split."""
        return next(filter(None, map(self.bare_split, reversed(path.split("/")))), set())


def _matching(rule: dict[str, re.Pattern[str]], path: str) -> set[str]:
    return {split for split, pattern in rule.items() if pattern.match(path)}


def is_document(path: str, reading: Reading) -> bool:
    return format_of(path, reading) is WholeText and not (is_named_archive(path) or may_be_tar(path))


def telling_part(path: str, reading: Reading) -> str:
    """`test-plan.md` and `test_a.py` are titles, so only their folders can put them in a split."""
    suffix = suffix_of(path)
    is_title = (_CODE.fullmatch(suffix) or _MARKUP.fullmatch(suffix)) and is_document(path, reading)
    return posixpath.join(posixpath.dirname(path), "document") if is_title else path


def is_source_tree(paths: Iterable[str], reading: Reading) -> bool:
    """Whether these are a project's files, read as documents, in which `test/` is no split.

    They are if some code is in no split, and code outnumbers the other files whose paths say train. Without
    such code, they are if no path says train and some document is in no split, or of no known format.
    """
    code = train_data = 0
    has_loose_code = has_loose_document = has_train = False
    for path in paths:
        telling = telling_part(path, reading)
        says_train, is_loose = bool(_TRAIN_HINT.search(telling)), not may_name_split(telling)
        has_train |= says_train
        if is_document(path, reading):
            is_loose_name = not (named_format(path) or may_name_split(posixpath.dirname(path)))
            has_loose_document |= is_loose or is_loose_name
            if _CODE.fullmatch(suffix_of(path)):
                code, has_loose_code = code + 1, has_loose_code or is_loose
                continue
        train_data += says_train
    return code > train_data if has_loose_code else has_loose_document and not has_train
