"""The configurations and splits that a downloaded dataset's card gives its files."""

import posixpath
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import yaml

from shardmill.pipelines.sources.folders.doubts import first_few
from shardmill.pipelines.sources.folders.split_names import (
    TRAIN,
    Splits,
    import_data_files,
    match_splits,
    splits_by_name,
)
from shardmill.schemas.errors import SourceError

CARD_FILES = ("README.md", ".huggingface.yaml")
"""The second wins, as in `datasets`."""

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*[\r\n](.*?)[\r\n]---", re.DOTALL)


class UnusableCardError(Exception):
    """`datasets` would refuse it too, or find no file by it."""


class Configured(NamedTuple):
    name: str
    splits: Splits
    others: set[str]
    """The files that only other configurations have."""
    absent: list[str]
    """The splits that match no file."""


def configs_in(name: str, content: bytes) -> list[dict[str, Any]]:
    """What a card has under `configs:`, if anything."""
    if name.endswith(".md"):
        content = found[1] if (found := _FRONT_MATTER.match(content)) else b""
    if b"configs" not in content:
        return []
    try:
        values = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UnusableCardError(" ".join(str(error).split())[:200]) from None
    configs = (values.get("configs") if isinstance(values, dict) else None) or []
    if not (isinstance(configs, list) and all(isinstance(config, dict) for config in configs)):
        raise UnusableCardError("`configs` is not a list of configurations")
    return configs


def configure(configs: Any, paths: Collection[str], wanted: str | None, folder: str) -> Configured:
    """The configuration that is wanted, or the default."""
    data_files = import_data_files()
    from datasets.utils.metadata import MetadataConfigs

    try:
        parsed = MetadataConfigs.from_dataset_card_data({"configs": configs})
        default = parsed.get_default_config_name()
        found = {str(name): _splits_of(config, paths) for name, config in parsed.items()}
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise UnusableCardError(" ".join(str(error).split())[:200]) from None
    present = [name for name, splits in found.items() if splits]  # A download may be of some only.
    if not (present or wanted):
        raise UnusableCardError(f"it lists none of the files: {first_few(list(paths), len(paths))}")
    name = wanted or (str(default) if str(default) in present else present[0] if len(present) == 1 else None)
    if name is None or name not in present:
        problem = f"no files of a configuration {wanted!r}" if wanted else "several configurations"
        choices = ", ".join(present[:50]) + ", ..." * (len(present) > 50)
        raise SourceError(f"{folder} has {problem}; choose with --dataset-config from {choices or 'none'}")
    globs = {str(each): config.get("data_files") for each, config in parsed.items()}[name]
    listed = set(map(str, data_files.sanitize_patterns(globs) if globs else ()))
    others = {path for each in found.values() for path in each} - set(found[name])
    return Configured(name, found[name], others, sorted(listed.difference(*found[name].values())))


def _splits_of(config: dict[str, Any], paths: Collection[str]) -> Splits:
    prefix = f"{posixpath.normpath(config.get('data_dir') or '.')}/".removeprefix("./")
    below = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    if config.get("data_files") is None:
        splits = splits_by_name(below) or {path: {TRAIN} for path in below}
    else:
        splits = match_splits(import_data_files().sanitize_patterns(config["data_files"]), below)
    return {prefix + path: each for path, each in splits.items()}
