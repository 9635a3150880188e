"""`BuildShards` and `WriteShards` in a user's own pipeline."""

import collections
import json
import random
import tracemalloc

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from corpora import (
    build,
    jsonl,
    make_texts,
    read_documents,
    read_manifest,
    read_texts,
    run_cli,
    snapshot,
    write,
)
from partitions import read_partitions
from shardmill.pipelines import BuildShards, WriteShards
from shardmill.pipelines.parts import corpus, part_file
from shardmill.pipelines.runtime import events
from shardmill.pipelines.stages import spool
from shardmill.pipelines.stages.tokenize import reading
from shardmill.pipelines.stages.write import shards as writing
from shardmill.schemas import BuildError, ConfigError, DataConfig, Manifest, SourceError
from stages import force_merging

pytestmark = pytest.mark.integration


def new_pipeline(*flags):
    """On the DirectRunner's Python engine, by name, since plain `DirectRunner` tries to download another."""
    return beam.Pipeline(FnApiRunner(), PipelineOptions(list(flags)))


def config_for(out, **settings):
    defaults = {"tokenizer_path": "bytes", "max_seq_len": 64, "cache_dir": f"{out}.cache"}
    return DataConfig(output_dir=out, **defaults | settings)


def write_shards(elements, out, *flags, **settings):
    """Also checks that the transform gives the stored manifest, once."""
    with new_pipeline(*flags) as pipeline:
        kept = pipeline | beam.Create(elements) | beam.Filter(lambda element: element != "drop me")
        expect_the_manifest(kept | WriteShards(config_for(out, **settings)), out)
    return read_manifest(out)


def expect_the_manifest(manifests, out):
    assert_that(manifests | beam.Map(lambda manifest: manifest == Manifest.read(out)), equal_to([True]))


@pytest.mark.parametrize(
    "settings", [{"num_shards": 3}, {"packing": "best-fit", "val_size": 9, "max_samples": 150}], ids=str
)
def test_build_shards_gives_the_command_lines_bytes(tmp_path, out, settings):
    for number in range(4):
        write(tmp_path / f"in/{number}.jsonl", jsonl(make_texts(50, number)))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    run_cli(
        "build", tmp_path / "in", "--out", tmp_path / "cli", "--tokenizer=bytes", "--max-seq-len=64", *flags
    )
    build_ids = set()
    for _ in range(2):  # The second time there is nothing to do.
        with new_pipeline("--direct_runner_bundle_repeat=1") as pipeline:
            config = config_for(out, data_files=tmp_path / "in", **settings)
            expect_the_manifest(pipeline | BuildShards(config), out)
        assert snapshot(out) == snapshot(tmp_path / "cli") != {}
        assert not (out / ".shardmill-building").exists()
        build_ids.add(json.loads((out / "build.json").read_bytes())["build_id"])
    assert len(build_ids) == 1


def test_the_same_elements_give_the_same_bytes_in_any_order_and_bundles(tmp_path, texts, monkeypatch):
    elements, settings = (
        [*texts, *texts[:20], *["again"] * 30, "", "drop me"],
        {"num_shards": 3, "val_size": 5},
    )
    manifest = write_shards(elements, tmp_path / "first", **settings)
    stored = read_texts(tmp_path / "first") + read_texts(tmp_path / "first", "validation")
    copies = manifest["counts"]["skipped"].get("validation_copy", 0)
    assert set(stored) == {*texts, "again"}
    assert (len(stored) + copies, manifest["counts"]["records"]) == (250, 251)
    assert not collections.Counter(stored) - collections.Counter(elements)
    assert run_cli("verify", tmp_path / "first").returncode == 0
    assert "PCollection" in run_cli("verify", tmp_path / "first", "--source").stderr

    random.Random(0).shuffle(elements)
    write_shards(elements, tmp_path / "threads", "--direct_num_workers=3", **settings)
    monkeypatch.setattr(spool, "RUN_BYTES", 3000)
    monkeypatch.setattr(spool, "MAX_PIECE_BYTES", 9000)
    monkeypatch.setattr(part_file, "PART_BYTES", 4000)
    force_merging(monkeypatch, 4)
    as_dicts = [
        each if each == "drop me" else {"id": number, "text": each} for number, each in enumerate(elements)
    ]
    write_shards(as_dicts, tmp_path / "merged", "--direct_runner_bundle_repeat=1", **settings)
    assert snapshot(tmp_path / "threads") == snapshot(tmp_path / "merged") == snapshot(tmp_path / "first")


