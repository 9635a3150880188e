"""A built dataset's files, local or remote, each checked as it is read."""

import functools
import json
import posixpath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.loader import Folder
from shardmill.schemas.errors import DatasetError, MissingSplitError
from shardmill.schemas.files import ShardFile, StoredFile
from shardmill.schemas.io.flaws import checksum_flaw, size_flaw
from shardmill.schemas.manifest import BUILD_FILE, MANIFEST_FILE, seal_of
from shardmill.schemas.shard import Shard, array_view
from shardmill.schemas.splits import Split
from shardmill.schemas.vocabulary import token_ids

_MAX_UNLISTED_BYTES = 2**30


class SourceIndex(NamedTuple):
    """sources.arrow."""

    files: list[str]
    first_doc_ids: NDArray[np.uint64]
    records: NDArray[np.uint64]
    seal: str | None

    def locate(self, doc_id: int) -> tuple[str, int]:
        """A document's file, and its record there, from 1."""
        at = int(self.first_doc_ids.searchsorted(np.uint64(doc_id), "right")) - 1
        return self.files[at], doc_id - int(self.first_doc_ids[at]) + 1


class Dataset:
    def __init__(self, folder: Folder) -> None:
        self._folder, self.location, self.manifest = folder, folder.location, folder.manifest
        self._last: tuple[ShardFile, Shard] | None = None

    def split(self, name: str) -> Split:
        """A partition's is named by its folder, such as `web/train`."""
        return self.all_splits.get(name) or self.manifest.split(name, self.location)

    @functools.cached_property
    def all_splits(self) -> dict[str, Split]:
        return self.manifest.all_splits()

    def splits_named(self, name: str) -> dict[str, Split]:
        """That split of every partition that has it, by their folders."""
        found = {
            folder: each for folder, each in self.all_splits.items() if posixpath.basename(folder) == name
        }
        if not found:
            names = sorted(set(map(posixpath.basename, self.all_splits)))
            raise MissingSplitError(f"{self.location} has no split {name!r}; it has {', '.join(names)}")
        return found

    def read(self, file: StoredFile) -> pa.Buffer:
        data, location = self._folder.read(file.path, file.size), f"{self.location}/{file.path}"
        if flaw := size_flaw(file, data.size):
            raise DatasetError(f"{location} {flaw}; copy it again")
        if flaw := checksum_flaw(file, data):
            raise DatasetError(f"{location} {flaw}{_true_name(data, file)}; copy it again")
        return data

    def read_unlisted(self, path: str) -> bytes:
        """A file that has no checksum: the manifest, build.json or the card."""
        return bytes(self._folder.read(path, _MAX_UNLISTED_BYTES).to_pybytes())

    def shard(self, file: ShardFile) -> Shard:
        schema = self.manifest.shard_schema(file.path)
        return Shard(self.read(file), f"{self.location}/{file.path}", file, schema)

    def row(self, split: str, index: int) -> tuple[ShardFile, Shard, int]:
        """The file that holds a row, that file opened, and the row's place in it. Ask in order."""
        layout = self.split(split)
        if not 0 <= index < layout.rows:
            raise DatasetError(f"there is no row {index:,}; those of {split} are 0 to {layout.rows - 1:,}")
        number, place = layout.find_row(index)
        if not self._last or self._last[0] is not layout.files[number]:
            self._last = layout.files[number], self.shard(layout.files[number])
        return *self._last, place

    def stray_shards(self) -> list[str]:
        """Such as an earlier build's, under a copy of this one. Only a local folder is searched."""
        found = {
            f"{folder}/{path.name}"
            for folder in self.all_splits
            for path in Path(self.location, folder).glob("*.arrow")
        }
        return sorted(found - {file.path for file in self.manifest.files()})

    @functools.cached_property
    def sources(self) -> SourceIndex:
        batch = pa.ipc.open_stream(self.read(self.manifest.source.index)).read_next_batch()
        seal = (batch.schema.metadata or {}).get(b"seal")
        files, *numbers = batch.columns
        first_doc_ids, records = map(array_view, numbers)
        return SourceIndex(files.to_pylist(), first_doc_ids, records, seal and seal.decode())

    @functools.cached_property
    def marker_tokens(self) -> tuple[str | None, str | None]:
        """How BOS and EOS are spelt."""
        identity = self.manifest.tokenizer
        ids = token_ids(json.loads(self.read(identity.definition()).to_pybytes()))
        tokens: dict[int | None, str] = {id_: token for token, id_ in ids.items()}
        return tokens.get(identity.bos_id), tokens.get(identity.eos_id)

    def has_its_seal(self) -> bool:
        """Whether the manifest is the one that the build wrote, as far as sources.arrow tells."""
        return self.sources.seal in (None, seal_of(self.read_unlisted(self.manifest.at_top(MANIFEST_FILE))))

    def build_info(self) -> dict[str, Any]:
        """build.json, or nothing. A dataset is whole without it."""
        try:
            return dict(json.loads(self.read_unlisted(self.manifest.at_top(BUILD_FILE))))
        except (DatasetError, ValueError, TypeError):
            return {}


def _true_name(data: pa.Buffer, file: StoredFile) -> str:
    try:
        written_as = pa.ipc.open_stream(data).schema.metadata[b"path"].decode()
    except (pa.ArrowException, OSError, LookupError, TypeError, UnicodeError):
        return ""
    return "" if file.path.endswith(written_as) else f": it was written as {written_as!r}"
