"""Which names partitions may have. They come from the data, and become folders on any disk or store."""

import functools
import re
import unicodedata

from shardmill.schemas.errors import ConfigError
from shardmill.schemas.hashing import derive_key
from shardmill.schemas.manifest import (
    BUILD_FILE,
    CARD_FILE,
    DEDUP_FOLDER,
    DROPPED_FOLDER,
    MANIFEST_FILE,
    SOURCES_FILE,
    TOKENIZER_FOLDER,
)
from shardmill.schemas.quantities import first_few

MAX_PARTITIONS = 4096
# An object's whole key may have 1,024.
_MOST_BYTES = 255
# Object stores, URLs and globs give these a meaning.
_SPECIAL = re.compile(r"[\\*?\[\]#%]|::")
# pandas stores whole numbers as floats in a file where one is null.
_WHOLE_FLOAT = re.compile(r"(?<=\d)\.0(?![\d.])")
_IN_EVERY_FOLDER = {MANIFEST_FILE, CARD_FILE.casefold()}
_AT_THE_TOP = {BUILD_FILE, SOURCES_FILE, TOKENIZER_FOLDER, DROPPED_FOLDER, DEDUP_FOLDER}


@functools.lru_cache(maxsize=MAX_PARTITIONS)
def partition_id(name: str) -> int:
    """What a part's entries hold in place of the name."""
    return int(derive_key("partition", name))


def folders_of(name: str) -> list[str]:
    """From the top one to the partition's own."""
    names = name.split("/")
    return ["/".join(names[: count + 1]) for count in range(len(names))]


@functools.lru_cache(maxsize=MAX_PARTITIONS)
def flaw_of(name: str) -> str | None:
    """Why no partition can have it."""
    names = name.casefold().split("/")
    if "://" in name:
        return "is a URL; for its host write {{ url.split('/')[2] }}"
    if not name.isprintable():
        return "has a character that cannot be printed"
    if special := _SPECIAL.search(name):
        return f"has {special[0]!r}; add | replace({special[0]!r}, '_') to its column"
    if len(name.encode()) > _MOST_BYTES:
        return f"has over {_MOST_BYTES} bytes"
    if "" in names:
        return "is empty, or has an empty part; give empty values a name, as in {{ topic or 'other' }}"
    if any(each.startswith(".") or each != each.strip() for each in names):
        return "has a part that starts with a dot, or has a space at an end"
    if names[0] in _AT_THE_TOP or not _IN_EVERY_FOLDER.isdisjoint(names):
        return "is that of one of the dataset's own files; put a word in front, as in topic-{{ topic }}"
    return None


class PartitionNames:
    """Those that have been met. It raises as soon as they are too many, or two cannot both be folders."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._folders: dict[str, tuple[str, str]] = {}
        """By a spelling without letter case: a folder as it was first spelt, and a partition in it."""

    def add(self, name: str) -> None:
        """One with a flaw counts too, since every URL has one."""
        if name in self._names:
            return
        if len(self._names) >= MAX_PARTITIONS:
            examples = first_few([repr(each[:60]) for each in list(self._names)[:3]])
            raise ConfigError(
                f"--partition-by gives over {MAX_PARTITIONS:,} names, such as {examples}, and each would "
                "be a dataset. Name the partitions by columns with fewer values"
            )
        if not flaw_of(name):
            self._refuse_clash(name)
        self._names[name] = None

    def _refuse_clash(self, name: str) -> None:
        for folder in folders_of(name):
            compared = _WHOLE_FLOAT.sub("", unicodedata.normalize("NFD", folder).casefold())
            spelt, other = self._folders.setdefault(compared, (folder, name))
            both = " and ".join(map(repr, sorted([name, other])))
            if spelt != folder:
                raise ConfigError(
                    f"--partition-by gives {both}, which differ only in spelling. Spell them alike, with a "
                    "filter such as | lower or | int"
                )
            if other != name and folder in (name, other):
                raise ConfigError(
                    f"--partition-by gives {both}, but one partition cannot lie in another. Give all names "
                    "the same number of parts, with | default('other') or | replace('/', '-')"
                )
