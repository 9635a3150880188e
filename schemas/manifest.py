"""manifest.json: what a dataset holds. docs/format.md describes it for other readers."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated, Literal, Self

import xxhash
from pydantic import AfterValidator, BaseModel, NonNegativeInt, PositiveInt, ValidationError, model_validator

from shardmill.schemas.config import Settings, explain
from shardmill.schemas.errors import DatasetError

FORMAT_VERSION = 2
"""The newest that can be read."""
MANIFEST_FILE = "manifest.json"
BUILD_FILE = "build.json"
SOURCES_FILE = "sources.arrow"
TOKENIZER_FOLDER = "tokenizer"
DROPPED_FOLDER = "dropped"
EXAMPLES_FILE = f"{DROPPED_FOLDER}/examples.json"
ELEMENTS = "pcollection"
"""The source's kind, and the name of its one file, in a dataset that `WriteShards` built."""


class Checksum:
    """A running checksum, spelt as the manifest spells it: the algorithm, a colon, the digest."""

    def __init__(self, *chunks: bytes | memoryview) -> None:
        self._hash = xxhash.xxh3_128()
        self.update = self._hash.update
        for chunk in chunks:
            self.update(chunk)

    def __str__(self) -> str:
        return f"xxh3_128:{self._hash.hexdigest()}"


def _inside_dataset(path: str) -> str:
    if "\\" in path or "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("a path must stay inside the dataset's folder")
    return path


InsidePath = Annotated[str, AfterValidator(_inside_dataset)]


class StoredFile(BaseModel):
    path: InsidePath
    size: NonNegativeInt
    checksum: str


class ShardFile(StoredFile):
    rows: PositiveInt


def length_edges(max_seq_len: int) -> list[int]:
    """Two to each doubling, with `max_seq_len` among them, and past any document's length."""
    edges = {max_seq_len * factor * 2**power // 2**25 for factor in (2, 3) for power in range(60)}
    return sorted(edge for edge in edges if 0 < edge <= 2**35)


class LengthBin(BaseModel):
    """The documents that are longer than the edge before `up_to`, before any truncation."""

    up_to: PositiveInt
    documents: PositiveInt
    tokens: PositiveInt


class Split(BaseModel):
    documents: PositiveInt
    tokens: PositiveInt
    padding: NonNegativeInt
    rows: PositiveInt
    rows_per_shard: PositiveInt
    num_shards: PositiveInt
    segments: NonNegativeInt | None = None
    cut_documents: NonNegativeInt | None = None
    """Those in more than one segment."""
    trained_tokens: NonNegativeInt | None = None
    """Those whose `loss_mask` is true, in a dataset that has one."""
    lengths: list[LengthBin] = []
    files: list[ShardFile]
    """The shards in order, then the tail if there is one."""

    @model_validator(mode="after")
    def _rows_add_up(self) -> Self:
        rows = [file.rows for file in self.files]
        if (
            sum(rows) != self.rows
            or len(rows) - self.num_shards not in (0, 1)
            or set(rows[: self.num_shards]) != {self.rows_per_shard}
        ):
            raise ValueError("the files do not add up to rows, rows_per_shard and num_shards")
        return self

    def find_row(self, index: int) -> tuple[int, int]:
        """The number of the file that holds a row, and the row's place there."""
        number = min(index // self.rows_per_shard, self.num_shards)
        return number, index - number * self.rows_per_shard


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
            if file.path == f"{TOKENIZER_FOLDER}/tokenizer.json":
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
    """The name of its flag, such as `where`."""
    value: str
    """As given to the step's flag, but without folders."""
    fingerprint: str | None = None
    """Of a transform's code, or of a benchmark's strings."""


class Manifest(BaseModel):
    format_version: Literal[1, 2]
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
    splits: dict[str, Split]

    @property
    def has_masks(self) -> bool:
        return self.format_version == 2

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Self:
        """The manifest of the dataset in `folder`."""
        path = Path(folder, MANIFEST_FILE)
        try:
            return cls.parse(path.read_bytes(), str(path))
        except (FileNotFoundError, NotADirectoryError):
            raise DatasetError(
                f"{path} does not exist, so {folder} is no dataset, or its build did not finish; "
                "give the folder that `shardmill build` had as --out"
            ) from None

    @classmethod
    def parse(cls, data: bytes, path: str) -> Self:
        """`path` is where `data` came from, for messages."""
        try:
            values = json.loads(data)
            version = values.get("format_version") if isinstance(values, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise DatasetError(
                    f"{path} has format version {version}, and this shardmill reads up to "
                    f"{FORMAT_VERSION}; upgrade shardmill"
                )
            return cls.model_validate(values)
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise DatasetError(f"{path} is damaged, or is not a shardmill manifest:\n{cause}") from None

    def split(self, name: str, location: str) -> Split:
        if name not in self.splits:
            raise DatasetError(f"{location} has no split {name!r}; it has {', '.join(self.splits)}")
        return self.splits[name]

    def recipe_flags(self) -> list[str]:
        """The flags that cleaned the corpus, in the order in which they acted."""
        flags = [f"--{each.step} {shlex.quote(each.value)}" for each in self.recipe]
        return flags + [f"--dedup {self.settings.dedup}"] * (self.settings.dedup != "none")

    def files(self) -> list[StoredFile]:
        """Every file of the dataset, but for the manifest and build.json."""
        shards = [file for split in self.splits.values() for file in split.files]
        return [*shards, self.source.index, *self.tokenizer.files, *self.dropped]


def seal_of(manifest: str | bytes) -> str:
    """Kept in sources.arrow, so that an edit shows even where no sum would. It covers unknown keys too."""
    values = json.loads(manifest)
    del values["source"]["index"]
    return str(Checksum(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()))
