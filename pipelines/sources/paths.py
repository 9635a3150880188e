"""The sources that a user names by path or URL, and the demo."""

import dataclasses
import os
import sysconfig
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from shardmill.pipelines.sources.files import FileSource, measure, pieces_for
from shardmill.pipelines.sources.formats.lines import WholeText
from shardmill.pipelines.sources.formats.path_columns import Argument
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.listing.search import Search, unique_names
from shardmill.pipelines.sources.local_file import LocalFile
from shardmill.pipelines.sources.options import SourceOptions
from shardmill.schemas.signature import takes


@dataclass(frozen=True)
class _Arguments(SourceOptions):
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    text_column: str | Sequence[str] = "text"
    _: KW_ONLY
    split: str = "train"
    dataset_config: str | None = None


class LocalLineTextSource(FileSource):
    """Files, folders, globs and URLs, in the order given, and by name within each."""

    @takes(_Arguments)
    def __init__(self, given: _Arguments, /) -> None:
        reading, wanted = given.reading(given.text_column), given.wanted(given.split, given.dataset_config)
        paths = [given.paths] if isinstance(given.paths, str | os.PathLike) else given.paths
        search = Search([os.fspath(path) for path in paths], reading, wanted, given.fetching)
        unused_flags = [each for each in wanted.filter_flags() if each not in search.used_flags]
        pieces = measure(pieces_for(search.chosen, reading, unused_flags))
        if not pieces:
            raise search.left_out.nothing_left("the corpus has")
        names = zip(*unique_names([piece.file for piece in pieces]), strict=True)
        pieces = [
            piece if each[0] == piece.name else dataclasses.replace(piece, names=each)
            for piece, each in zip(pieces, names, strict=True)
        ]
        super().__init__(pieces, reading, search.notes)
        self.left_out, self.corpora = search.left_out, search.corpora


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
    return FileSource([WholeText(file, reading, argument=Argument("demo")) for file in files], reading)
