"""Input, cache and output in object stores: GCS by an emulator, and S3 by SeaweedFS."""

import gzip

import pytest

from corpora import build, jsonl, make_texts, run_cli, snapshot, write
from layouts import parquet
from shardmill.loader import ShardReader
from shardmill.pipelines import LocalLineTextSource
from shardmill.pipelines.stages.commit import publish
from shardmill.pipelines.storage.base import storage_for
from shardmill.schemas import BuildError, ConfigError, SourceError
from stages import force_merging, replace_in_job, shrink

pytestmark = pytest.mark.integration

FILES = {
    "a.jsonl": jsonl(make_texts(60)),
    "deep/b [1].jsonl.gz": gzip.compress(jsonl(make_texts(20, 1))),
    "deep/c.parquet": parquet({"text": make_texts(20, 2)}),
    "deep/empty.txt": b"",
    "README.md": b"about",
}


@pytest.fixture(params=["gcs", pytest.param("s3", marks=pytest.mark.integration)])
def store(request, tmp_path):
    folder = request.getfixturevalue(f"on_{request.param}")
    for name, data in FILES.items():
        folder.put(f"in/{name}", data)
        write(tmp_path / "in" / name, data)
    return folder


def test_a_build_in_a_store_has_the_local_bytes_and_is_not_done_twice(store, stages, tmp_path, out):
    stages.run(tmp_path / "in", out, val_size=5, max_seq_len=2048)
    words = ["build", f"{store.url}/in/", "--out", f"{store.url}/out", "--tokenizer=bytes", "--val-size=5"]
    first = run_cli(*words)
    assert f"in {store.url}/.shardmill-cache" in first.stdout, first.stderr
    assert store.snapshot("out") == snapshot(out)
    assert "nothing to do" in run_cli(*words).stdout
    assert (
        ShardReader(f"{store.url}/out")[0]["input_ids"].tolist() == ShardReader(out)[0]["input_ids"].tolist()
    )
    assert store.snapshot("out") == snapshot(out)


def test_pieces_and_merges_in_a_store_give_the_local_bytes(store, stages, tmp_path, out, monkeypatch):
    shrink(monkeypatch, 4000, 8000, 4000)
    monkeypatch.setattr("shardmill.pipelines.parts.corpus.BUCKET_TOKENS", 4000)
    stages.run(tmp_path / "in", out, num_shards=3)
    force_merging(monkeypatch, 4)
    options = {"num_shards": 3, "block_size": 1000, "cache_dir": f"{store.url}/cache"}
    assert stages.run(f"{store.url}/in", f"{store.url}/out", **options).merge_rounds
    assert store.snapshot("out") == snapshot(out)

    store.put("in/deep/empty.txt", b"now a text")
    again = stages.run(f"{store.url}/in", tmp_path / "local", remove_cache=True, **options)
    assert (again.manifest.counts.documents, again.reused_documents) == (101, 100)
    assert len(store.names("cache")) == 1 + 1  # the old empty.txt's part and its metadata


@pytest.mark.parametrize(
    "path", ["in/a.jsonl", "in/deep", "in/**/*.gz", "in/*/c.parquet", "in/deep/b [1].jsonl.gz"]
)
def test_a_url_stands_for_what_the_same_path_does(store, tmp_path, path):
    there, here = LocalLineTextSource(f"{store.url}/{path}"), LocalLineTextSource(f"{tmp_path}/{path}")
    assert list(there.iter_texts()) == list(here.iter_texts())
    assert there.source_fingerprint() == here.source_fingerprint()


def test_a_missing_or_changed_object_is_named(store):
    with pytest.raises(SourceError, match="nothing does not exist"):
        LocalLineTextSource(f"{store.url}/nothing")
    source = LocalLineTextSource(f"{store.url}/in/a.jsonl")
    store.put("in/a.jsonl", FILES["a.jsonl"].replace(b"mill", b"MILL"))
    with pytest.raises(SourceError, match="changed during the build"):
        list(source.iter_texts())


def test_publishing_is_shared_among_tasks(store, stages, tmp_path, out, monkeypatch):
    sizes, copy_files = [], publish.copy_files
    monkeypatch.setattr(publish, "FILES_PER_COPIER", 4)
    replace_in_job(monkeypatch, copy_files, lambda *args: sizes.append(len(args[1])) or copy_files(*args))
    stages.run(tmp_path / "in", f"{store.url}/out", num_shards=6)
    stages.run(tmp_path / "in", out, num_shards=6)
    assert store.snapshot("out") == snapshot(out)
    assert (max(sizes), sum(sizes)) == (4, len(snapshot(out)))  # With build.json, and without the manifest.


def test_a_failed_upload_is_tried_again_and_then_reported(store, stages, tmp_path, out, monkeypatch):
    files = storage_for(store.url)._files
    upload, failures = files.pipe_file, [ConnectionResetError()] * 5

    def flaky(path, data):
        if "shard-00000" in path and failures:
            raise failures.pop()
        upload(path, data)

    monkeypatch.setattr(files, "pipe_file", flaky)
    monkeypatch.setattr("shardmill.schemas.io.retry._FIRST_WAIT_SECONDS", 0)
    with pytest.raises(BuildError, match=r"cannot reach .*shard-00000.*4 time"):
        stages.run(tmp_path / "in", f"{store.url}/out")
    assert "manifest.json" not in store.names("out")
    assert stages.run(tmp_path / "in", f"{store.url}/out").reused_documents == 100
    stages.run(tmp_path / "in", out)
    assert store.snapshot("out") == snapshot(out)


@pytest.mark.parametrize(
    "url", ["https://host/x", "s3://key:hidden@bucket/x", "gs://bucket/x*", "s3://", "s3:/bucket/x"]
)
def test_an_output_that_cannot_work_is_refused(source, url):
    with pytest.raises(ConfigError) as error:
        build(source, url)
    assert "hidden" not in str(error.value)
