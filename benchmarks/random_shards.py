"""Write a dataset of random tokens with the base install alone: no Beam, tokenizer or network.

It has what the loader reads, and neither a tokenizer nor sources.arrow, so `shardmill verify` refuses it.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns import shard_schema
from shardmill.schemas.files import Checksum
from shardmill.schemas.manifest import MANIFEST_FILE, Manifest
from shardmill.schemas.settings import Settings


def write_random_shards(
    folder: Path, num_shards: int, rows_per_shard: int, max_seq_len: int, vocab_size: int
) -> Path:
    """Each row holds two documents, and no padding. `vocab_size` is at most 65,536."""
    generator, files = np.random.default_rng(0), []
    fingerprint = f"random-{num_shards}-{rows_per_shard}-{max_seq_len}-{vocab_size}"
    (folder / "train").mkdir(parents=True)
    for number in range(num_shards):
        path = f"train/shard-{number:05d}-of-{num_shards:05d}.arrow"
        schema = shard_schema(Settings(max_seq_len=max_seq_len), "uint16", fingerprint, path)
        ids = generator.integers(vocab_size, size=rows_per_shard * max_seq_len, dtype=np.uint16)
        cuts = generator.integers(1, max_seq_len, size=rows_per_shard)
        lengths = np.stack([cuts, max_seq_len - cuts], axis=1)
        doc_ids = np.arange(lengths.size).reshape(-1, 2) + number * lengths.size
        lists = [each.tolist() for each in (lengths, doc_ids, np.zeros_like(lengths))]
        batch = pa.record_batch([pa.FixedSizeListArray.from_arrays(ids, max_seq_len), *lists], schema=schema)
        with pa.ipc.new_stream(str(folder / path), schema) as writer:
            writer.write_batch(batch)
        data = (folder / path).read_bytes()
        files.append(
            {"path": path, "size": len(data), "checksum": str(Checksum(data)), "rows": rows_per_shard}
        )

    rows = num_shards * rows_per_shard
    counts = {"documents": 2 * rows, "tokens": rows * max_seq_len}
    layout = {"padding": 0, "rows": rows, "rows_per_shard": rows_per_shard, "num_shards": num_shards}
    identity = {"name": "random", "kind": "random", "fingerprint": fingerprint}
    no_index = {"path": "sources.arrow", "size": 0, "checksum": str(Checksum())}
    special_ids = {"bos_id": None, "eos_id": 0, "pad_id": 0}
    manifest = Manifest.model_validate(
        {
            "format_version": 1,
            "fingerprint": fingerprint,
            "dtype": "uint16",
            "settings": {"max_seq_len": max_seq_len},
            "source": identity | {"files": 0, "empty_files": 0, "index": no_index},
            "tokenizer": identity | special_ids | {"vocab_size": vocab_size, "files": []},
            "counts": counts | {"records": 2 * rows, "skipped": {}, "repaired": 0},
            "splits": {"train": counts | layout | {"files": files}},
        }
    )
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json())
    return folder
