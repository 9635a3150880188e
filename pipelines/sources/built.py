"""Datasets that shardmill built, as a corpus: to be repacked, or merged."""

import dataclasses
import functools
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardmill.pipelines.sources.base import Listing, SourceFile
from shardmill.pipelines.sources.files import FileSource
from shardmill.pipelines.sources.formats.choose import may_be_archive, named_format
from shardmill.pipelines.sources.formats.path_columns import Argument
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.formats.shards import Shards, SplitOfDataset
from shardmill.pipelines.sources.listing.search import find_file, open_tree
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.selection.wanted import ALL, TRAIN
from shardmill.schemas.documents import stretches_of
from shardmill.schemas.errors import ConfigError, DatasetError, SourceError
from shardmill.schemas.files import StoredFile, moved
from shardmill.schemas.hashing import fingerprint_of
from shardmill.schemas.io.flaws import checksum_flaw
from shardmill.schemas.io.urls import absolute, below, climb, is_url, without_secrets
from shardmill.schemas.manifest import MANIFEST_FILE, SOURCES_FILE, Manifest, TokenizerIdentity
from shardmill.schemas.quantities import format_size, plural


@dataclass(frozen=True, repr=False)
class BuiltDataset:
    given: str
    manifest: Manifest
    fetching: Fetching

    @classmethod
    def at(cls, given: str, fetching: Fetching) -> "BuiltDataset | None":
        """None if that is anything else. A URL is asked only if it does not look like a file's."""
        name = posixpath.basename(without_secrets(given))
        is_file = "." in name if is_url(given) else named_format(name) or may_be_archive(name)
        if (is_file and "://" in given) or not find_file(_joined(given, MANIFEST_FILE), fetching):
            return None
        try:
            return cls(
                given,
                Manifest.open(functools.partial(_read, given, fetching), without_secrets(given)),
                fetching,
            )
        except DatasetError as error:
            # A corpus may have a manifest.json of its own.
            if find_file(_joined(given, SOURCES_FILE), fetching) or "is the partition" in str(error):
                raise
            return None

    @property
    def location(self) -> str:
        return without_secrets(self.given).rstrip("/")

    def tokenizer(self) -> tuple[TokenizerIdentity, list[bytes]]:
        """With the paths that its files have at the top of a dataset, and their content."""
        identity, way_up = self.manifest.tokenizer, self.manifest.at_top("")
        contents = [_read(self.given, self.fetching, file.path) for file in identity.files]
        for file, content in zip(identity.files, contents, strict=True):
            if flaw := checksum_flaw(file, content):
                raise DatasetError(f"{self.location}/{file.path} {flaw}; copy it again")
        files = [moved(file, file.path.removeprefix(way_up)) for file in identity.files]
        return identity.model_copy(update={"files": files}), contents

    def files(self, folder: str, entries: Sequence[StoredFile]) -> list[SourceFile]:
        """Of one split, which is in `folder`."""
        locations = [_joined(self.given, entry.path) for entry in entries]
        if is_url(self.given):
            from shardmill.pipelines.sources.remote.download import Address
            from shardmill.pipelines.sources.remote.file import RemoteFile

            return [
                RemoteFile(entry.path, Address(url, self.fetching), entry.size, content_id=entry.checksum)
                for entry, url in zip(entries, locations, strict=True)
            ]
        _, tree = open_tree(_joined(self.given, folder), self.fetching)
        for location in (each for each in locations if not tree.exists(each)):
            raise DatasetError(f"{location} is missing, but the manifest lists it; copy it again")
        return [tree.file(entry.path, location) for entry, location in zip(entries, locations, strict=True)]


