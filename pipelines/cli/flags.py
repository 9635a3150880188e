"""Derive `shardmill build`'s options from `DataConfig`, and turn their values back into one."""

import inspect
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ValidationError

from shardmill.pipelines.sources.names import source_fields
from shardmill.schemas.config import CHAT_FIELDS, DataConfig, read_config_file
from shardmill.schemas.errors import ConfigError, explain
from shardmill.schemas.quantities import format_size

_FLAGS = {field: f"--{flag}" for field in DataConfig.model_fields if (flag := DataConfig.flag(field))}
_METAVARS = {
    "output_dir": "DIR",
    "cache_dir": "DIR",
    "worker_python": "PATH",
    "tokenizer_path": "NAME|PATH",
    "eos_token": "TEXT",
    "shard_size": "SIZE",
    "block_size": "SIZE",
    "read_timeout": "SECONDS",
    "text_column": "NAME",
    "include": "GLOB",
    "exclude": "GLOB",
    "transform": "FUNCTION",
    "where": "EXPR",
    "template": "TEXT",
    "partition_by": "TEXT",
    "dedup_against": "DIR",
    "fraction": "F",
    "val_fraction": "F",
    "decontaminate": "PATH",
    "chat_template": "FILE",
    "chat_template_kwargs": "JSON",
    "chat_date": "DATE",
}
MAIN_PANEL = "Main options"
# The one without names gets all the other settings.
_PANELS = {
    MAIN_PANEL: ("output_dir", "tokenizer_path", "max_seq_len", "max_tokens", "dry_run", "overwrite"),
    "Reading the corpus": (
        *("text_column", "dataset_split", "dataset_config", "include", "exclude", "revision", "format"),
        *("text_unit", "encoding", "quoting", "max_samples", "on_error", "data_source"),
    ),
    "Cleaning": ("transform", "where", "template", "fraction", "decontaminate", "dedup", "dedup_against"),
    "Conversations": CHAT_FIELDS,
    "Token ids as the corpus": ("pretokenized", "token_dtype", "labels"),
    "Tokens, rows and shards": (
        *("packing", "val_fraction", "val_size", "bos", "eos", "eos_token", "special_tokens", "num_shards"),
        *("shard_size", "shuffle", "seed", "partition_by"),
    ),
    "Running (these never change the dataset)": (),
}
_REPEATABLE = ("transform", "where", "decontaminate", "dedup_against", "text_column", "include", "exclude")
# A flag also undoes the field that would contradict it in a configuration file.
_RIVALS = {
    "num_shards": "shard_size",
    "shard_size": "num_shards",
    "val_size": "val_fraction",
    "val_fraction": "val_size",
    "tokenizer_path": "tokenizer_type",
}


def config_options() -> list[inspect.Parameter]:
    """An option for each field, in the help's order. All default to None, and pydantic judges the values."""
    parameters = []
    for panel, names in _PANELS.items():
        for name in names or [name for name in _FLAGS if not any(name in each for each in _PANELS.values())]:
            field, flag = DataConfig.model_fields[name], _FLAGS[name]
            is_switch = field.annotation in (bool, bool | None)
            option = typer.Option(
                f"{flag}/--no-{flag[2:]}" if is_switch else flag,
                help=f"{field.description}{_default(name, field.default)}",
                metavar=None if is_switch else _metavar(name, field.annotation),
                show_default=False,
                rich_help_panel=panel,
            )
            kind: Any = bool if is_switch else list[str] if name in _REPEATABLE else str
            annotation = Annotated[kind | None, option]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
    return parameters


def _default(name: str, value: Any) -> str:
    if value is True:
        return " On by default."
    if not value and name != "seed":
        return ""
    return f" Default: {format_size(value) if _METAVARS.get(name) == 'SIZE' else value}."


def _metavar(name: str, annotation: object) -> str:
    """Short, so that the help has room. A field's description names its choices."""
    if any(get_origin(each) is Literal for each in (annotation, *get_args(annotation))):
        return "CHOICE"
    return _METAVARS.get(name, "NAME" if annotation in (str, str | None) else "N")


def make_config(
    datasets: list[str],
    config_file: str | None,
    options: dict[str, Any],
    beam_options: list[str],
    defaults: dict[str, Any] | None = None,
) -> DataConfig:
    """The file's settings, or else `defaults`, with the command line's over them."""
    values = read_config_file(config_file) if config_file else dict(defaults or {})
    given = {name: value for name, value in options.items() if value is not None}
    if datasets:
        values = _with_datasets(values, datasets, given.get("data_source") or values.get("data_source"))
    for name in given.keys() & _RIVALS.keys():
        values.pop(_RIVALS[name], None)
    values |= given
    try:
        config = DataConfig.model_validate(values)
    except ValidationError as error:
        in_file = {name: f"{config_file}: {name}" for name in values.keys() - given.keys() if config_file}
        raise ConfigError(explain(error, _FLAGS | in_file)) from None
    config.beam_options += beam_options
    return config


def _with_datasets(values: dict[str, Any], datasets: list[str], kind: str | None) -> dict[str, Any]:
    """DATASET replaces the corpus that the file names. A plug-in gets the words as they are."""
    if kind not in (None, "local", "hf", "demo"):
        return values | {"data_files": datasets}
    fields = source_fields(datasets)
    replaced = {"data_source", "data_files", "dataset_name"}
    if values.get("dataset_name") not in (None, fields.get("dataset_name")):
        replaced |= {"dataset_config", "revision"}
    kept = {name: value for name, value in values.items() if name not in replaced}
    return {"data_source": "local"} | kept | {name: value for name, value in fields.items() if value}
