"""Find the files that paths, folders, globs and URLs stand for."""

import collections
import dataclasses
import glob
import os
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.formats.choose import advice_for, may_be_archive
from shardmill.pipelines.sources.formats.megatron import partner_of
from shardmill.pipelines.sources.formats.path_columns import Argument
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.left_out import LeftOut
from shardmill.pipelines.sources.listing.walk import Tree, walk
from shardmill.pipelines.sources.local_file import LocalTree
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.selection.kinds_of_file import without_suffixes
from shardmill.pipelines.sources.selection.rule import UnknownFormatError, select_files
from shardmill.pipelines.sources.selection.split_names import split_named, splits_by_name
from shardmill.pipelines.sources.selection.splits import refuse_mixed_splits
from shardmill.pipelines.sources.selection.wanted import ALL, TRAIN, Wanted, flag
from shardmill.schemas.errors import SourceError
from shardmill.schemas.io.urls import is_object_url, is_url, object_url, path_of, without_secrets


class Chosen(NamedTuple):
    file: SourceFile
    """Its name is its path below what the user gave."""
    inside: Wanted | None
    """What is wanted of its members, if it may be an archive."""
    argument: Argument = Argument()


class Search:
    """Collects files in the order given, and by name within a folder or glob."""

    def __init__(self, paths: Sequence[str], reading: Reading, wanted: Wanted, fetching: Fetching) -> None:
        self._reading, self._wanted, self._fetching = reading, wanted, fetching
        self._seen: set[str] = set()
        self._has_folder = False
        self.chosen: list[Chosen] = []
        self.left_out = LeftOut()
        self.notes: list[str] = []
        self.used_flags: set[str] = set()
        self.corpora: list[tuple[str, int]] = []
        """Each path that gave a file, and the number of the files before it."""
        if wanted.split == TRAIN:
            self._refuse_mixed_splits(paths)
        for path in paths:
            first = len(self.chosen)
            self._add(path)
            if len(self.chosen) > first:
                self.corpora.append((without_secrets(path) if "://" in path else path, first))
        if reading.pretokenized and not reading.token_dtype:
            self._add_partners()
        has_splits = self._has_folder or any(each.inside for each in self.chosen)
        if wanted.split not in (TRAIN, ALL) and not has_splits:
            raise SourceError(
                f"--split {wanted.split} chooses only inside a folder or an archive, and these files have no "
                "splits. Leave it out, and give just the files that you want to build"
            )

    def _add_partners(self) -> None:
        """Naming either of Megatron's two files is enough."""
        known, chosen = {each.file.location for each in self.chosen}, []
        for each in self.chosen:
            chosen.append(each)
            location, name = partner_of(each.file.location), partner_of(each.file.name)
            if location and location not in known and (file := find_file(location, self._fetching, name)):
                chosen.append(each._replace(file=file))
        self.chosen = chosen

    def _refuse_mixed_splits(self, paths: Sequence[str]) -> None:
        paths = [path for path in paths if os.path.isdir(path) or not self._excluding(path)]
        full = [_full_path(path).rstrip("/") for path in paths]
        start = os.path.commonprefix(full).rfind("/") + 1  # noqa: RUF071  # URLs are no paths.
        names = [path[start:] for path in full]
        is_titled = self._reading.text_unit == "file"
        titled = {name for name, path in zip(names, paths, strict=True) if is_titled and os.path.isfile(path)}
        refuse_mixed_splits(names, splits_by_name(names, TRAIN, titled.__contains__))

    def _excluding(self, location: str) -> list[str]:
        """The patterns of --exclude that match a file that the user has named."""
        folder, name = os.path.split(_full_path(location))
        wanted = dataclasses.replace(self._wanted, folder=folder)
        return [each for each in wanted.exclude if wanted.matching(each, [name])]

    def _add(self, path: str) -> None:
        if is_url(path):  # A build from local files does without the network's libraries.
            from shardmill.pipelines.sources.remote.download import Address
            from shardmill.pipelines.sources.remote.file import RemoteFile

            self._add_named(RemoteFile(os.path.basename(path_of(path)), Address(path, self._fetching)), path)
            return
        path, tree = open_tree(path, self._fetching)
        if tree.exists(path) and not tree.is_folder(path):  # A path that exists is never taken for a glob.
            self._add_named(tree.file(os.path.basename(path), path), tree.resolve(path))
            return
        pattern: list[str] = []
        root = path.rstrip("/") or path
        while root and not tree.is_folder(root):
            root, name = os.path.split(root)
            pattern.insert(0, name)
        if pattern and not (any(map(glob.has_magic, pattern)) and tree.is_folder(root or ".")):
            raise SourceError(f"{path} does not exist; give files, folders, globs or URLs, or a preset")
        self._add_below(tree, root or ".", pattern, path)

    def _add_named(self, file: SourceFile, identity: str) -> None:
        full, wanted = _full_path(file.location), self._wanted
        if patterns := self._excluding(file.location):
            self.used_flags.update(flag("exclude", each) for each in patterns)
            self.left_out.count("--exclude", [(file.location, file.size or 0)])
            return
        is_settled = wanted.split != TRAIN and split_named(file.name) == wanted.split
        inside = dataclasses.replace(wanted, split=ALL if is_settled else wanted.split, folder=full)
        corpus = min(without_suffixes(file.name), os.path.splitext(file.name)[0], key=len)
        argument = Argument(corpus, os.path.dirname(full), file.name)
        self._keep(Chosen(file, inside if may_be_archive(file.name) else None, argument), identity)

    def _add_below(self, tree: Tree, root: str, pattern: list[str], given: str) -> None:
        def locate(path: str) -> str:
            return os.path.join(root, path)

        found, reading = walk(tree, root, tuple(pattern)), self._reading
        wanted = dataclasses.replace(self._wanted, glob="/".join(pattern), folder=_full_path(root))
        try:
            selection = select_files(
                found.files, lambda path: tree.read(locate(path)), wanted, reading, root, found.beside
            )
        except UnknownFormatError as error:
            advice = advice_for(tree.file(error.path, locate(error.path)))
            raise SourceError(f"{error}\nTo read {error.path}: {advice}") from None
        selection.refuse_card_units(reading, root)
        if not (selection.files or selection.used_flags):
            raise selection.left_out.nothing_left(f"{given} {'matches' if pattern else 'has'}")
        self._has_folder = True
        self.left_out.add(selection.left_out)
        self.notes += selection.notes
        self.used_flags |= selection.used_flags
        argument = Argument(without_suffixes(os.path.basename(wanted.folder)), wanted.folder)
        for path in selection.files:
            file = tree.file(path, locate(path))
            self._keep(Chosen(file, selection.inside.get(path), argument), tree.resolve(locate(path)))

    def _keep(self, chosen: Chosen, identity: str) -> None:
        if identity in self._seen:
            self.left_out.count("named twice", [(chosen.file.location, chosen.file.size or 0)])
        else:
            self._seen.add(identity)
            self.chosen.append(chosen)