def test_the_order_of_elements_is_pinned(out):
    """A later release has to give these very rows."""
    manifest = write_shards(["one", "two", "two", "three", "", "four"], out)
    assert read_texts(out) == ["four", "three", "one", "two", "two"]
    assert manifest["fingerprint"] == "b50cf7cf034ef9d284a9d41d3cc32213"


def test_the_shuffle_spreads_the_copies_of_an_element(out, monkeypatch):
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 500)
    write_shards([*map(str, range(1000, 2000)), *["copy"] * 1000], out)
    is_copy = np.array([bytes(ids[:-1]) == b"copy" for ids in read_documents(out).values()])
    assert all(0.3 < stretch.mean() < 0.7 for stretch in np.split(is_copy, 10))


def test_the_same_pipeline_again_does_nothing_and_other_elements_need_overwrite(out):
    write_shards(["a", "b"], out)
    before = (out / "build.json").read_bytes()
    write_shards(["b", "a"], out, "--direct_runner_bundle_repeat=1")
    assert (out / "build.json").read_bytes() == before
    assert not (out / ".shardmill-building").exists()
    with pytest.raises(BuildError, match="already holds a dataset"):
        write_shards(["a", "b", "b"], out)
    assert sorted(read_texts(out)) == ["a", "b"]
    write_shards(["a", "b", "b"], out, overwrite=True)
    assert sorted(read_texts(out)) == ["a", "b", "b"]
    assert not (out / ".shardmill-building").exists()


def test_a_bad_element_is_named_or_counted(out):
    elements = [
        {"doc": {"Body": "a"}},
        beam.Row(doc={"body": "b"}),
        b"c",
        beam.Row(doc={"body": "d\ud800"}),  # Beam cannot encode it as a plain string.
        {"doc": None},
        None,
        7,
        b"\xff",
    ]
    with pytest.raises(SourceError, match=r"the element 7: .* not text"):
        write_shards(elements[:-1], out, text_column="doc.body")
    counts = write_shards(elements, out, text_column="doc.body", on_error="skip")["counts"]
    assert sorted(read_texts(out)) == ["a", "b", "c", "d\ufffd"]
    assert counts["skipped"] == {"empty": 2, "not_text": 1, "bad_encoding": 1}


@pytest.mark.parametrize(
    ("elements", "cause"),
    [([{"content": "a"}], "columns found are 'content'"), (["drop me"], "0 records read")],
)
def test_a_pcollection_without_text_is_an_error(out, elements, cause):
    with pytest.raises(SourceError, match=cause):
        write_shards(elements, out)
    assert not (out / "manifest.json").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"shuffle": False}, "no order"),
        ({"max_samples": 5}, "takes no max_samples"),
        ({"max_tokens": 5}, "takes no max_tokens"),
        ({"data_files": "a.txt"}, "only its PCollection"),
        ({"dry_run": True}, "for build_shards"),
        ({"shard_size": 10}, "from one row"),
    ],
)
def test_what_cannot_work_is_refused_before_the_pipeline_runs(out, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        new_pipeline() | beam.Create(["a"]) | WriteShards(config_for(out, **settings))
    assert snapshot(out) == {}


def test_each_transform_names_the_other_where_that_is_meant(source, out):
    with pytest.raises(ConfigError, match="use BuildShards"):
        new_pipeline() | WriteShards(config_for(out))
    with pytest.raises(ConfigError, match="use WriteShards"):
        new_pipeline() | beam.Create(["a"]) | BuildShards(config_for(out, data_files=source))


def test_a_pipeline_that_never_runs_is_in_nobodys_way(source, texts, out):
    new_pipeline() | BuildShards(config_for(out, data_files=source))
    build(source, out)
    assert read_texts(out) == texts
    assert not (out / ".shardmill-building").exists()


def test_ten_times_the_elements_have_the_same_peak_on_the_direct_runner(tmp_path, monkeypatch):
    for module, name in ((spool, "RUN_BYTES"), (spool, "MAX_PIECE_BYTES"), (part_file, "PART_BYTES")):
        monkeypatch.setattr(module, name, 2**21)
    monkeypatch.setattr(reading, "BATCH_CHARACTERS", 2**16)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 2**19)
    monkeypatch.setattr(writing, "WRITER_TOKENS", 2**18)
    peaks = []
    for count in (40, 400):
        pipeline = new_pipeline()
        pages = (
            pipeline
            | beam.Impulse()
            | beam.FlatMap(lambda _, n: (f"{at:9} " * 10**4 for at in range(n)), count)
        )
        pages | WriteShards(config_for(tmp_path / str(count), shard_size="500kB", max_seq_len=2048))
        tracemalloc.start()
        pipeline.run().wait_until_finish()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.2 * 360 * 10**5  # A fifth of the text that was added.


