"""A dataset on the Hugging Face Hub."""

import contextlib
import dataclasses
import itertools
import posixpath
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from glob import has_magic

from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources.archives.members import BrokenError, members_of
from shardmill.pipelines.sources.archives.piece import select_members
from shardmill.pipelines.sources.base import SourceFile
from shardmill.pipelines.sources.files import FileSource, HubDataset, pieces_for, side_by_side
from shardmill.pipelines.sources.formats.choose import is_zip, named_format
from shardmill.pipelines.sources.formats.delimited import SEPARATORS
from shardmill.pipelines.sources.formats.path_columns import Argument
from shardmill.pipelines.sources.formats.piece import FilePiece, Reading
from shardmill.pipelines.sources.hub.redpajama import redpajama_files
from shardmill.pipelines.sources.hub.resolve import HubFiles, ask_builder, list_files
from shardmill.pipelines.sources.hub.through_datasets import DatasetsPiece
from shardmill.pipelines.sources.listing.search import Chosen
from shardmill.pipelines.sources.options import SourceOptions
from shardmill.pipelines.sources.remote.download import Address
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.remote.file import RemoteFile
from shardmill.pipelines.sources.selection.kinds_of_file import IS_HIDDEN, without_suffixes
from shardmill.pipelines.sources.selection.wanted import Wanted
from shardmill.schemas.io.hub import split_repo
from shardmill.schemas.presets import REDPAJAMA, find_preset, resolve_preset
from shardmill.schemas.signature import takes

_WEBDATASET_SAMPLE = 50


@dataclass(frozen=True)
class _Arguments(SourceOptions):
    dataset_name: str
    dataset_config: str | None = None
    dataset_split: str = "train"
    text_column: str | Sequence[str] = "text"
    _: KW_ONLY
    revision: str | None = None


class HFStreamTextSource(FileSource):
    """One split of a Hub dataset, pinned to the commit that it has when this is made.

    `dataset_name` is a preset's name or a dataset's id, which a path or glob within it may follow.
    """

    @takes(_Arguments)
    def __init__(self, given: _Arguments, /) -> None:
        dataset_name, dataset_config, revision = given.dataset_name, given.dataset_config, given.revision
        reading, fetching = given.reading(given.text_column), given.fetching
        if preset := find_preset(dataset_name):
            dataset_config = dataset_config or resolve_preset(dataset_name).dataset_config
            dataset_name = preset.dataset_name
        repo, glob = split_repo(dataset_name)
        wanted = given.wanted(given.dataset_split, dataset_config, glob or "")
        if dataset_name == REDPAJAMA:
            chosen, self.left_out = redpajama_files(wanted, revision, reading, fetching)
            super().__init__(
                _of_corpus(pieces_for(chosen, reading), repo, dataset_config or ""), reading, (), REDPAJAMA
            )
            self.on_hub = HubDataset(REDPAJAMA, None)  # Its files lie elsewhere, where no commit pins them.
            return
        listed = run_in_subprocess(list_files, repo, revision, wanted, reading, fetching)
        self.revision, self.on_hub = listed.commit, HubDataset(repo, listed.commit, listed.licenses)
        self.left_out, config = listed.selection.left_out, listed.config.name if listed.config else "default"
        super().__init__(
            _of_corpus(_pieces(repo, listed, wanted, reading, fetching), repo, wanted.glob),
            reading,
            [f"From {repo} ({config}, {wanted.split}) at commit {listed.commit}", *listed.selection.notes],
            [repo, listed.commit, config],
        )


def _of_corpus(pieces: list[FilePiece], name: str, glob: str = "") -> list[FilePiece]:
    """`glob` is what follows the dataset's `name` in the argument."""
    inner = "/".join(itertools.takewhile(lambda each: not has_magic(each), glob.split("/")))
    corpus = without_suffixes(posixpath.basename(inner or name))
    is_file = any(piece.name == inner for piece in pieces)
    argument = Argument(corpus, inner=posixpath.dirname(inner) if is_file else inner)
    return [dataclasses.replace(piece, argument=argument) for piece in pieces]


def _pieces(
    repo: str, listed: HubFiles, wanted: Wanted, reading: Reading, fetching: Fetching
) -> list[FilePiece]:
    selection = listed.selection
    # The Hub serves ranges. Where something on the way does not, reads are slower and still right.
    files = [
        RemoteFile(path, Address(url, fetching), size, honours_range=True, content_id=blob)
        for path, url, size, blob in listed.files
    ]
    chosen = [Chosen(file, selection.inside.get(file.name)) for file in files]
    pieces = pieces_for(
        chosen, reading, [each for each in wanted.filter_flags() if each not in selection.used_flags]
    )
    if not pieces:
        raise selection.left_out.nothing_left(
            f"{repo}/{wanted.glob} matches" if wanted.glob else f"{repo} has"
        )
    is_for_datasets = _is_webdataset(files[0], reading) or _are_plain_zips(chosen, reading)
    if is_for_datasets or (listed.config and listed.config.options):
        config = listed.config and listed.config.name
        builder, options = run_in_subprocess(
            ask_builder, repo, listed.commit, config, files[0].name, fetching
        )
        if is_for_datasets or options not in ({}, *({"sep": each} for each in SEPARATORS)):
            return [DatasetsPiece(file, reading, builder=builder, builder_options=options) for file in files]
    return pieces


def _is_webdataset(file: SourceFile, reading: Reading) -> bool:
    """Whether the text's column is what follows the first dot in the names of a tar's members."""
    if not file.name.endswith(".tar") or reading.text_unit == "file":
        return False
    columns = {"__key__"}
    with contextlib.suppress(BrokenError):  # Reading reports it.
        for member in itertools.islice(members_of(file, lambda size: None), _WEBDATASET_SAMPLE):
            columns.add(posixpath.basename(member.name).partition(".")[2].casefold())
    return any(f"{reading.text_columns[0].casefold()}.".startswith(f"{column}.") for column in columns)


def _are_plain_zips(chosen: list[Chosen], reading: Reading) -> bool:
    """Whether all their members are read, in one format.

    `datasets` reads such zips, since its order and numbering are in the fingerprints of built datasets.
    """
    wanted = {file.name: inside for file, inside, _ in chosen if inside and is_zip(file.name)}
    if len(wanted) < len(chosen) or reading != Reading(reading.text_columns, encoding=reading.encoding):
        return False
    selections = side_by_side(
        lambda file: select_members(file, wanted[file.name], reading), [each.file for each in chosen]
    )
    formats = {named_format(path) for each in selections for path in each.files}
    is_whole = all(each.left_out.by_reason.keys() <= {IS_HIDDEN} for each in selections)
    return is_whole and len(formats) == 1 and None not in formats
