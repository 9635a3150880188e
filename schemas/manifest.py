"""manifest.json: what a dataset holds. docs/format.md describes it for other readers."""

import functools
import json
import os
import posixpath
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from shardmill.schemas.columns import PARTITIONED_VERSION, shard_schema
from shardmill.schemas.errors import DatasetError, MissingSplitError, explain
from shardmill.schemas.files import Checksum, InsidePath, StoredFile, moved
from shardmill.schemas.quantities import plural
from shardmill.schemas.settings import Settings
from shardmill.schemas.splits import Partition, Split, fingerprint_of_partition

FORMAT_VERSION = 3
"""The newest that can be read."""
MANIFEST_FILE = "manifest.json"
CARD_FILE = "README.md"
BUILD_FILE = "build.json"
SOURCES_FILE = "sources.arrow"
TOKENIZER_FOLDER = "tokenizer"
DROPPED_FOLDER = "dropped"
DEDUP_FOLDER = "dedup"
EXAMPLES_FILE = f"{DROPPED_FOLDER}/examples.json"
OTHER_PARTITIONS = "other_partitions"
"""In a partition's `counts.skipped`: the documents that are stored, but elsewhere."""
ELEMENTS = "pcollection"
"""The source's kind, and the name of its one file, in a dataset that `WriteShards` built."""


class SourceIdentity(BaseModel):
    kind: str
    fingerprint: str
    files: NonNegativeInt
    empty_files: NonNegativeInt
    index: StoredFile


class TokenizerIdentity(BaseModel):
    name: str
    fingerprint: str
    vocab_size: PositiveInt
    """One more than the largest id, added tokens included."""
    bos_id: int | None
    eos_id: int | None
    """That of `settings.eos_token`, if there is one."""
    pad_id: int
    files: list[StoredFile]

    @property
    def dtype(self) -> Literal["uint16", "uint32"]:
        return "uint16" if self.vocab_size <= 2**16 else "uint32"

    def definition(self) -> StoredFile:
        """The entry of tokenizer.json."""
        for file in self.files:
            if file.path.endswith(f"{TOKENIZER_FOLDER}/tokenizer.json"):
                return file
        raise DatasetError("the manifest lists no tokenizer.json, so it is damaged; copy it again")


class Counts(BaseModel):
    """`records` is `documents` plus everything in `skipped`."""

    records: PositiveInt
    documents: PositiveInt
    tokens: PositiveInt
    skipped: dict[str, int]
    repaired: NonNegativeInt
    """Stored documents in which U+FFFD stands for a lone surrogate."""
    with_special_tokens: NonNegativeInt = 0
    """Stored documents in which the spelling of a special token became that token, though read as text."""
    truncated_documents: NonNegativeInt = 0
    truncated_tokens: NonNegativeInt = 0
    """What `pad` or `too_long` left out. They are not among `tokens`."""


class BadRecord(BaseModel):
    file: str
    record: PositiveInt
    """Its line or row, from 1."""
    reason: str


class RecipeStep(BaseModel):
    step: str
    """The name of its setting, such as `where`."""
    value: str
    """As given to the step's flag, but without folders."""
    fingerprint: str | None = None
    """Of a transform's code, or of a benchmark's strings."""


def counts_of(partitions: Collection[Partition]) -> dict[str, int]:
    """The fields of `Counts` that describe stored documents."""
    splits = [split for each in partitions for split in each.splits.values()]
    own = Partition.model_fields.keys() & Counts.model_fields.keys()
    counts = {name: sum(getattr(each, name) for each in partitions) for name in own}
    return counts | {name: sum(getattr(each, name) for each in splits) for name in ("documents", "tokens")}


class Pointer(BaseModel):
    """The manifest.json of a partition, or of a folder of them. The one at the top has the rest."""

    format_version: int = PARTITIONED_VERSION
    partition: InsidePath


class DedupIndex(BaseModel):
    """What --dedup-against needs of the documents that --dedup kept."""

    version: PositiveInt
    records_per_file: PositiveInt
    files: list[StoredFile]


