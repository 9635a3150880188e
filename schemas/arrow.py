"""The Arrow schemas of a shard, of sources.arrow, and of the lists of dropped records."""

from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from shardmill.schemas.manifest import Manifest

SOURCES_SCHEMA = pa.schema([("file", pa.string()), ("first_doc_id", pa.uint64()), ("records", pa.uint64())])
DROPPED_SCHEMA = pa.schema(
    [
        ("doc_id", pa.uint64()),
        ("reason", pa.string()),
        ("kept_doc_id", pa.uint64()),
        ("benchmark_file", pa.string()),
        ("benchmark_record", pa.uint64()),
    ]
)


def shard_schema(dtype: str, max_seq_len: int, fingerprint: str, path: str, version: int = 1) -> pa.Schema:
    """The schema of the shard at `path`. Its metadata exposes a foreign shard, and two swapped ones."""
    return pa.schema(
        [
            ("input_ids", pa.list_(pa.type_for_alias(dtype), max_seq_len)),
            ("doc_lengths", pa.list_(pa.uint32())),
            ("doc_ids", pa.list_(pa.uint64())),
            ("doc_offsets", pa.list_(pa.uint32())),
            *[("loss_mask", pa.list_(pa.bool_(), max_seq_len))] * (version == 2),
        ],
        metadata={"format_version": str(version), "fingerprint": fingerprint, "path": path},
    )


def schema_in(manifest: Manifest, path: str) -> pa.Schema:
    length, version = manifest.settings.max_seq_len, manifest.format_version
    return shard_schema(manifest.dtype, length, manifest.fingerprint, path, version)


def count_segments(lengths: NDArray[Any], offsets: NDArray[Any], max_seq_len: int) -> dict[str, int]:
    """What these `doc_lengths` and `doc_offsets` add to a split's counts in the manifest."""
    return {
        "documents": int((offsets == 0).sum()),
        "tokens": int(lengths.sum()),
        "segments": len(lengths),
        # Of a document's later segments, only the second starts within a row's length.
        "cut_documents": int(((offsets > 0) & (offsets <= max_seq_len)).sum()),
    }
