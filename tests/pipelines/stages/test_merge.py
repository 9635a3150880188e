import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpora import build, jsonl, make_texts, snapshot, write
from shardmill.pipelines import build_shards
from shardmill.pipelines.parts import corpus, part_file
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.runners.dask_driver import run_stages
from shardmill.pipelines.stages.tokenize.waves import first_wave
from shardmill.pipelines.storage.disk import Disk
from shardmill.schemas import DataConfig
from stages import force_merging, shrink


@settings(max_examples=12)
@given(fan_in=st.integers(2, 9), val_size=st.sampled_from([0, 40]), limit=st.none() | st.integers(60, 99))
@pytest.mark.integration
def test_merging_does_not_change_the_bytes(stages, tmp_path_factory, fan_in, val_size, limit):
    folder = tmp_path_factory.mktemp("case")
    source = write(folder / "a.jsonl", jsonl([*make_texts(100, words=8), "", "x" * 3000]))
    options = {"val_size": val_size, "max_samples": limit, "num_shards": 5}
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        assert stages.run(source, folder / "direct", **options).merge_rounds == 0
        force_merging(patch, fan_in)
        assert stages.run(source, folder / "merged", **options).merge_rounds > 0
    assert snapshot(folder / "merged") == snapshot(folder / "direct")


def test_the_beam_job_merges_too(tmp_path, monkeypatch, out):
    for number in range(9):
        write(tmp_path / f"in/{number}.jsonl", jsonl(make_texts(20, number)))
    build(tmp_path / "in", tmp_path / "direct")
    force_merging(monkeypatch, 2)
    config = DataConfig(data_files=tmp_path / "in", output_dir=out, tokenizer_path="bytes", max_seq_len=64)
    assert build_shards(config).report["merge_rounds"] == 3
    assert snapshot(out) == snapshot(tmp_path / "direct")


@pytest.mark.integration
def test_reads_grow_as_n_log_n_and_no_task_reads_more_parts(stages, tmp_path, monkeypatch):
    shrink(monkeypatch, 1000, 4000, 1000)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 1000)
    force_merging(monkeypatch, 8)
    reads, read_spans = [], Disk.read_spans
    monkeypatch.setattr(
        Disk, "read_spans", lambda self, spans: reads.append(len(spans)) or read_spans(self, spans)
    )
    totals = []
    for size in (1, 8):
        source = write(tmp_path / f"{size}.txt", b"".join(b"%049d\n" % n for n in range(1200 * size)))
        stages.run(source, tmp_path / f"{size}", shard_size=2048)
        totals.append(sum(reads))
        assert max(reads) <= 8
        reads.clear()
    assert totals[1] < 8 * 2 * totals[0]  # Without merging, it is 64 times as many.


def test_no_task_carries_a_list_of_parts_or_reads_more_than_128(stages, tmp_path, out, monkeypatch):
    shrink(monkeypatch, 10**6, 1, 3000)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 3000)
    force_merging(monkeypatch, 10**6)
    context, opened = stages.prepare(write(tmp_path / "a.txt", (b"x" * 99 + b"\n") * 600), out, num_shards=20)
    sizes = []

    def run(stage, work, tasks):
        for task in tasks:
            sizes.append(len(pickle.dumps(task)))
            yield work(context, task)

    run_stages(context, first_wave(context, opened.listing.tasks, 1), run)
    assert sum(path.stat().st_size > 0 for path in tmp_path.glob("out.cache/parts/*.part")) == 600
    assert max(sizes) < 3 * 600
    assert max(each.length for each in corpus.group_parts(PartList("", 1, 0, 400_000))) == 128


def test_keys_that_are_not_evenly_spread_are_still_found(stages, source, tmp_path, monkeypatch):
    shrink(monkeypatch, 10**6, 10**6)
    stages.run(source, tmp_path / "expected")
    monkeypatch.setattr(
        part_file, "_window", lambda part, low, high: range(part.records // 2, part.records // 2 + 9)
    )
    stages.run(source, tmp_path / "missed")
    assert snapshot(tmp_path / "missed") == snapshot(tmp_path / "expected")