class Manifest(BaseModel):
    format_version: int = Field(ge=1, le=FORMAT_VERSION)
    fingerprint: str
    dtype: Literal["uint16", "uint32"]
    settings: Settings
    source: SourceIdentity
    tokenizer: TokenizerIdentity
    counts: Counts
    bad_records: list[BadRecord] = []
    """The first of those that `on_error="skip"` passed over."""
    recipe: list[RecipeStep] = []
    """The steps that the records passed, in order. `settings` has the limits, `dedup` and validation."""
    dropped: list[StoredFile] = []
    """The lists of duplicate and contaminated records, in order, and then examples of them."""
    stop_ids: list[NonNegativeInt] | None = None
    """Of conversations, the tokens that end an answer. A model that is trained on them must stop there."""
    dedup_index: DedupIndex | None = None
    splits: dict[str, Split]
    """Empty if there are partitions."""
    partitions: dict[InsidePath, Partition] = {}
    pointers: list[StoredFile] = []
    """The small files in the partitions' folders."""
    partition: str = Field(default="", exclude=True)
    """In the manifest of a partition, or of a folder of them: its name in the whole dataset."""

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Manifest":
        """The manifest of the dataset in `folder`."""

        def read(path: str) -> bytes:
            try:
                return Path(folder, path).read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                raise _missing(Path(folder), path) from None

        return cls.open(read, str(Path(folder)))

    @classmethod
    def open(cls, read: Callable[[str], bytes], location: str) -> "Manifest":
        """That of the folder at `location`. `read` is given paths from there, which may lead up."""
        found = _parse(read(MANIFEST_FILE), f"{location}/{MANIFEST_FILE}")
        if isinstance(found, Manifest):
            return found
        name, path = found.partition, _way_up(found.partition) + MANIFEST_FILE
        try:
            whole = cls.parse(read(path), f"{location}/{path}")
        except DatasetError as error:
            raise DatasetError(
                f"{location} is the partition {name} of a dataset, and needs the files at its top: {error}. "
                "To copy a partition, copy the whole dataset less the other partitions' folders"
            ) from None
        return whole.within([name], location)[0]

    @classmethod
    def parse(cls, data: bytes, path: str) -> "Manifest":
        """That of a whole dataset. `path` is where `data` came from, for messages."""
        if isinstance(found := _parse(data, path), Pointer):
            raise DatasetError(f"{path} belongs to the partition {found.partition} of a larger dataset")
        return found

    def within(self, names: Sequence[str], location: str) -> list["Manifest"]:
        """The manifest of each of these partitions, or folders of them. `location` is for messages."""
        shared = functools.cache(self._shared_files)
        return [self._folder(name, location, shared(_way_up(name))) for name in names]

    def _folder(self, name: str, location: str, shared_files: dict[str, Any]) -> "Manifest":
        start, own = f"{name}/", self.partitions.get(name)
        below = {
            key.removeprefix(start): each.seen_from(start)
            for key, each in ({} if own else self.partitions).items()
            if key.startswith(start)
        }
        if not (own or below):
            raise DatasetError(f"the dataset above {location} has no partition {name}; copy it again")
        counts = self.counts.model_copy(update=counts_of([own] if own else below.values()))
        if others := self.counts.documents - counts.documents + counts.skipped.get(OTHER_PARTITIONS, 0):
            counts.skipped = counts.skipped | {OTHER_PARTITIONS: others}
        pointers = [each for each in self.pointers if each.path.startswith(start)]
        changes = {
            "partition": posixpath.join(self.partition, name),
            "fingerprint": own.fingerprint if own else fingerprint_of_partition(self.fingerprint, name),
            "counts": counts,
            "splits": own.seen_from(start).splits if own else {},
            "partitions": below,
            "pointers": [moved(file, file.path.removeprefix(start)) for file in pointers],
        }
        return self.model_copy(update=changes | shared_files)

    def _shared_files(self, way_up: str) -> dict[str, Any]:
        """The fields that list them, as seen from a folder below."""

        def seen(files: list[StoredFile]) -> list[StoredFile]:
            return [moved(file, way_up + file.path) for file in files]

        index = self.dedup_index
        return {
            "source": self.source.model_copy(update={"index": seen([self.source.index])[0]}),
            "tokenizer": self.tokenizer.model_copy(update={"files": seen(self.tokenizer.files)}),
            "dropped": seen(self.dropped),
            "dedup_index": index and index.model_copy(update={"files": seen(index.files)}),
        }

    def at_top(self, path: str) -> str:
        """The path from here to a file that all partitions share."""
        return _way_up(self.partition) + path

    def shard_schema(self, path: str) -> pa.Schema:
        name, fingerprint = posixpath.dirname(posixpath.dirname(path)), self.fingerprint
        if name in self.partitions:
            path, fingerprint = path.removeprefix(f"{name}/"), self.partitions[name].fingerprint
        return shard_schema(self.settings, self.dtype, fingerprint, path)

    def split(self, name: str, location: str) -> Split:
        if self.partitions:
            raise DatasetError(
                f"{location} has {plural(len(self.partitions), 'partition')}; name one, such as "
                f"{location}/{next(iter(self.partitions))}. `shardmill inspect` lists them"
            )
        if name not in self.splits:
            raise MissingSplitError(f"{location} has no split {name!r}; it has {', '.join(self.splits)}")
        return self.splits[name]

    def all_splits(self) -> dict[str, Split]:
        """Those of every partition too, by their folders."""
        return self.splits | {
            f"{name}/{split_name}": split
            for name, partition in self.partitions.items()
            for split_name, split in partition.splits.items()
        }

    def recipe_flags(self) -> list[str]:
        """The flags that cleaned the corpus, in the order in which they acted."""
        flags = [f"--{each.step.replace('_', '-')} {shlex.quote(each.value)}" for each in self.recipe]
        return flags if self.settings.dedup == "none" else [*flags, f"--dedup {self.settings.dedup}"]

    def files(self) -> list[StoredFile]:
        """Every file of the dataset, but for the manifest and build.json."""
        shards = [file for split in self.all_splits().values() for file in split.files]
        index = self.dedup_index.files if self.dedup_index else []
        return [*shards, self.source.index, *self.tokenizer.files, *self.dropped, *index, *self.pointers]


