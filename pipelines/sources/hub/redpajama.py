"""RedPajama-Data-1T. Its repository is a loading script, which `datasets` refuses, and lists of URLs."""

import dataclasses
import os

from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.formats.piece import Reading
from shardmill.pipelines.sources.hub.resolve import read_text
from shardmill.pipelines.sources.left_out import LeftOut
from shardmill.pipelines.sources.listing.search import Chosen, open_tree
from shardmill.pipelines.sources.listing.walk import walk
from shardmill.pipelines.sources.remote.download import Address
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.remote.file import RemoteFile
from shardmill.pipelines.sources.selection.rule import select_files
from shardmill.pipelines.sources.selection.wanted import ALL, TRAIN, Wanted, require_used
from shardmill.schemas.errors import SourceError
from shardmill.schemas.io.urls import below, is_url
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
    wanted: Wanted, revision: str | None, reading: Reading, fetching: Fetching
) -> tuple[list[Chosen], LeftOut]:
    """The subset's files by name, so that a copy gives the same dataset."""
    if (subset := wanted.config or "") not in _FILES:
        raise SourceError(f"RedPajama has no subset {subset!r}; choose from {', '.join(_FILES)}")
    if wanted.split not in (TRAIN, ALL):
        raise SourceError(
            f"RedPajama has no split {wanted.split!r}; hold documents out with --val-size instead"
        )
    copy = os.environ.get(_COPY, "").rstrip("/")
    way_out = f"set {_COPY} to a folder or URL that holds a copy, with its files under {subset}/"
    is_stored = bool(copy) and not is_url(copy)
    if is_stored:
        files = _stored_copy(f"{copy}/{subset}", subset, fetching, way_out)
    else:
        files = _listed_files(copy, subset, revision, fetching, way_out)
    by_name = {file.name.partition("/")[2]: file for file in sorted(files, key=lambda file: file.name)}
    place = f"{copy}/{subset}" if is_stored else f"redpajama/{subset}"
    wanted = dataclasses.replace(wanted, split=ALL, config=None, folder=f"/{subset}")
    sizes = {name: 1 if file.size is None else file.size for name, file in by_name.items()}
    selection = select_files(sizes, lambda path: b"", wanted, reading, place)
    require_used(wanted.filter_flags(), selection.used_flags)
    if is_stored and len(selection.files) < _FILES[subset] and not wanted.filter_flags():
        raise SourceError(
            f"{place} has {len(selection.files):,} of the subset's {_FILES[subset]:,} files, so the rest "
            "would be missing from the dataset. Complete the copy; or, to build what is there: --include '**'"
        )
    return [Chosen(by_name[name], None) for name in selection.files], selection.left_out


def _listed_files(
    copy: str, subset: str, revision: str | None, fetching: Fetching, way_out: str
) -> list[SourceFile]:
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
    return [
        RemoteFile(name, Address(below(copy, name) if copy else url, fetching, refused))
        for name, url in urls.items()
    ]


def _stored_copy(folder: str, subset: str, fetching: Fetching, way_out: str) -> list[SourceFile]:
    folder, tree = open_tree(folder, fetching)
    if not tree.is_folder(folder):
        raise SourceError(f"{folder} is not a folder; {way_out}")
    paths = (path for path in walk(tree, folder).files if not path.endswith("/"))
    return [tree.file(f"{subset}/{path}", f"{folder}/{path}") for path in paths]
