"""Test a file against its entry in the manifest.

A *flaw* says what is wrong, in words that follow the file's location. The caller adds the remedy.
"""

import pyarrow as pa

from shardmill.schemas.files import Checksum, StoredFile
from shardmill.schemas.io.mapping import UnmappedFile


def size_flaw(file: StoredFile, size: int) -> str | None:
    return None if size == file.size else f"has {size:,} bytes, the manifest says {file.size:,}"


def checksum_flaw(file: StoredFile, data: pa.Buffer | UnmappedFile) -> str | None:
    checksum = data.checksum() if isinstance(data, UnmappedFile) else str(Checksum(data))
    return None if checksum == file.checksum else "does not have the manifest's checksum"