def find_file(location: str, fetching: Fetching, name: str | None = None) -> SourceFile | None:
    """None if there is none, or a server does not give it."""
    name = name or os.path.basename(without_secrets(location))
    if not is_url(location):
        location, tree = open_tree(location, fetching)
        return tree.file(name, location) if tree.exists(location) and not tree.is_folder(location) else None
    from shardmill.pipelines.sources.remote.download import Address
    from shardmill.pipelines.sources.remote.file import RemoteFile

    try:
        return RemoteFile(name, Address(location, dataclasses.replace(fetching, retries=1))).measured()
    except SourceError:
        return None


def open_tree(path: str, fetching: Fetching) -> tuple[str, Tree]:
    """With the path as the tree spells it."""
    if is_object_url(path):
        from shardmill.pipelines.sources.remote.objects import ObjectTree

        return object_url(path), ObjectTree(object_url(path), fetching)
    if "://" in path and not os.path.lexists(path):
        raise SourceError(
            f"cannot read {without_secrets(path)}: a URL must start with http://, https://, s3:// or gs://"
        )
    return os.path.expanduser(path), LocalTree()


def unique_names(files: Sequence[SourceFile]) -> tuple[list[str], list[str]]:
    """Their names in the dataset, and in its shuffle. Those that would be shared get folders in front.

    In the dataset, all files then get as many. In the shuffle only those that need them do.
    """
    names = shuffle_names = [file.name for file in files]
    while len(uses := collections.Counter(shuffle_names)) < len(files):
        pairs = zip(files, shuffle_names, strict=True)
        longer = [_with_folder(file, name) if uses[name] > 1 else name for file, name in pairs]
        if longer == shuffle_names:
            pair = [file.location for file, name in zip(files, longer, strict=True) if uses[name] > 1][:2]
            raise SourceError(f"{' and '.join(pair)} have the same path, so they cannot be told apart")
        shuffle_names = longer
    while len(set(names)) < len(files):
        names = list(map(_with_folder, files, names))
    return names, shuffle_names


def _with_folder(file: SourceFile, name: str) -> str:
    longer = "/".join(_full_path(file.location).split("/")[-name.count("/") - 2 :])
    return os.fsencode(longer).decode("utf-8", "backslashreplace")


def _full_path(location: str) -> str:
    if is_object_url(location):
        return location.partition(":/")[2]
    return path_of(location) if is_url(location) else os.path.abspath(os.path.expanduser(location))
