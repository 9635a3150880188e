"""A dataset on the Hugging Face Hub."""

from shardmill.pipelines.pool import run_apart
from shardmill.pipelines.sources.files import FileSource, format_of, piece_for
from shardmill.pipelines.sources.formats.delimited import SEPARATORS
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.remote.download import Address
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING, Fetching
from shardmill.pipelines.sources.remote.file import RemoteFile
from shardmill.pipelines.sources.remote.redpajama import redpajama_files
from shardmill.pipelines.sources.remote.resolve import HubFiles, list_files
from shardmill.pipelines.sources.remote.through_datasets import DatasetsPiece
from shardmill.schemas.presets import REDPAJAMA, THEPILE_PRESET, find_preset, resolve_preset

# `datasets` finds only the Pile's training files.
_UNLISTED_SPLITS = {
    (THEPILE_PRESET.dataset_name, "validation"): "val.jsonl.zst",
    (THEPILE_PRESET.dataset_name, "test"): "test.jsonl.zst",
}
_OUR_BUILDERS = ("json", "parquet", "arrow", "csv", "text")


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
        fetching: Fetching = DEFAULT_FETCHING,
    ) -> None:
        reading = Reading(text_column, text_unit, encoding)
        if preset := find_preset(dataset_name):
            dataset_config = dataset_config or resolve_preset(dataset_name).dataset_config
            dataset_name = preset.dataset_name
        if dataset_name == REDPAJAMA:
            files, notes = redpajama_files(dataset_config or "", dataset_split, revision, fetching)
            super().__init__([piece_for(file, reading) for file in files], reading, notes, REDPAJAMA)
            return
        names = dataset_name.split("/")
        repo = "/".join(names[:2])
        pattern = "/".join(names[2:]) or _UNLISTED_SPLITS.get((repo, dataset_split))
        listed = run_apart(list_files, repo, dataset_config, dataset_split, pattern, revision, fetching)
        self.revision = listed.commit
        notes = [f"From {repo} ({listed.config}, {dataset_split}) at commit {listed.commit}"]
        if unused := [path for path in listed.beside if format_of(path, "line")]:
            notes.append(
                f"Passed over {len(unused):,} (`datasets` puts them in no split), such as {unused[0]}"
            )
        super().__init__(
            _pieces(listed, reading, fetching), reading, notes, [repo, listed.commit, listed.config]
        )


def _pieces(listed: HubFiles, reading: Reading, fetching: Fetching) -> list[FilePiece]:
    # The Hub serves ranges. Where something on the way does not, reads are slower and still right.
    files = [
        RemoteFile(path, Address(url, fetching), size, honours_range=True, content_id=blob)
        for path, url, size, blob in listed.files
    ]
    options = listed.builder_options
    is_usual = listed.builder in _OUR_BUILDERS and options in ({}, *({"sep": each} for each in SEPARATORS))
    if is_usual and all(format_of(file.name, "line") for file in files):
        return [piece_for(file, reading) for file in files]
    return [
        DatasetsPiece(file, reading, builder=listed.builder, builder_options=listed.builder_options)
        for file in files
    ]