class BuiltDatasets(FileSource):
    """Validation comes first, so that of a copy in both splits --dedup keeps the held-out one."""

    def __init__(self, datasets: Sequence[BuiltDataset], split: str) -> None:
        """With the `split` train, validation stays what it is. Any other is read as training data."""
        first, self.datasets = datasets[0], datasets
        for other in datasets:
            if other.manifest.tokenizer.fingerprint != first.manifest.tokenizer.fingerprint:
                raise ConfigError(
                    f"{first.location} and {other.location} cannot be merged, since their tokenizers differ: "
                    f"{first.manifest.tokenizer.name} and {other.manifest.tokenizer.name}"
                )
        paths = [absolute(each.given).rstrip("/") for each in datasets]
        top = len(posixpath.dirname(posixpath.commonprefix(paths))) + 1
        names = [
            path[top:] if len(set(map(posixpath.basename, paths))) < len(paths) else posixpath.basename(path)
            for path in paths
        ]
        pieces = [
            piece for each, name in zip(datasets, names, strict=True) for piece in _pieces(each, name, split)
        ]
        if not pieces:
            raise SourceError(f"{first.location} has no split {split!r}")
        seen: dict[str, Shards] = {}
        for piece in pieces:
            if (twin := seen.setdefault(piece.shards[piece.stretch.own[0]][1].checksum, piece)) is not piece:
                raise ConfigError(
                    f"{twin.split.location} and {piece.split.location} are the same, so their documents "
                    "would be stored twice; name it once"
                )
        pieces.sort(key=lambda piece: not piece.split.is_held_out)
        super().__init__(pieces, Reading())
        self.has_held_out = pieces[0].split.is_held_out
        self._identity = [[each.manifest.fingerprint for each in datasets], split]

    def source_fingerprint(self) -> str:
        return fingerprint_of(self._identity)

    def listing(self, only_start: bool = False) -> Listing:
        size = sum(piece.size for piece in self.files)
        notes = [f"Reading the documents of {plural(len(self.datasets), 'dataset')}, {format_size(size)}"]
        for each in self.datasets:
            if cut := each.manifest.counts.truncated_documents:
                notes.append(f"{each.location} has only the starts of {plural(cut, 'document')}")
        tasks = iter([(piece,) for piece in self.files])
        return Listing(tasks, size, self.source_fingerprint(), notes, most_tasks=len(self.files))


def _pieces(dataset: BuiltDataset, name: str, wanted: str) -> Iterator[Shards]:
    manifest = dataset.manifest
    for folder, split in manifest.all_splits().items():
        partition, split_name = posixpath.split(folder)
        if wanted not in (TRAIN, ALL, split_name):
            continue
        fingerprint = (manifest.partitions.get(partition) or manifest).fingerprint
        source = SplitOfDataset(
            f"{dataset.location}/{folder}",
            manifest.settings,
            manifest.dtype,
            fingerprint,
            posixpath.join(manifest.partition, partition).rstrip("/") or name,
            is_held_out=wanted == TRAIN != split_name,
        )
        entries = [moved(file, file.path.removeprefix(f"{partition}/")) for file in split.files]
        files = dataset.files(folder, split.files)
        for stretch in stretches_of(split, manifest.settings):
            yield Shards(
                dataclasses.replace(files[stretch.own[0]], name=folder),  # type: ignore[type-var]
                Reading(),
                names=(f"{name}/{folder}",) * 2,
                argument=Argument(posixpath.basename(name)),
                split=source,
                stretch=stretch,
                shards={number: (files[number], entries[number]) for number in stretch.near},
            )


def _joined(folder: str, path: str) -> str:
    if "://" not in folder:
        return os.path.join(os.path.expanduser(folder), path)
    folder, path = climb(folder, path)
    return below(folder, path) if is_url(folder) else f"{folder.rstrip('/')}/{path}"


def _read(folder: str, fetching: Fetching, path: str) -> bytes:
    if not (file := find_file(_joined(folder, path), fetching)):
        raise DatasetError(f"{without_secrets(_joined(folder, path))} does not exist")
    with file.open() as raw:
        return raw.readall()
