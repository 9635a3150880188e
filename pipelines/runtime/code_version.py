"""The running copy of shardmill's code, so that a worker with another can be refused."""

import functools
import importlib
from importlib.metadata import version
from pathlib import Path

from shardmill.schemas.errors import BuildError
from shardmill.schemas.files import Checksum


def source_files() -> dict[str, bytes]:
    """By their paths in a wheel."""
    files = {}
    for name in ("schemas", "loader", "pipelines"):
        folder = Path(importlib.import_module(f"shardmill.{name}").__path__[0])
        for path in sorted(folder.rglob("*.py")):
            files[f"shardmill/{name}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()
    return files


@functools.cache
def code_fingerprint() -> str:
    return str(Checksum(*source_files().values()))


def require_same_code(launchers: str) -> None:
    if code_fingerprint() != launchers:
        raise BuildError(
            "a worker has another version of shardmill than the launcher; install the same on both"
        )


@functools.cache
def engine_versions() -> dict[str, str]:
    return {name: version(name) for name in ("tokenizers", "gigatoken")}
