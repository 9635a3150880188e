"""Limits, the validation split and --on-error skip."""

import gzip
import itertools
import threading
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpora import build, jsonl, make_texts, read_texts, snapshot, write
from layouts import parquet
from shardmill.pipelines import SOURCE_REGISTRY
from shardmill.pipelines.parts import corpus
from shardmill.pipelines.sources.formats import lines
from shardmill.pipelines.stages.tokenize import waves
from shardmill.schemas import ConfigError, SourceError
from stages import replace_in_job, shrink


@settings(max_examples=40)
@given(
    texts=st.lists(st.text("abé", max_size=30), max_size=30),
    max_samples=st.none() | st.integers(1, 20),
    max_tokens=st.integers(2, 300),
    task_bytes=st.integers(30, 400),
)
def test_a_limit_keeps_the_longest_prefix_and_counts_only_that(
    stages, tmp_path_factory, texts, max_samples, max_tokens, task_bytes
):
    folder, texts = tmp_path_factory.mktemp("case"), ["x", *texts]
    source = write(folder / "a.jsonl", jsonl(texts))
    for name, size in (("cut", task_bytes), ("whole", 10**6)):
        with pytest.MonkeyPatch.context() as patch:
            shrink(patch, size, size)
            counts = stages.run(
                source, folder / name, max_samples=max_samples, max_tokens=max_tokens
            ).manifest.counts

    documents = [text for text in texts if text][:max_samples]
    totals = itertools.accumulate(len(text.encode()) + 1 for text in documents)
    kept = [text for text, total in zip(documents, totals, strict=True) if total <= max_tokens]
    assert read_texts(folder / "cut") == kept
    assert [text for text in texts[: counts.records] if text] == kept
    assert snapshot(folder / "cut") == snapshot(folder / "whole")


def test_a_limit_reads_little_more_than_it_needs(site, stages, out, monkeypatch):
    shrink(monkeypatch, 2000, 10**6)
    urls = [
        site.put(f"{number}.jsonl.gz", gzip.compress(jsonl(make_texts(50, number)))) for number in range(100)
    ]
    stages.run(urls, out, max_samples=520)
    read = [request for request in site.requests if request.headers["Range"] != "bytes=0-0"]
    assert 11 <= len(read) <= 14


def waves_of(stages, monkeypatch, source, out, **options):
    """How many tasks each has."""
    sizes, list_tasks = [], waves.list_tasks
    replace_in_job(
        monkeypatch, list_tasks, lambda *args: sizes.append(len(args[1].tasks)) or list_tasks(*args)
    )
    stages.run(source, out, **options)
    return list(filter(None, sizes))


@pytest.mark.parametrize(("max_tokens", "first_wave"), [(60_000, 6), (300, 2), (100, 1)])
def test_a_limit_starts_on_all_cores_that_it_can_need(
    stages, tmp_path, out, monkeypatch, max_tokens, first_wave
):
    for number in range(12):
        write(tmp_path / f"in/{number:02}.jsonl.gz", gzip.compress(jsonl(make_texts(300, number, words=5))))
    assert (
        waves_of(stages, monkeypatch, tmp_path / "in", out, cores=6, max_tokens=max_tokens)[0] == first_wave
    )


def test_a_limit_is_reached_past_a_long_stretch_without_text(stages, tmp_path, out, monkeypatch):
    write(tmp_path / "in/000.txt", b"a\n" * 999)
    for number in range(1, 200):
        write(tmp_path / f"in/{number:03}.txt", b"\n" * 2000 if number < 150 else b"b\n")
    assert len(waves_of(stages, monkeypatch, tmp_path / "in", out, max_samples=1000)) < waves.MAX_WAVES
    assert read_texts(out) == ["a"] * 999 + ["b"]


@pytest.mark.parametrize("is_picklable", [True, False])
def test_a_limit_goes_on_through_a_plug_ins_stretches(stages, out, monkeypatch, is_picklable):
    class Pair(NamedTuple):
        first: int

        def iter_texts(self):
            return map(str, (self.first, self.first + 1))

    class Pairs(Pair):
        def split(self):
            return map(Pair, range(0, 10**18 if is_picklable else 400, 2))

        def source_fingerprint(self):
            return "pairs"

    monkeypatch.setitem(
        SOURCE_REGISTRY, "pairs", lambda config: Pairs(0 if is_picklable else threading.Lock())
    )
    stages.run([], out, data_source="pairs", max_samples=151)
    assert read_texts(out) == list(map(str, range(151)))


