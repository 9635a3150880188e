"""Small files that carry their own checksum, so that one that a power cut tore counts as absent."""

import posixpath

from shardmill.pipelines.storage.base import Chunk, storage_for
from shardmill.schemas.files import Checksum


def write_checked(location: str, data: Chunk, staging: str | None = None) -> None:
    storage_for(location).write(location, [_checksum(location, data), b"\n", data], staging=staging)


def read_checked(location: str) -> bytes | None:
    """None if it is absent, damaged, or was written under another name."""
    try:
        checksum, _, data = storage_for(location).read(location).partition(b"\n")
    except FileNotFoundError:
        return None
    return data if checksum == _checksum(location, data) else None


def has_checksum(location: str, checksum: str) -> bool:
    """False too if the file is absent."""
    try:
        return str(Checksum(storage_for(location).read(location))) == checksum
    except FileNotFoundError:
        return False


def _checksum(location: str, data: Chunk) -> bytes:
    return str(Checksum(data, posixpath.basename(location).encode())).encode()
