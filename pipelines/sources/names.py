"""What a name on the command line stands for: a preset, a Hub dataset, or files."""

import difflib
import os
import re
from typing import Any

from shardmill.schemas.errors import ConfigError
from shardmill.schemas.io.hub import parse_hub_url
from shardmill.schemas.manifest import MANIFEST_FILE
from shardmill.schemas.presets import find_preset, list_presets

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# The suffixes of formats/, which the command line cannot import: that needs the builder's libraries.
_DATA_FILE = re.compile(
    r".*\.(jsonl?|ndjson|parquet|arrow|feather|[ct]sv|te?xt|bin|idx|npy"
    r"|gz(ip)?|zstd?|xz|bz2|zip|tar|t[gxb]z|tbz2|tzst)",
    re.IGNORECASE,
)


def source_fields(datasets: list[str]) -> dict[str, Any]:
    """The fields of `DataConfig` that `datasets` decide."""
    # Megatron's --data-path names the two files without their suffixes.
    datasets = [
        f"{name}.idx" if not os.path.lexists(name) and os.path.isfile(f"{name}.idx") else name
        for name in datasets
    ]
    named = [fields for name in datasets if (fields := _named_corpus(name, alone=len(datasets) == 1))]
    if named and len(datasets) > 1:
        raise ConfigError("a preset or a Hub dataset must be the only DATASET; write ./NAME for a local path")
    return named[0] if named else {"data_files": datasets}


def names_hub_dataset(name: str) -> bool:
    """For a benchmark, where a path that exists wins."""
    return name.startswith("hf://") or (_is_hub_id(name) and not os.path.lexists(name.partition("/")[0]))


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not _DATA_FILE.fullmatch(name)


def _named_corpus(name: str, alone: bool) -> dict[str, Any] | None:
    if name.startswith("hf://"):
        return _hub_fields(name)
    is_preset = name == "demo" or find_preset(name) is not None
    is_hub_id = alone and _is_hub_id(name) and not os.path.exists(os.path.join(name, MANIFEST_FILE))
    if os.path.lexists(name):
        if (is_preset and name.casefold() != "redpajama") or is_hub_id:  # That alone names no corpus.
            other = "run from another folder" if name == "demo" else f"hf://{name}"
            kind = "a built-in name" if is_preset else "a dataset on the Hub"
            raise ConfigError(
                f"{name} could be a local path or {kind}; write ./{name} for the path, or {other}"
            )
        return None
    if name == "demo":
        return {"data_source": "demo"}
    if is_preset or (is_hub_id and not name.startswith("redpajama/")):
        return _hub_fields(name)
    if re.fullmatch(r"[\w-]+|redpajama[/:][\w-]+", name):
        presets = ["demo", *(preset.preset_name for preset in list_presets())]
        close = "".join(
            f"Did you mean {match}? " for match in difflib.get_close_matches(name, presets, 1, 0.7)
        )
        raise ConfigError(
            f"{name} is neither a path nor a preset. {close}The presets are {', '.join(presets)}"
        )
    return None


def _hub_fields(name: str) -> dict[str, Any]:
    """`name` is a preset's, or `[hf://]owner/dataset[@revision][/path]`."""
    fields: dict[str, Any] = {"data_source": "hf"}
    repo, revision, path = parse_hub_url(name)
    name = f"{repo}/{path}".strip("/")
    if revision:
        fields["revision"] = revision
    preset = find_preset(name)
    # A full id names no configuration. The source takes the preset's if none is given elsewhere.
    if preset is None or name.casefold() == preset.dataset_name.casefold():
        return fields | {"dataset_name": name}
    return fields | {"dataset_name": preset.dataset_name, "dataset_config": preset.dataset_config}
