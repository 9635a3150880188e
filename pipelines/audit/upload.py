"""Publish a dataset on the Hub: check first, send what is missing, and commit the manifest last."""

import collections
import functools
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.dropped import holds_benchmark_text
from shardmill.pipelines.audit.hub_repository import HubFile, HubRepository
from shardmill.pipelines.audit.verify import scan_dataset
from shardmill.pipelines.output.card import Origin, fingerprint_in, is_ours, make_card, with_file_list
from shardmill.schemas.errors import DatasetError, UploadError
from shardmill.schemas.io.urls import without_secrets
from shardmill.schemas.manifest import CARD_FILE, EXAMPLES_FILE, MANIFEST_FILE, Manifest
from shardmill.schemas.quantities import format_size, plural

# The Hub's limit. Its limit on a file's size cannot be reached.
MAX_FILES_PER_FOLDER = 10_000
FILES_PER_COMMIT = 100
_BYTES_IN_MEMORY = 2**29
_VERIFYING_THREADS = 8
# It lists the files of a replaced dataset until they are gone, so that an interrupted upload can go on.
_JOURNAL_FILE = ".shardmill-to-delete.txt"
# Cards of earlier releases could have a benchmark's whole URL.
_BENCHMARK_URL = re.compile(r"--decontaminate '?(https?://\S+)", re.IGNORECASE)


class _File(NamedTuple):
    path: str
    size: int
    read: Callable[[], bytes]

    @classmethod
    def of(cls, path: str, data: bytes) -> "_File":
        return cls(path, len(data), lambda: data)

    def is_in(self, present: dict[str, HubFile]) -> bool:
        there = present.get(self.path)
        return there is not None and there.size == self.size and there.holds(self.read())


def upload_dataset(
    dataset: Dataset,
    name: str,
    public: bool,
    overwrite: bool,
    tell: Callable[[str], None],
    allow_benchmark_text: bool = False,
) -> dict[str, Any]:
    """Only the manifest, the files that it lists and the card are sent. `tell` gets the progress."""
    repository = HubRepository(name, tell)
    if partition := dataset.manifest.partition:
        raise UploadError(
            f"{dataset.location} is the partition {partition} of a dataset, whose tokenizer and manifest it "
            "shares; upload the whole"
        )
    _require_within_limits(dataset.manifest)
    if not allow_benchmark_text and holds_benchmark_text(dataset):
        raise UploadError(
            f"{dataset.location}/{EXAMPLES_FILE} quotes the benchmarks, perhaps with answers that the corpus "
            "never had, so nothing was uploaded. Build the dataset again with --overwrite, which leaves that "
            "text out, or pass --allow-benchmark-text to send it"
        )
    card = _card_of(dataset, tell)
    tell(f"Verifying {dataset.location}")
    if problems := scan_dataset(dataset, _VERIFYING_THREADS, np.empty(0, np.uint64)).problems:
        raise DatasetError(
            f"{problems[0].message}\nNothing was uploaded; `shardmill verify` lists all problems"
        )
    *files, manifest = everything = _files_of(dataset, card)

    is_public = repository.create(public)
    if is_public and not public:
        raise UploadError(
            f"{name} exists and is public; pass --public to publish the dataset there, or choose another name"
        )
    commit, present = repository.latest()
    missing = [file for file in everything if not file.is_in(present)]
    stale = _earlier_files(repository, commit, present) - {file.path for file in everything}
    replaced = present.keys() & {file.path for file in missing}
    if (stale or replaced) and not overwrite:
        raise UploadError(
            f"{name} holds {plural(len(stale | replaced), 'file')} that this dataset would replace, such as "
            f"{min(stale | replaced)}; pass --overwrite, or choose another name"
        )
    if stale or replaced - {CARD_FILE}:
        _remove_earlier(repository, MANIFEST_FILE in present, stale)
        missing = list(dict.fromkeys([*missing, manifest]))
    if missing:
        _send(repository, [file for file in missing if file is not manifest], tell)
        commit = _require_all(repository, files)
    if manifest in missing:
        additions = repository.send([(MANIFEST_FILE, manifest.read())])
        repository.commit("Add the manifest, which completes the dataset", additions, parent=commit)
        commit = _require_all(repository, everything)
    if public and not is_public:  # Only now, so that a refusal exposes nothing.
        repository.make_public()
    return {
        "url": f"hf://datasets/{name}",
        "commit": commit,
        "public": public,
        "files": len(everything),
        "uploaded_files": len(missing),
        "uploaded_bytes": sum(file.size for file in missing),
    }


def _require_within_limits(manifest: Manifest) -> None:
    folders = collections.Counter(posixpath.dirname(file.path) for file in manifest.files())
    [(folder, count)] = folders.most_common(1)
    if count > MAX_FILES_PER_FOLDER:
        raise UploadError(
            f"{folder}/ has {count:,} files, and the Hub takes {MAX_FILES_PER_FOLDER:,} in a folder, so "
            "nothing was uploaded. Build it again with --num-shards 8192, which takes its tokens from the "
            "cache; if the shards would then pass 2 GiB, split the corpus into several datasets"
        )


