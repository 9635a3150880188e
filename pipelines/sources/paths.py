"""The sources that a user names by path or URL, and the demo."""

import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from shardmill.pipelines.sources.files import FileSource, find_archives, measure, piece_for, pieces_for
from shardmill.pipelines.sources.folders.search import Search
from shardmill.pipelines.sources.folders.split_names import ALL, TRAIN
from shardmill.pipelines.sources.folders.splits import Wanted
from shardmill.pipelines.sources.formats.choose import known_format
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.local_file import LocalFile
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING, Fetching
from shardmill.schemas.errors import ConfigError, SourceError


class LocalLineTextSource(FileSource):
    """Files, folders, globs and URLs, in the order given, and by name within each."""

    def __init__(
        self,
        paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        text_column: str = "text",
        *,
        text_unit: str = "line",
        encoding: str = "utf-8",
        split: str = "train",
        dataset_config: str | None = None,
        format: str | None = None,
        quoting: bool | None = None,
        fetching: Fetching = DEFAULT_FETCHING,
    ) -> None:
        reading = Reading(text_column, text_unit, encoding, known_format(format), quoting)
        search = Search(reading, Wanted(split, dataset_config), fetching)
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            search.add(os.fspath(path))
        files = search.files()
        archives = find_archives(files, reading, search.is_archive)
        if dataset_config and not search.has_config:
            raise ConfigError(
                "--dataset-config is for Hub datasets, and for folders whose card lists configurations; "
                "leave it out"
            )
        if split not in (TRAIN, ALL) and not (search.has_split or archives):
            raise SourceError(
                f"--split {split} finds nothing, because these files have no splits. It chooses only inside "
                "a folder or an archive. Leave it out, and give just the files that you want to build"
            )
        pieces = pieces_for(files, archives, reading, split, search.of_split)
        super().__init__(measure(pieces), reading, search.notes())


def demo_source() -> FileSource:
    """The source files of Python's standard library. Its tests hold broken encodings on purpose."""
    root, reading = Path(sysconfig.get_path("stdlib")), Reading(text_unit="file")
    files = []
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"site-packages", "dist-packages", "test", "tests", "idle_test"})
        paths = [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
        files += [
            LocalFile.at(path.relative_to(root).as_posix(), str(path)) for path in paths if path.is_file()
        ]
    return FileSource([piece_for(file, reading) for file in files], reading)
