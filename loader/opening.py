"""From a loader's `data` to its readers."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from shardmill.loader.order.state import Identity
from shardmill.loader.reader import ShardReader
from shardmill.schemas.errors import ConfigError

Data = str | os.PathLike[str] | Mapping[Any, float]


def open_sources(
    data: Data, split: str, **remote_options: Any
) -> tuple[list[Any], list[ShardReader], list[float]]:
    """The keys, readers and weights, by fingerprint, so that a dict's order does not matter."""
    if not isinstance(data, Mapping):
        return [data], [ShardReader(data, split, **remote_options)], []
    weights = data.values()
    if not all(isinstance(each, numbers.Real) and 0 <= each < math.inf for each in weights) or not any(
        weights
    ):
        raise ConfigError(
            f"a mixture's weights must be numbers from 0 up, and not all 0; got {list(weights)}"
        )
    readers = {key: ShardReader(key, split, **remote_options) for key in data}
    keys = sorted(readers, key=lambda key: readers[key].manifest.fingerprint)
    for one, other in zip(map(readers.__getitem__, keys), map(readers.__getitem__, keys[1:]), strict=False):
        pair = f"{one.folder.location} and {other.folder.location}"
        if clash := Identity.of(one).clash(Identity.of(other)):
            raise ConfigError(f"{pair} cannot be mixed: {clash}; build them alike")
        if one.manifest.fingerprint == other.manifest.fingerprint:
            raise ConfigError(f"{pair} are the same dataset, so its rows would come twice; name it once")
    return keys, [readers[key] for key in keys], [float(data[key]) for key in keys]
