"""The whole job, on Beam, with real worker processes."""

import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
import xxhash

from corpora import build, jsonl, make_texts, read_manifest, read_rows, read_texts, snapshot, write
from shardmill.pipelines import build_shards
from shardmill.schemas import BuildError, ConfigError, DataConfig, SourceError


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Two files, one of them large enough to be cut into several tasks."""
    folder = tmp_path_factory.mktemp("corpus")
    write(folder / "a.jsonl", jsonl(make_texts(4000)))
    write(folder / "b.jsonl.gz", gzip.compress(jsonl(make_texts(100, seed=1))))
    return folder


@pytest.fixture(scope="module")
def built(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("built")
    build(corpus, out, num_shards=7)
    return out


@pytest.fixture
def copy(built, out):
    return shutil.copytree(built, out)


def test_the_shards_hold_the_corpus(built):
    assert read_texts(built) == make_texts(4000) + make_texts(100, seed=1)


def test_the_files_are_as_the_format_says(built):
    manifest = read_manifest(built)
    split = manifest["splits"]["train"]
    shards = [f"train/shard-{n:05d}-of-00007.arrow" for n in range(7)]
    assert [file["path"] for file in split["files"]] == [*shards, "train/tail.arrow"]
    assert sorted(os.listdir(built)) == [
        "README.md",
        "build.json",
        "manifest.json",
        "sources.arrow",
        "tokenizer",
        "train",
    ]
    for file in split["files"]:
        data = (built / file["path"]).read_bytes()
        (batch,) = pa.ipc.open_stream(data)
        assert (file["size"], file["checksum"]) == (len(data), f"xxh3_128:{xxhash.xxh3_128_hexdigest(data)}")
        assert batch.num_rows == (split["rows_per_shard"] if file["path"] in shards else split["rows"] % 7)
        assert batch.schema.metadata[b"fingerprint"].decode() == manifest["fingerprint"]
        assert dict(zip(batch.schema.names, batch.schema.types, strict=True)) == {
            "input_ids": pa.list_(pa.uint16(), 64),
            "doc_lengths": pa.list_(pa.uint32()),
            "doc_ids": pa.list_(pa.uint64()),
            "doc_offsets": pa.list_(pa.uint32()),
        }
    assert pa.ipc.open_stream((built / "sources.arrow").read_bytes()).read_all().to_pylist() == [
        {"file": "a.jsonl", "first_doc_id": 0, "records": 4000},
        {"file": "b.jsonl.gz", "first_doc_id": 4000, "records": 100},
    ]


def test_datasets_opens_a_shard(built):
    shard = datasets.Dataset.from_file(str(built / "train/shard-00000-of-00007.arrow"))
    assert shard[0] == read_rows(built)[0]


@pytest.mark.parametrize("workers", [2, 5])
def test_worker_count_and_place_do_not_change_the_bytes(built, corpus, tmp_path, out, workers):
    moved = shutil.copytree(corpus, tmp_path / "moved", copy_function=shutil.copyfile)
    build(moved, out, num_shards=7, workers=workers)
    assert snapshot(out) == snapshot(built)


def test_running_every_task_twice_does_not_change_the_bytes(built, corpus, out):
    build(corpus, out, num_shards=7, beam_options=["--direct_runner_bundle_repeat=1"])
    assert snapshot(out) == snapshot(built)


def test_three_lines_make_a_dataset(tmp_path, out):
    manifest = build(write(tmp_path / "a.txt", b"one\ntwo\nthree\n"), out, max_seq_len=2048)
    assert [file.path for file in manifest.splits["train"].files] == ["train/shard-00000-of-00001.arrow"]
    assert read_texts(out) == ["one", "two", "three"]


def test_the_same_build_again_does_nothing(corpus, copy):
    config = DataConfig(
        data_files=corpus, output_dir=copy, tokenizer_path="bytes", max_seq_len=64, num_shards=7
    )
    before = (copy / "build.json").read_bytes()
    assert build_shards(config).already_built
    assert (copy / "build.json").read_bytes() == before

    (copy / "train/tail.arrow").unlink()
    with pytest.raises(BuildError, match=r"tail.arrow is missing.*--overwrite"):
        build_shards(config)


@pytest.mark.parametrize("worker_python", [None, sys.executable], ids=["own", "named"])
@pytest.mark.integration
def test_the_slow_path_says_how_to_leave_it(source, out, caplog, worker_python):
    with caplog.at_level("INFO", "shardmill"):
        build(source, out, engine="tokenizers", worker_python=worker_python)
    assert "--worker-python" in caplog.text


def test_the_cache_of_a_finished_build_can_still_be_removed(source, tmp_path, out):
    build(source, out)
    assert (tmp_path / ".shardmill-cache").exists()
    build(source, out, remove_cache=True)
    assert not (tmp_path / ".shardmill-cache").exists()


def test_an_edit_that_keeps_the_size_is_not_taken_for_the_same_build(tmp_path, out):
    build(write(tmp_path / "a.txt", b"one"), out)
    with pytest.raises(BuildError, match="--overwrite"):
        build(write(tmp_path / "a.txt", b"two"), out)
    assert read_texts(out) == ["one"]


def test_another_corpus_with_the_same_names_sizes_and_times_is_not_the_same_build(tmp_path, out):
    for name in ("cats", "dogs"):
        os.utime(write(tmp_path / name / "a.txt", name.encode()), (1, 1))
    build(tmp_path / "cats", out)
    with pytest.raises(BuildError, match="--overwrite"):
        build(tmp_path / "dogs", out)


def test_overwrite_replaces_the_dataset_and_nothing_else(source, texts, copy):
    mine = [write(copy / name, b"mine") for name in ("notes.txt", "train/notes.txt", "tokenizer/notes.txt")]
    manifest = build(source, copy, num_shards=2, overwrite=True)
    assert read_texts(copy) == texts
    assert snapshot(copy).keys() == {
        "manifest.json",
        "README.md",
        *(file.path for file in manifest.files()),
        *(str(path.relative_to(copy)) for path in mine),
    }


def test_a_failed_overwrite_leaves_the_old_dataset(built, tmp_path, copy):
    with pytest.raises(SourceError, match="line 1"):
        build(write(tmp_path / "bad.jsonl", b"{"), copy, overwrite=True)
    assert snapshot(copy) == snapshot(built)


@pytest.mark.parametrize(
    "name",
    ["manifest.json", "build.json", "train", "tokenizer/tokenizer.json", "train/shard-00000-of-00001.arrow"],
)
def test_somebody_elses_file_is_never_replaced(source, out, name):
    write(out / name, b"{}")
    with pytest.raises(BuildError, match="choose another --out"):
        build(source, out, overwrite=True)
    assert [path.read_bytes() for path in out.rglob("*") if path.is_file()] == [b"{}"]


def test_a_failure_while_publishing_leaves_only_the_finished_shards(source, texts, copy, monkeypatch):
    replace = Path.replace

    def fail_on_a_shard(self, target):
        if Path(target).parent == copy / "train":
            raise OSError(28, "No space left on device")
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_on_a_shard)
        with pytest.raises(OSError, match="No space"):
            build(source, copy, overwrite=True)
    assert {path.rsplit("/", 3)[0] for path in snapshot(copy)} == {".shardmill-building/finished"}
    build(source, copy, overwrite=True)
    assert json.loads((copy / "build.json").read_bytes())["reused_shards"] == 1
    assert read_texts(copy) == texts


def test_build_json_records_the_run(built, corpus):
    report = json.loads((built / "build.json").read_bytes())
    assert (report["locations"], report["engine"]["name"]) == ([str(corpus)], "gigatoken")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"beam_options": ["b.txt"]}, "put files and other words before it"),
        ({"data_source": "demo"}, "would ignore data_files"),
        ({"worker_python": "/bin/false"}, "no Python with shardmill"),
        ({"shard_size": 100}, "from one row"),
        ({"runner": "NoSuchRunner"}, "there is no runner"),
        ({"beam_options": ["--no_such_option=1"]}, "no option --no_such_option"),
        ({"beam_options": ["--direct_running_mode=multi_processing"]}, "use --runner and --workers"),
    ],
)
def test_impossible_settings_are_refused(source, out, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        build(source, out, **settings)
    assert not out.exists()