def test_a_bad_record_matters_only_within_the_limit(stages, tmp_path):
    source = write(tmp_path / "a.jsonl", jsonl("abc") + b"{\n" + jsonl("d"))
    assert stages.run(source, tmp_path / "three", max_samples=3).manifest.counts.records == 3
    with pytest.raises(SourceError, match="line 4"):
        stages.run(source, tmp_path / "four", max_samples=4)


@pytest.mark.parametrize(
    ("options", "cause"), [({"max_tokens": 2}, "first document alone"), ({"val_size": 2}, "only 2 distinct")]
)
def test_settings_that_leave_nothing_to_train_on_are_refused(stages, tmp_path, out, options, cause):
    with pytest.raises(ConfigError, match=cause):
        stages.run(write(tmp_path / "a.jsonl", jsonl(["one", "two", "one"])), out, **options)


def test_no_validation_text_is_in_any_seeds_training_split(stages, texts, tmp_path, monkeypatch):
    shrink(monkeypatch, 30_000, 30_000, 30_000)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 3000)
    write(tmp_path / "in/a.jsonl", jsonl(texts))
    write(tmp_path / "in/b.jsonl", jsonl(texts[::-1] * 2))
    for seed in (0, 1):
        manifest = stages.run(tmp_path / "in", tmp_path / f"{seed}", val_size=30, seed=seed).manifest
    validation = read_texts(tmp_path / "0", "validation")
    assert len(validation) == len(set(validation)) == 30
    assert read_texts(tmp_path / "1", "validation") == validation
    assert sorted(read_texts(tmp_path / "1")) == sorted(list(set(texts) - set(validation)) * 3)
    assert manifest.counts.skipped == {"validation_copy": 60}
    assert (manifest.counts.records, manifest.counts.documents) == (600, 540)


def test_skipping_counts_bad_records_by_reason_and_lists_them(stages, tmp_path, out, monkeypatch):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 100)
    bad = [b"{\n", b'{"text": 1}\n', b'{"text": "\xff"}\n', jsonl(["x" * 500])]
    write(
        tmp_path / "in/a.jsonl",
        b"".join(jsonl([f"{n}"]) + line for n, line in enumerate(bad)) + b'{"text": "cu',
    )
    write(tmp_path / "in/b.jsonl.gz", b"not an archive")
    write(tmp_path / "in/c.parquet", parquet({"text": ["lost"]})[:-9])
    write(tmp_path / "in/d.txt", b"last")
    manifest = stages.run(tmp_path / "in", out, on_error="skip").manifest
    assert read_texts(out) == ["0", "1", "2", "3", "last"]
    assert [(bad.file, bad.record, bad.reason) for bad in manifest.bad_records] == [
        ("a.jsonl", 2, "malformed"),
        ("a.jsonl", 4, "not_text"),
        ("a.jsonl", 6, "bad_encoding"),
        ("a.jsonl", 8, "too_large"),
        ("a.jsonl", 9, "malformed"),
        ("b.jsonl.gz", 1, "damaged_file"),
        ("c.parquet", 1, "damaged_file"),
    ]
    assert manifest.counts.skipped == {
        "malformed": 2,
        "not_text": 1,
        "bad_encoding": 1,
        "too_large": 1,
        "damaged_file": 2,
    }


def test_half_an_archive_is_a_counted_loss_but_a_failed_checksum_is_fatal(stages, tmp_path):
    texts = make_texts(4000)
    archive = gzip.compress(jsonl(texts))
    source = write(tmp_path / "a.jsonl.gz", archive[: len(archive) // 2])
    manifest = stages.run(source, tmp_path / "half", on_error="skip", max_seq_len=2048).manifest
    kept = read_texts(tmp_path / "half")
    assert kept == texts[: len(kept)]
    assert [(bad.record, bad.reason) for bad in manifest.bad_records] == [(len(kept) + 1, "damaged_file")]

    write(source, archive[:-8] + bytes(4) + archive[-4:])
    with pytest.raises(SourceError, match="No part of it can be trusted"):
        stages.run(source, tmp_path / "checksum", on_error="skip")


def test_the_beam_job_chooses_the_same_documents(stages, tmp_path, out):
    texts = make_texts(4000)
    source = write(tmp_path / "a.jsonl", b"{\n" + jsonl(texts))
    options = {"max_samples": "3k", "val_size": 50, "on_error": "skip", "num_shards": 3}
    manifest = build(source, out, workers=2, **options)
    assert sorted(read_texts(out) + read_texts(out, "validation")) == sorted(texts[:3000])
    assert manifest == stages.run(source, tmp_path / "stages", **options).manifest