def _way_up(partition: str) -> str:
    return "../" * len(partition.split("/")) if partition else ""


def _missing(folder: Path, path: str) -> DatasetError:
    problem = f"{folder / path} does not exist"
    if path != MANIFEST_FILE:
        return DatasetError(problem)
    above = next((each for each in folder.parents if os.path.exists(each)), folder)
    if os.path.exists(above / MANIFEST_FILE):
        return DatasetError(
            f"{problem}, and {above} has no such partition; `shardmill inspect` shows what it has"
        )
    return DatasetError(
        f"{problem}, so {folder} is no dataset, or its build did not finish; give the folder that "
        "`shardmill build` had as --out"
    )


def _parse(data: bytes, path: str) -> Manifest | Pointer:
    try:
        values = json.loads(data)
        version = values.get("format_version") if isinstance(values, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DatasetError(
                f"{path} has format version {version}, and this shardmill reads up to "
                f"{FORMAT_VERSION}; upgrade shardmill"
            )
        return Pointer(**values) if version and "partition" in values else Manifest.model_validate(values)
    except ValueError as error:
        cause = explain(error) if isinstance(error, ValidationError) else error
        raise DatasetError(f"{path} is damaged, or is not a shardmill manifest:\n{cause}") from None


def seal_of(manifest: str | bytes) -> str:
    """Kept in sources.arrow, so that an edit shows even where no sum would. It covers unknown keys too."""
    values = json.loads(manifest)
    del values["source"]["index"]
    return str(Checksum(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()))


def stop_ids_of(manifests: Iterable[Manifest]) -> list[int]:
    """Those of all these datasets, each once."""
    return list(dict.fromkeys(id_ for each in manifests for id_ in each.stop_ids or ()))
