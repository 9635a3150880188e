"""What a key of a recipe matches: a dataset, a folder of them, or a glob."""

import fnmatch
import glob
import os
from collections.abc import Sequence
from urllib.parse import unquote

from shardmill.loader.reader import Location
from shardmill.schemas.io.urls import absolute, is_url

Parts = tuple[str, ...]


def parts_of(location: str) -> Parts:
    """The same for every spelling of a path or URL."""
    found = unquote(absolute(location)) if is_url(location) else absolute(location)
    return tuple(found.rstrip("/").split("/"))


class Pattern:
    """`*` stands within one name, and `**` for any number of folders. A folder matches all that is in it."""

    def __init__(self, key: Location) -> None:
        text = os.fspath(key)
        path, mark, query = text.partition("?") if is_url(text) else (text, "", "")
        names = path.split("/")
        count = 3 if "://" in path else 0  # A host may have brackets, and so may a folder that exists.
        while count < len(names) and (
            not glob.has_magic(names[count])
            or os.path.exists(os.path.expanduser("/".join(names[: count + 1])))
        ):
            count += 1
        plain = names[:count]
        self.globs = tuple(filter(None, names[len(plain) :]))
        self.start = ("/".join(plain) or ("/" if plain else ".")) + mark + query
        """The folder before the first glob."""
        self._start_parts = () if names[0] == "**" else parts_of(self.start)

    def matches(self, parts: Parts) -> bool:
        count = len(self._start_parts)
        return parts[:count] == self._start_parts and _begins_with(parts[count:], self.globs)


def _begins_with(names: Sequence[str], globs: Sequence[str]) -> bool:
    if not globs:
        return True
    if globs[0] == "**":
        return any(_begins_with(names[skipped:], globs[1:]) for skipped in range(len(names) + 1))
    return bool(names) and fnmatch.fnmatchcase(names[0], globs[0]) and _begins_with(names[1:], globs[1:])
