"""Sizes far from the usual. Memory is counted in allocated bytes, which do not depend on the machine."""

import gzip
import tracemalloc

import numpy as np
import pytest

from corpora import EOS, jsonl, make_texts, write
from shardmill.loader import ShardReader
from shardmill.pipelines.parts import corpus, part_file
from shardmill.pipelines.stages.tokenize import reading
from shardmill.pipelines.stages.write import shards as writing

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("word", ["abcdefg ", "abcdefgh"])
def test_a_document_of_64_million_characters_builds(stages, tmp_path, out, word):
    text = word * 8_000_000
    stages.run(write(tmp_path / "a.jsonl", jsonl([text])), out, max_seq_len=2**16)
    reader = ShardReader(out)
    ids = np.concatenate([row["input_ids"] for row in reader])
    assert np.array_equal(ids[: len(text)], np.frombuffer(text.encode(), np.uint8))
    assert ids[len(text)] == EOS


def test_ten_times_the_text_in_one_archive_has_the_same_peak(stages, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BATCH_CHARACTERS", 2**16)
    monkeypatch.setattr(part_file, "PART_BYTES", 2**20)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 2**19)
    monkeypatch.setattr(writing, "WRITER_TOKENS", 2**18)
    block = gzip.compress(jsonl(make_texts(1000, words=200)))
    peaks = []
    for number, copies in enumerate((1, 1, 10)):  # The first run loads the engine.
        source = write(tmp_path / f"{number}.jsonl.gz", block * copies)
        tracemalloc.start()
        stages.run(source, tmp_path / f"{number}", shard_size="500kB", max_seq_len=2048)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
