"""A dataset on the Hugging Face Hub."""

import posixpath

from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources.archives.peek import first_files
from shardmill.pipelines.sources.files import (
    FileSource,
    HubDataset,
    find_archives,
    piece_for,
    pieces_for,
    side_by_side,
)
from shardmill.pipelines.sources.folders.split_names import ALL, TRAIN, may_hold_other_split
from shardmill.pipelines.sources.formats.choose import (
    is_named_archive,
    is_zip,
    known_format,
    named_format,
)
from shardmill.pipelines.sources.formats.delimited import SEPARATORS
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.remote.download import Address
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING, Fetching
from shardmill.pipelines.sources.remote.file import RemoteFile
from shardmill.pipelines.sources.remote.redpajama import redpajama_files
from shardmill.pipelines.sources.remote.resolve import HubFiles, list_all_files, list_files
from shardmill.pipelines.sources.remote.through_datasets import DatasetsPiece
from shardmill.schemas.io.hub import split_repo
from shardmill.schemas.presets import REDPAJAMA, THEPILE_PRESET, find_preset, resolve_preset

# `datasets` finds only the Pile's training files.
_UNLISTED_SPLITS = {
    (THEPILE_PRESET.dataset_name, "validation"): "val.jsonl.zst",
    (THEPILE_PRESET.dataset_name, "test"): "test.jsonl.zst",
}
_OUR_BUILDERS = ("json", "parquet", "arrow", "csv", "text")
_WEBDATASET_SAMPLE = 50


class HFStreamTextSource(FileSource):
    """One split of a Hub dataset, pinned to the commit that it has when this is made.

    `dataset_name` is a preset's name or a dataset's id, which a path or glob within it may follow.
    """

    def __init__(
        self,
        dataset_name: str,
        dataset_config: str | None = None,
        dataset_split: str = "train",
        text_column: str = "text",
        *,
        revision: str | None = None,
        text_unit: str = "line",
        encoding: str = "utf-8",
        format: str | None = None,
        quoting: bool | None = None,
        fetching: Fetching = DEFAULT_FETCHING,
    ) -> None:
        reading = Reading(text_column, text_unit, encoding, known_format(format), quoting)
        if preset := find_preset(dataset_name):
            dataset_config = dataset_config or resolve_preset(dataset_name).dataset_config
            dataset_name = preset.dataset_name
        if dataset_name == REDPAJAMA:
            files, notes = redpajama_files(dataset_config or "", dataset_split, revision, fetching)
            super().__init__([piece_for(file, reading) for file in files], reading, notes, REDPAJAMA)
            self.on_hub = HubDataset(REDPAJAMA, None)  # Its files lie elsewhere, where no commit pins them.
            return
        repo, inner = split_repo(dataset_name)
        pattern = inner or _UNLISTED_SPLITS.get((repo, dataset_split))
        listed = run_in_subprocess(
            list_files, repo, dataset_config, dataset_split, pattern, revision, fetching, reading
        )
        self.revision, self.on_hub = listed.commit, HubDataset(repo, listed.commit, listed.licenses)
        notes = [f"From {repo} ({listed.config}, {dataset_split}) at commit {listed.commit}", *listed.notes]
        if unused := [path for path in listed.beside if named_format(path) or is_named_archive(path)]:
            notes.append(
                f"Passed over {len(unused):,} (`datasets` puts them in no split), such as {unused[0]}"
            )
        super().__init__(
            _pieces(listed, reading, dataset_split, fetching),
            reading,
            notes,
            [repo, listed.commit, listed.config],
        )


def whole_repository(name: str, revision: str | None, fetching: Fetching) -> FileSource:
    """The files of every configuration and split. A path or glob may follow the dataset's id."""
    reading = Reading()
    listed = run_in_subprocess(list_all_files, *split_repo(name), revision, fetching, reading)
    return FileSource(_pieces(listed, reading, ALL, fetching), reading)


def _pieces(listed: HubFiles, reading: Reading, split: str, fetching: Fetching) -> list[FilePiece]:
    # The Hub serves ranges. Where something on the way does not, reads are slower and still right.
    files = [
        RemoteFile(path, Address(url, fetching), size, honours_range=True, content_id=blob)
        for path, url, size, blob in listed.files
    ]
    archives = find_archives(files, reading, {})
    if _is_for_datasets(listed, files, archives, reading, split):
        return [
            DatasetsPiece(file, reading, builder=listed.builder, builder_options=listed.builder_options)
            for file in files
        ]
    # `datasets` calls any archive train that nothing else claims, whatever splits it holds.
    of_split = {file.location for file in files if split != TRAIN}
    return pieces_for(files, archives, reading, split, of_split)


def _is_for_datasets(
    listed: HubFiles, files: list[RemoteFile], archives: set[str], reading: Reading, split: str
) -> bool:
    """Whether the files are streamed through `datasets`, and not by our own readers."""
    if not listed.builder:
        return False
    if listed.builder_options not in ({}, *({"sep": each} for each in SEPARATORS)):
        return True
    if listed.builder == "webdataset":
        # A WebDataset's columns are what follows the first dot in its members' names.
        names = (
            posixpath.basename(path) for path, _ in first_files(files[0], reading, _WEBDATASET_SAMPLE).files
        )
        columns = {"__key__", *(name.partition(".")[2].casefold() for name in names)}
        return any(f"{reading.column.casefold()}.".startswith(f"{column}.") for column in columns)
    if listed.builder not in _OUR_BUILDERS:
        return not reading.format
    others = [file for file in files if not named_format(file.name)]
    if not others or reading.format:
        return False
    if not all(file.name in archives for file in others):
        return True
    # `datasets` reads a zip too, with its own order and numbering, which built datasets' fingerprints hold.
    # It knows no splits inside one, though, and no whole file as a document.
    zips = [file for file in others if is_zip(file.name)]
    if len(zips) < len(others) or reading.text_unit == "file" or reading.quoting is not None:
        return False
    inside = side_by_side(lambda file: first_files(file, reading).files, zips)
    return split != TRAIN or not may_hold_other_split([path for each in inside for path, _ in each])
