"""Where a build's dataset and cache go."""

import glob
import os
import posixpath
import re

from shardmill.pipelines.parts.cache import CACHE_NAME
from shardmill.schemas.config import DataConfig
from shardmill.schemas.errors import BuildError, ConfigError
from shardmill.schemas.io.urls import absolute, is_object_url, object_url, without_secrets


def output_location(config: DataConfig) -> str:
    if config.output_dir is None:
        raise ConfigError("there is no folder to write to; give --out (output_dir)")
    return _location(config, "--out", config.output_dir)


def cache_location(config: DataConfig, output: str) -> str:
    """By default beside the output, where its neighbours share it. Inside, if there is no room beside."""
    if config.cache_dir:
        return _location(config, "--cache-dir", config.cache_dir)
    parent = posixpath.dirname(output)
    if is_object_url(output):
        has_room = is_object_url(parent)
    else:
        has_room = not os.path.ismount(output) and (os.access(parent, os.W_OK) or not os.path.exists(parent))
    return posixpath.join(parent if has_room else output, CACHE_NAME)


def _location(config: DataConfig, flag: str, given: str) -> str:
    if re.match(r"(s3|gs):|.*://", given) and not is_object_url(given):
        raise ConfigError(
            f"{flag} must be a path, s3:// or gs://, and {without_secrets(given)} is none of them"
        )
    if is_object_url(given) and (glob.has_magic(given) or "#" in given):
        raise ConfigError(
            f"{flag} {without_secrets(given)}: object stores give * ? [ and # a meaning; leave them out"
        )
    location = object_url(given) if is_object_url(given) else absolute(given)
    if os.path.lexists(location) and not os.path.isdir(location):
        raise BuildError(f"{location} is not a folder; choose another {flag}")
    if location in (absolute(path).rstrip("/") for path in config.data_files):
        raise ConfigError(f"{given} is both the corpus and {flag}; give that a folder of its own")
    return location
