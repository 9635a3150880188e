"""The configurations and splits that a downloaded dataset's card gives its files."""

import posixpath
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import yaml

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
    """`datasets` would refuse it too."""


class Configured(NamedTuple):
    name: str
    splits: Splits
    others: set[str]
    """The files that only other configurations have."""


def configs_in(name: str, content: bytes) -> Any:
    """What a card has under `configs:`, if anything."""
    if name.endswith(".md"):
        content = found[1] if (found := _FRONT_MATTER.match(content)) else b""
    if b"configs" not in content:
        return None
    try:
        values = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UnusableCardError(" ".join(str(error).split())[:200]) from None
    return values.get("configs") if isinstance(values, dict) else None


def configure(configs: Any, paths: Collection[str], wanted: str | None, folder: str) -> Configured | None:
    """The configuration that is wanted, or the default. None if the card names none of `paths`."""
    import_data_files()
    from datasets.utils.metadata import MetadataConfigs

    try:
        parsed = MetadataConfigs.from_dataset_card_data({"configs": configs})
        default = parsed.get_default_config_name()
        found = {str(name): _splits_of(config, paths) for name, config in parsed.items()}
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise UnusableCardError(" ".join(str(error).split())[:200]) from None
    present = [name for name, splits in found.items() if splits]  # A download may be of some only.
    if not (present or wanted):
        return None
    name = wanted or (str(default) if str(default) in present else present[0] if len(present) == 1 else None)
    if name is None or name not in present:
        problem = f"no files of a configuration {wanted!r}" if wanted else "several configurations"
        choices = ", ".join(present[:50]) + ", ..." * (len(present) > 50)
        raise SourceError(f"{folder} has {problem}; choose with --dataset-config from {choices or 'none'}")
    return Configured(
        name, found[name], {path for each in found.values() for path in each} - set(found[name])
    )


def _splits_of(config: dict[str, Any], paths: Collection[str]) -> Splits:
    prefix = f"{posixpath.normpath(config.get('data_dir') or '.')}/".removeprefix("./")
    below = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    if config.get("data_files") is None:
        splits = splits_by_name(below) or {path: {TRAIN} for path in below}
    else:
        splits = match_splits(import_data_files().sanitize_patterns(config["data_files"]), below)
    return {prefix + path: each for path, each in splits.items()}
