"""RedPajama-Data-1T. Its repository is a loading script, which `datasets` refuses, and lists of URLs."""

import os

from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.folders.search import Search
from shardmill.pipelines.sources.folders.split_names import ALL
from shardmill.pipelines.sources.folders.splits import Wanted
from shardmill.pipelines.sources.formats.choose import named_format
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.remote.download import Address
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.remote.file import RemoteFile
from shardmill.pipelines.sources.remote.resolve import read_text
from shardmill.schemas.errors import SourceError
from shardmill.schemas.io.urls import below, is_object_url, is_url
from shardmill.schemas.presets import REDPAJAMA

_COPY = "RED_PAJAMA_DATA_DIR"
_ROOT = "/v1.0.0/"
_FILES = {
    "arxiv": 100,
    "book": 1,
    "common_crawl": 859,
    "c4": 1024,
    "github": 98,
    "stackexchange": 1,
    "wikipedia": 1,
}


def redpajama_files(
    subset: str, split: str, revision: str | None, fetching: Fetching
) -> tuple[list[SourceFile], list[str]]:
    """The subset's files by name, so that a copy gives the same dataset, and notes for the user."""
    if subset not in _FILES:
        raise SourceError(f"RedPajama has no subset {subset!r}; choose from {', '.join(_FILES)}")
    if split != "train":
        raise SourceError(f"RedPajama has no split {split!r}; hold documents out with --val-size instead")
    copy = os.environ.get(_COPY, "").rstrip("/")
    way_out = f"set {_COPY} to a folder or URL that holds a copy, with its files under {subset}/"
    if copy and not is_url(copy):
        return _stored_copy(os.path.expanduser(copy), subset, fetching, way_out)
    if subset == "book":
        if not copy:
            raise SourceError(f"RedPajama's book subset has been withdrawn by its publisher; {way_out}")
        urls = {"book/book.jsonl": ""}
    else:
        lines = run_in_subprocess(read_text, REDPAJAMA, f"urls/{subset}.txt", revision, fetching)
        # One copy of a list also names files of other subsets.
        named = ((url.partition(_ROOT)[2], url) for url in lines.split())
        urls = {name: url for name, url in named if name.startswith(f"{subset}/")}
    if not urls:
        raise SourceError(f"urls/{subset}.txt in {REDPAJAMA} lists no file of that subset; {way_out}")
    refused = f"check {_COPY}" if copy else f"RedPajama's host turns some users away, so {way_out}"
    files: list[SourceFile] = [
        RemoteFile(name, Address(below(copy, name) if copy else url, fetching, refused))
        for name, url in sorted(urls.items())
    ]
    return files, []


def _stored_copy(
    copy: str, subset: str, fetching: Fetching, way_out: str
) -> tuple[list[SourceFile], list[str]]:
    folder, search = os.path.join(copy, subset), Search(Reading(), Wanted(ALL), fetching)
    if not is_object_url(folder) and not os.path.isdir(folder):
        raise SourceError(f"{folder} is not a folder; {way_out}")
    search.add(folder)
    files, notes = [file for file in search.files(f"{subset}/") if named_format(file.name)], search.notes()
    if len(files) != _FILES[subset]:
        notes.append(f"{folder} has {len(files):,} file(s), where the whole subset has {_FILES[subset]:,}")
    return sorted(files, key=lambda file: file.name), notes
