"""Every setting of a build. The command line, YAML files and `build_shards` all go through `DataConfig`."""

import codecs
import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from shardmill.schemas.errors import ConfigError, explain
from shardmill.schemas.settings import Settings, Size

# Token ids with labels take the last too.
CHAT_FIELDS = ("chat", "chat_template", "chat_template_kwargs", "chat_date", "train_on", "too_long")


@dataclass(frozen=True)
class Flag:
    """Marks a field whose command-line flag is not its own name. `None` means that it has no flag."""

    name: str | None


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) or callable(value) else value


def _column_names(value: object) -> object:
    """One name is always a string, and not a list of one."""
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not (names and all(name and isinstance(name, str) for name in names)):
        raise ValueError("give a column's name, or a list of names")
    names = list(dict.fromkeys(names))
    return names if len(names) > 1 else names[0]


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such text encoding; write it like utf-16 or cp1252") from None
    return codecs.lookup(name).name.removesuffix("-sig")


Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Glob = Annotated[str, Field(min_length=1)]
OneOrMany = BeforeValidator(_one_or_many)


class ReadSettings(BaseModel):
    """Which of a corpus's files are read, and how. The card's command and `verify --source` repeat all."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    dataset_config: str | None = None
    """The configuration of a dataset that is on the Hub, or was downloaded from it."""
    dataset_split: Annotated[str, Flag("split")] = "train"
    """The split to read. For a folder or an archive, all reads every split."""
    include: Annotated[list[Glob], OneOrMany] = []
    """Read only the files that match, such as '*.py' or 'en/**'. Repeatable."""
    exclude: Annotated[list[Glob], OneOrMany] = []
    """Leave out the files that match. Repeatable."""
    format: Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text"] | None = None
    """For files without a known suffix: jsonl, json, parquet, arrow, csv, tsv or text."""
    quoting: bool | None = None
    """Whether CSV and TSV cells are quoted. By default they are, and a doubtful quote stops the build."""
    text_column: Annotated[str | list[str], BeforeValidator(_column_names)] = "text"
    """The column or JSON key that holds the text; doc.body for a nested one. If it is repeated, a record's
    text is in the first that it has."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] = "utf-8"
    """The encoding of text, JSON and CSV files."""
    text_unit: Literal["line", "file"] | None = None
    """What a document is in a text file: line or file. By default a line, unless the text is wrapped."""
    token_dtype: Literal["uint16", "uint32", "int64"] | None = None
    """The type of the ids in a flat file that has no header: uint16, uint32 or int64."""


