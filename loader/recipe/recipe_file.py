"""Read a recipe's YAML file."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from shardmill.loader.reader import Location
from shardmill.schemas.errors import ConfigError


class _Loader(yaml.SafeLoader):
    """PyYAML's own keeps only the last of two equal keys, takes 5e-5 for text, and 1:3 for 63."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and re.match(r"0\d|.*:", value):  # Octal, or in base 60.
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem="this key is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789")
)


def is_recipe_file(location: Location) -> bool:
    return os.fspath(location).lower().endswith((".yaml", ".yml")) and not os.path.isdir(location)


def read_recipe_file(file: str, known: Sequence[str]) -> dict[str, Any]:
    """Its values that are not null. `known` are the keys that it may have."""
    if "://" in file:
        raise ConfigError("a recipe must be a local file; its paths may be URLs")
    try:
        # From a stream, so that an error names the line and does not quote it: a URL may hold a secret.
        with Path(file).expanduser().open("rb") as stream:
            values = yaml.load(stream, _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except yaml.YAMLError as error:
        hint = ". Put a key that starts with * in quotes" if "alias" in str(error) else ""
        raise ConfigError(f"{file} is not valid YAML: {' '.join(str(error).split())}{hint}") from None
    if not isinstance(values, dict) or not values.get("data"):
        raise ConfigError(
            f"{file} must have the key data, with a path, a list of paths, or paths with weights"
        )
    for key in values:
        if key not in known:
            raise ConfigError(f"{file} has the key {key!r:.60}; a recipe has only {', '.join(known)}")
    return {key: value for key, value in values.items() if value is not None}