def test_sliding_windows_and_one_folder_for_two_transforms_are_refused(out):
    texts = new_pipeline() | beam.Create(["a"])
    with pytest.raises(ConfigError, match="sliding windows"):
        texts | beam.WindowInto(beam.window.SlidingWindows(10, 5)) | WriteShards(config_for(out))
    texts | "One" >> WriteShards(config_for(out))
    with pytest.raises(ConfigError, match="already builds"):
        texts | "Two" >> WriteShards(config_for(out))


def test_nested_rows_and_odd_keys_are_read_and_a_refusal_leaves_nothing(out):
    elements = [{"doc": {"body": "b"}, None: []}, beam.Row(doc=beam.Row(body="a")), {1: "c"}]
    with pytest.raises(SourceError, match=r"33.3% of the corpus would be lost.* no column 'doc.body'"):
        write_shards(elements, out, text_column="doc.body")
    counts = write_shards(elements, out, text_column="doc.body", on_error="skip")["counts"]
    assert (sorted(read_texts(out)), counts["skipped"]) == (["a", "b"], {"missing_text": 1})
    with pytest.raises(BuildError, match="already holds"):
        write_shards(elements[:1], out, text_column="doc.body", on_error="skip")
    assert not (out / ".shardmill-building").exists()


def test_elements_are_partitioned_by_their_columns_and_lengths_in_any_order(stages, texts, tmp_path, out):
    stages.run(
        write(tmp_path / "old.jsonl", jsonl(f"{text}." for text in texts[:10])),
        tmp_path / "old",
        dedup="exact",
    )
    elements = [{"text": text} | ({"topic": f"t{at % 3}"} if at % 4 else {}) for at, text in enumerate(texts)]
    template = (
        "{{ topic | default('none') }}/{{ 'long' if _tokens > 100 else 'short' }}/{{ text[-1] == ';' }}"
    )
    options = {
        "partition_by": template,
        "template": "{{ text }}.",
        "dedup": "exact",
        "dedup_against": tmp_path / "old",
    }
    write_shards(elements, out, **options)
    found = [
        (name, bytes(ids[:-2]).decode())
        for (name, _), each in read_partitions(out).items()
        for ids in each.values()
    ]
    assert sorted(found) == sorted(
        (
            f"{each.get('topic', 'none')}/{'long' if len(text.encode()) > 98 else 'short'}/{text[-1] == ';'}",
            text,
        )
        for each, text in zip(elements[10:], texts[10:], strict=True)
    )
    write_shards(elements[::-1], tmp_path / "reversed", **options)
    assert snapshot(tmp_path / "reversed") == snapshot(out)


def test_a_head_start_and_long_stretches_count_each_task_once_and_change_no_byte(tmp_path, out, monkeypatch):
    texts = [f"{number:9} " * 300 for number in range(3000)]  # Enough for a head start on two workers.
    source = write(tmp_path / "a.jsonl", jsonl(texts))
    reads, stretches, plan_writers = [], [], writing.plan_writers
    monkeypatch.setattr(writing, "WRITER_TOKENS", 1)
    monkeypatch.setattr(events, "listeners", [reads.append])
    monkeypatch.setattr(
        writing,
        "plan_writers",
        lambda *args: stretches.append(list(plan_writers(*args))) or stretches[-1],
    )
    build(source, out, workers=2, num_shards=64)
    assert sum(each.documents for each in reads if isinstance(each, events.Read)) == len(texts)
    monkeypatch.setattr(writing, "_MOST_SHARDS_IN_LONG_STRETCH", 1)
    build(source, tmp_path / "short", workers=1, num_shards=64)
    assert len(stretches[0]) <= 17
    assert len(stretches[1]) >= 64
    assert snapshot(out) == snapshot(tmp_path / "short")
    assert sorted(read_texts(out)) == sorted(texts)