class DataConfig(ReadSettings, Settings):
    """What to read, how to tokenize and pack it, and where to put it."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, hide_input_in_errors=True)

    data_source: str | None = None
    """A source plug-in's name. Otherwise it follows from DATASET: local, hf or demo."""
    data_files: Annotated[list[Location], OneOrMany, Flag(None)] = []
    """Files, folders, globs and URLs."""
    dataset_name: Annotated[str | None, Flag(None)] = None
    """A dataset's id on the Hugging Face Hub, or a preset's name."""
    revision: str | None = None
    """The Hub dataset's branch, tag or commit."""
    source_options: Annotated[dict[str, Any], Flag(None)] = {}
    """Settings of a plug-in source."""

    transform: Annotated[list[str | Callable[[dict[str, Any]], Any]], OneOrMany] = []
    """Your function, as FILE.py:NAME. It returns the changed record, or None to drop it. Repeatable."""
    where: Annotated[list[str], OneOrMany] = []
    """Keep a record if this Jinja expression is true: 'score >= 3 and meta.language == "en"'. Repeatable."""
    template: str | None = Field(default=None, min_length=1)
    r"""The document's text, as a Jinja template: '{{ title }}\n\n{{ body }}'."""
    fraction: float | None = Field(default=None, gt=0, le=1)
    """Keep a random share of the documents, such as 0.1."""
    decontaminate: Annotated[list[Location], OneOrMany] = []
    """Drop documents that overlap this benchmark: a file, folder, URL or Hub dataset. Repeatable."""
    dedup_against: Annotated[list[Location], OneOrMany] = []
    """With --dedup: also drop copies of this earlier dataset's documents. Repeatable."""

    tokenizer_type: Annotated[Literal["hf", "bytes"], Flag(None)] = "hf"
    """hf loads `tokenizer_path`; bytes is the built-in tokenizer."""
    tokenizer_path: Annotated[Location, Flag("tokenizer")] = "openai-community/gpt2"
    """A tokenizer on the Hugging Face Hub, a local folder, or bytes for the built-in one."""
    chat_template: Location | None = None
    """A file with a chat template, in place of the tokenizer's own."""

    # Nothing below changes a byte of the shards.
    output_dir: Annotated[Location | None, Flag("out")] = None
    """The folder to write the dataset to: a path, s3:// or gs://."""
    overwrite: bool = False
    """Replace a different dataset in --out."""
    engine: Literal["auto", "gigatoken", "tokenizers"] = "auto"
    """gigatoken, tokenizers, or auto, which takes gigatoken wherever it matches AutoTokenizer."""
    cache_dir: Location | None = None
    """Where tokens are kept for restarts and later builds. By default .shardmill-cache, beside --out."""
    reuse_transformed: bool = False
    """Let later builds reuse tokens made by your own code. Pass it only if that code alone decides them."""
    remove_cache: bool = False
    """Delete this build's tokens from the cache once it has succeeded."""
    dry_run: bool = False
    """Print the plan and its estimates, and build nothing."""
    runner: str = "DirectRunner"
    """DirectRunner, DataflowRunner, DaskRunner, or another of Beam's portable runners."""
    workers: int | None = Field(default=None, gt=0, le=1024)
    """Worker processes on this machine. By default one for each core."""
    worker_python: Location | None = None
    """The Python of another environment, such as one with tokenizers 1.x, whose engines the workers get."""
    hub_token_secret: str | None = None
    """On Dataflow, the Secret Manager version that holds the Hub's token."""
    block_size: Annotated[Size, Field(le=2**30)] = 8_000_000
    """Bytes of a remote file that are fetched ahead at a time."""
    prefetch_blocks: int = Field(default=4, gt=0, le=1024)
    """Blocks that each worker fetches ahead."""
    read_timeout: float = Field(default=60, gt=0, le=86_400)
    """Reconnect after this many seconds without data."""
    retries: int = Field(default=10, ge=0)
    """How often in a row a failed remote read is tried again."""
    beam_options: Annotated[list[str], Flag(None)] = []
    """Further Beam options; on the command line, whatever follows `--`."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for name in values:
                if name not in cls.model_fields:
                    raise ValueError(f"{name!r} is not a setting; {cls._suggest(str(name))}")
        return values

    @model_validator(mode="after")
    def _refuse_two_sizes(self) -> Self:
        for one, other in (("num_shards", "shard_size"), ("val_size", "val_fraction")):
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"{one} and {other} decide the same thing; give one of them")
        return self

    @model_validator(mode="after")
    def _fit_chat(self) -> Self:
        if "packing" not in self.model_fields_set:
            self.__dict__["packing"] = "best-fit" if self.has_masks else "concat"  # It stays unset.
        if not self.chat:
            for name in CHAT_FIELDS[1:-1]:
                if getattr(self, name) != DataConfig.model_fields[name].default:
                    raise ValueError(f"--{self.flag(name)} is for conversations; pass --chat too")
        elif self.packing == "concat":
            raise ValueError("--packing concat would cut conversations in two; use best-fit or pad")
        elif self.template:
            raise ValueError(
                "--template makes plain text. To make conversations from other columns, use --transform; for "
                "another chat template, --chat-template"
            )
        elif self.bos:
            raise ValueError("a conversation has only the tokens of its chat template; leave out --bos")
        return self

    @classmethod
    def _suggest(cls, name: str) -> str:
        spellings = {cls.flag(field) or field: field for field in cls.model_fields}
        spellings |= {field: field for field in cls.model_fields}
        close = difflib.get_close_matches(name.lower(), spellings, n=1)
        if close:
            return f"did you mean {spellings[close[0]]!r}?"
        return f"the settings are {', '.join(cls.model_fields)}"

    @classmethod
    def flag(cls, field: str) -> str | None:
        """The field's name on the command line, without dashes in front."""
        marks = (mark.name for mark in cls.model_fields[field].metadata if isinstance(mark, Flag))
        return next(marks, field.replace("_", "-"))

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file of these fields, or the `data:` section of a larger one."""
        try:
            return cls.model_validate(read_config_file(path))
        except ValidationError as error:
            raise ConfigError(f"{path}: {explain(error)}") from None

    @property
    def text_columns(self) -> tuple[str, ...]:
        return as_tuple(self.text_column)

    @property
    def tokenizer(self) -> str:
        return "bytes" if self.tokenizer_type == "bytes" else self.tokenizer_path

    def settings(self) -> Settings:
        """Only the fields of `Settings`."""
        self._fit_chat()  # type: ignore[operator]  # `model_copy` skips the validators.
        return Settings(**{name: getattr(self, name) for name in Settings.model_fields})


def read_config_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Its values, not yet validated."""
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if isinstance(values, dict) and "data" in values:
        values = values["data"]
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold lines such as `max_seq_len: 2048`, alone or under `data:`")
    return values


def as_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
