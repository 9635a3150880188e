"""From the paths and globs in a recipe's `data` to their datasets and partitions. It reads only manifests."""

import glob
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardmill.loader.reader import Location
from shardmill.loader.recipe.patterns import Parts, Pattern, parts_of
from shardmill.loader.recipe.recipe import shown
from shardmill.loader.store.folder import Folder, open_folder
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.io.urls import below, climb, is_url
from shardmill.schemas.manifest import MANIFEST_FILE, Manifest


class Source(NamedTuple):
    """A dataset without partitions, or one partition."""

    key: Location
    """As it was given, if it was named by itself. Otherwise its name."""
    name: str
    parts: Parts
    folder: Folder


class Catalog:
    """A manifest has all of a dataset's partitions and may be large, so it is not read again for each."""

    def __init__(self, file_options: dict[str, Any]) -> None:
        self._options = file_options
        self._manifests: dict[Parts, dict[str, Manifest]] = {}
        """By a folder: the manifest of each source in it, by the path from there."""
        self._tops: dict[Parts, str] = {}
        """The location of each whole dataset of which a part has been opened."""

    def find(self, key: Location) -> list[Source]:
        pattern, found = Pattern(key), []
        for location in _datasets_of(pattern):
            start = parts_of(location)
            for path, manifest in self._manifests_in(location).items():
                parts = start + tuple(filter(None, path.split("/")))
                if pattern.matches(parts):
                    name = f"{shown(location).rstrip('/')}/{path}".rstrip("/")
                    folder = open_folder(_joined(location, path), manifest=manifest, **self._options)
                    found.append(Source(name if path or pattern.globs else key, name, parts, folder))
        if not found:
            raise ConfigError(f"data has {shown(key)}, which matches no dataset or partition")
        return found

    def _manifests_in(self, location: str) -> dict[str, Manifest]:
        parts = parts_of(location)
        for count in range(1, len(parts) + 1):
            if top := self._tops.pop(parts[:count], None):
                self._open(top)
            path = "/".join(parts[count:])
            known = self._manifests.get(parts[:count], {})
            inside = {
                name.removeprefix(path).lstrip("/"): manifest
                for name, manifest in known.items()
                if not path or f"{name}/".startswith(f"{path}/")
            }
            if inside:
                return inside
        return self._open(location)

    def _open(self, location: str) -> dict[str, Manifest]:
        folder, parts = open_folder(location, **self._options), parts_of(location)
        manifest, own = folder.manifest, tuple(filter(None, folder.manifest.partition.split("/")))
        if own and parts[-len(own) :] == own:
            way_up = manifest.at_top("")
            top = climb(location, way_up)[0] if "://" in location else os.path.join(folder.location, way_up)
            self._tops[parts[: -len(own)]] = top
        names = sorted(manifest.partitions, key=lambda name: name.split("/"))
        found = dict(zip(names, manifest.within(names, folder.location), strict=True)) or {"": manifest}
        self._manifests[parts] = found
        return found


def _datasets_of(pattern: Pattern) -> Iterator[str]:
    """A glob chooses among the partitions of a dataset or, on a disk, among folders too."""
    if "://" in pattern.start:
        return iter([pattern.start])
    return _local_datasets(pattern.start, pattern.globs)


def _local_datasets(folder: str, globs: Parts) -> Iterator[str]:
    """A matching folder without a manifest is given too, to be refused: it may be an unfinished build."""
    path = os.path.expanduser(folder)
    if not globs or os.path.exists(os.path.join(path, MANIFEST_FILE)):
        yield folder
        return
    if globs[0] == "**":
        raise ConfigError(f"data has ** in {folder}, which is no dataset; write * for each level of folders")
    for name in sorted(glob.glob(f"{globs[0]}/", root_dir=path)):
        yield from _local_datasets(os.path.normpath(os.path.join(folder, name)), globs[1:])


def _joined(location: str, path: str) -> str:
    if not path:
        return location
    return below(location, path) if is_url(location) else f"{location.rstrip('/')}/{path}"