def _card_of(dataset: Dataset, tell: Callable[[str], None]) -> bytes:
    """Only a card of ours is sent, since any other README.md may be private."""
    location, manifest = f"{dataset.location}/{CARD_FILE}", dataset.manifest
    try:
        card = dataset.read_unlisted(CARD_FILE)
    except DatasetError:
        card = b""
    if not is_ours(card):
        tell(f"There is no card of shardmill's at {location}, so the Hub gets a new one")
        return make_card(manifest, Origin())
    remedy = "or move the file away, and the Hub gets a new card. Nothing was uploaded"
    if (described := fingerprint_in(card)) not in (None, manifest.fingerprint):
        raise UploadError(
            f"{location} describes an earlier dataset, {described}, so its counts, source and licence may be "
            f"wrong. Update them, and its fingerprint to {manifest.fingerprint}; {remedy}"
        )
    for url in _BENCHMARK_URL.findall(card.decode(errors="replace")):
        if without_secrets(url) != url:
            raise UploadError(
                f"{location} has the password or query of {without_secrets(url)}, which may be a secret. "
                f"Remove that from it; {remedy}"
            )
    return with_file_list(card, manifest)


def _earlier_files(repository: HubRepository, commit: str, present: dict[str, HubFile]) -> set[str]:
    """The files that the repository's manifest lists, or listed before an interrupted upload removed it."""
    paths: set[str] = set()
    if MANIFEST_FILE in present:
        try:
            old = Manifest.parse(repository.read(MANIFEST_FILE, commit), f"{repository.name}/{MANIFEST_FILE}")
        except DatasetError as error:
            raise UploadError(
                f"{error}\nIt will not be replaced; remove it, or choose another name"
            ) from None
        paths |= {file.path for file in old.files()}
    if _JOURNAL_FILE in present:
        paths |= {_JOURNAL_FILE, *repository.read(_JOURNAL_FILE, commit).decode().split("\n")}
    return paths & present.keys()


def _remove_earlier(repository: HubRepository, has_manifest: bool, stale: set[str]) -> None:
    """The manifest goes first, so that nobody loads half a dataset."""
    paths = sorted(stale - {_JOURNAL_FILE})
    if has_manifest:
        journal = repository.send([(_JOURNAL_FILE, "\n".join(paths).encode())]) if stale else []
        repository.delete("Remove the earlier dataset's manifest", [MANIFEST_FILE], journal)
    if stale:
        for group in _in_commits([*paths, _JOURNAL_FILE]):
            repository.delete("Remove the earlier dataset's files", group)


def _files_of(dataset: Dataset, card: bytes) -> list[_File]:
    """The card and the manifest come last."""

    def read(file: Any) -> bytes:
        return bytes(dataset.read(file).to_pybytes())

    listed = [_File(file.path, file.size, functools.partial(read, file)) for file in dataset.manifest.files()]
    manifest = dataset.read_unlisted(MANIFEST_FILE)
    if Manifest.parse(manifest, MANIFEST_FILE) != dataset.manifest:
        raise DatasetError(f"{dataset.location} was built again meanwhile; run the command again")
    return [*listed, _File.of(CARD_FILE, card), _File.of(MANIFEST_FILE, manifest)]


def _in_commits(items: list[Any]) -> list[list[Any]]:
    return [items[at : at + FILES_PER_COMMIT] for at in range(0, len(items), FILES_PER_COMMIT)]


def _fitting_memory(files: list[_File]) -> Iterator[list[_File]]:
    count = max(1, _BYTES_IN_MEMORY // max(1, *(file.size for file in files)))
    return (files[at : at + count] for at in range(0, len(files), count))


def _send(repository: HubRepository, files: list[_File], tell: Callable[[str], None]) -> None:
    sent, total = 0, sum(file.size for file in files)
    for group in _in_commits(files):
        additions = []
        for some in _fitting_memory(group):
            additions += repository.send((file.path, file.read()) for file in some)
            sent += sum(file.size for file in some)
            tell(f"Uploading: {format_size(sent)} of {format_size(total)}")
        repository.commit(f"Add {plural(len(group), 'file')}, from {group[0].path} on", additions)


def _require_all(repository: HubRepository, files: list[_File]) -> str:
    """The latest commit. huggingface_hub silently leaves out what the repository's .gitignore names."""
    commit, present = repository.latest()
    for file in files:
        if file.path not in present or present[file.path].size != file.size:
            raise UploadError(
                f"{file.path} was sent, but {repository.name} lacks it, so the dataset is not complete; "
                "if the repository has a .gitignore, remove it, and run the command again"
            )
    return commit
