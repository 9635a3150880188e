"""examples/recipes, each from a made-up corpus with its layout to the rows that an epoch gives."""

import collections
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd

from batches import flatten, steps
from corpora import ROOT, jsonl, write
from shardmill.loader import ShardReader, ShardStream

pytestmark = pytest.mark.integration

RECIPES = ROOT / "examples/recipes"
ONE_ROW_EACH = ("--tokenizer=bytes", "--max-seq-len=16")


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=":")
    return lambda name, *flags: subprocess.run(["sh", RECIPES / f"{name}.sh", "corpus", *flags], check=True)


def visits(name, epochs=1):
    stream = ShardStream(RECIPES / f"{name}.yaml", 4, drop_last=False)
    return collections.Counter(flatten(flatten(steps(stream) for _ in range(epochs))))


def test_olmo3_drops_the_low_tiers_and_repeats_the_high(build, tmp_path):
    folders = [
        f"common_crawl-{topic}-{tier:04}" for topic in ("art", "food_and_dining") for tier in range(20)
    ]
    for at, folder in enumerate([*folders, "stack_edu-Python"]):
        texts = [f"row {100 * at + number:05d} of it" for number in range(11)]
        write(tmp_path / f"corpus/{folder}/shard_0/part.jsonl.zst", zstd.compress(jsonl(texts)))
    build("olmo3", *ONE_ROW_EACH)
    seen = visits("olmo3")
    found = [sum(seen[100 * at + number] for number in range(11)) for at in range(41)]
    assert found == [*[0] * 8, 3, 3, *[10] * 6, 20, 20, 40, 70] * 2 + [10]  # Each holds one document out.


def test_fineweb2_repeats_a_document_by_its_cluster(build, tmp_path):
    times = {1: 1, 2: 2, 3: 3, 4: 3, 5: 5, 99: 5, 100: 8, 999: 8, 1000: 1, 70_000: 1}
    for first, language, split in ((0, "fra", "train"), (100, "swh", "train"), (200, "fra", "test")):
        records = [
            {"text": f"row {first + at:05d} of it", "language": language, "minhash_cluster_size": size}
            for at, size in enumerate(times)
        ]
        pq.write_table(
            pa.Table.from_pylist(records), write(tmp_path / f"corpus/{language}_Latn/{split}/0.parquet", b"")
        )
    build("fineweb2", *ONE_ROW_EACH)
    assert visits("fineweb2") == {
        first + at: each for first in (0, 100) for at, each in enumerate(times.values())
    }


def test_tulu_gives_exactly_two_epochs(build, tmp_path):
    sizes = {"team/flan_v2": 200, "team/tulu_hard_coded": 12, "other/math": 60}
    records = [
        {
            "source": source,
            "messages": [
                {"role": "user", "content": f"What is number {number} of {source}?"},
                {"role": "assistant", "content": f"It is {number}."},
            ],
        }
        for source, size in sizes.items()
        for number in range(size)
    ]
    pq.write_table(
        pa.Table.from_pylist(records), write(tmp_path / "corpus/data/train-00000-of-00001.parquet", b"")
    )
    build("tulu", "--max-seq-len=128")
    stream = ShardStream(RECIPES / "tulu.yaml", 4, drop_last=False, with_ids=True)
    seen = collections.defaultdict(collections.Counter)
    for batch in (batch for _ in range(2) for batch in stream):
        for source, row in zip(batch["source_ids"], batch["row_ids"], strict=True):
            seen[stream.source_names[source]][row] += 1
    flan, math, hard_coded = (len(ShardReader(name)) for name in stream.source_names)
    assert {name: sorted(counts.values()) for name, counts in seen.items()} == {
        "out/tulu/flan_v2": [1] * 2 * round(0.3 * flan),
        "out/tulu/math": [2] * math,
        "out/tulu/tulu_hard_coded": [8] * hard_coded,
    }
