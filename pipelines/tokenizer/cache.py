"""The user's cache, which keeps frozen tokenizers and probes' results so that each is made only once."""

import contextlib
from importlib.metadata import version
from pathlib import Path

import platformdirs

from shardmill.pipelines.storage.disk import Disk
from shardmill.schemas.errors import BuildError
from shardmill.schemas.files import Checksum
from shardmill.schemas.hashing import fingerprint_of


def entry_for(*key: object) -> Path:
    """The cache's folder for what follows from `key`, the engines' versions and this package's own code."""
    code = [str(Checksum(path.read_bytes())) for path in sorted(Path(__file__).parent.glob("*.py"))]
    name = fingerprint_of([*key, code, version("gigatoken"), version("tokenizers")])
    return platformdirs.user_cache_path("shardmill") / "tokenizers" / name


def remember(file: Path, text: str) -> None:
    with contextlib.suppress(BuildError):  # A read-only home only costs time.
        Disk().write(str(file), [text.encode()])
