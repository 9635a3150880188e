"""The sources that a user names by path or URL, and the demo."""

import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from shardmill.pipelines.sources.files import FileSource, measure, piece_for
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.local_file import LocalFile
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING, Fetching
from shardmill.pipelines.sources.search import Search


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
        fetching: Fetching = DEFAULT_FETCHING,
    ) -> None:
        search = Search(text_unit, split, fetching)
        for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
            search.add(os.fspath(path))
        reading = Reading(text_column, text_unit, encoding)
        super().__init__(
            measure([piece_for(file, reading) for file in search.files()]), reading, search.notes()
        )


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
