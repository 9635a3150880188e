"""What is tokenized again, and what is not."""

import gzip
import os
import random

import pytest

from corpora import jsonl, make_texts, read_texts, snapshot, write
from shardmill.pipelines.parts import corpus
from shardmill.pipelines.parts.cache import TokenCache
from shardmill.pipelines.sources import tasks
from shardmill.pipelines.tokenizer import CheckedEncoder
from shardmill.schemas import BuildError, SourceError
from stages import Stages, shrink


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach the tokenizer."""
    seen, encode = [], CheckedEncoder.encode

    def watched(self, texts):
        seen.extend(texts)
        return encode(self, texts)

    monkeypatch.setattr(CheckedEncoder, "encode", watched)
    return seen


@pytest.fixture
def again(stages, tmp_path, encoded, monkeypatch):
    """Builds with one cache. Checks the bytes against a build without it, and returns what was tokenized."""
    shrink(monkeypatch, 10**4, 8000, 10**4)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 10**4)

    def build(source, **settings):
        out = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        stages.run(source, out / "clean", **settings)
        encoded.clear()
        stages.run(source, out / "cached", cache_dir=tmp_path / "cache", **settings)
        assert snapshot(out / "cached") == snapshot(out / "clean")
        return list(encoded)

    return build


@pytest.fixture
def archive(tmp_path, texts):
    return write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(texts)))


def cached(tmp_path, kind):
    """In the order of their first records."""
    return sorted(tmp_path.glob(f"cache/parts/*.{kind}"), key=lambda path: int(path.stem.split("-")[1]))


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_settings_that_do_not_shape_tokens_tokenize_nothing(again, source, texts):
    assert sorted(again(source)) == sorted(texts)
    for settings in (
        {"max_seq_len": 100, "num_shards": 3, "seed": 1, "val_size": 9},
        {"shuffle": False, "bos": True, "eos": False, "on_error": "skip"},
        {"max_samples": 50},
    ):
        assert again(source, **settings) == []


@pytest.mark.integration
def test_settings_that_shape_tokens_do_not_meet_old_ones(stages, tmp_path, encoded):
    source = write(tmp_path / "a.jsonl", b'{"text": "a<|endoftext|>a", "title": "b"}\n')
    parsing = Stages(tmp_path / "parsing", tokenizer_path="bytes", special_tokens="parse")
    reference = Stages(tmp_path / "reference", tokenizer_path="bytes", engine="tokenizers")
    builds = [(stages, {}), (stages, {"text_column": "title"}), (parsing, {}), (reference, {}), (stages, {})]
    counts = []
    for number, (each, settings) in enumerate(builds):
        each.run(source, tmp_path / f"{number}", cache_dir=tmp_path / "cache", **settings)
        counts.append(len(encoded))
    assert counts == [1, 2, 3, 4, 4]


def test_an_edited_added_or_removed_file_redoes_only_itself(again, tmp_path):
    files = [write(tmp_path / f"in/{n}.jsonl", jsonl(make_texts(50, n))) for n in range(4)]
    again(tmp_path / "in")
    write(files[1], jsonl(["edited"]))
    assert again(tmp_path / "in") == ["edited"]
    write(tmp_path / "in/00.jsonl", jsonl(["added"]))
    assert again(tmp_path / "in") == ["added"]
    files[2].unlink()
    assert again(tmp_path / "in") == []


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(again, tmp_path):
    for text in ("one", "two"):
        os.utime(source := write(tmp_path / "a.txt", text.encode()), (1, 1))
        assert again(source) == [text]


def test_among_many_small_files_a_change_redoes_only_its_group(again, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "GROUP_BYTES", 2**15)
    for n in range(300):
        write(tmp_path / f"in/{n}.txt", f"text {n}".encode())
    again(tmp_path / "in")
    write(tmp_path / "in/100a.txt", b"added")
    (tmp_path / "in/200.txt").unlink()
    assert "added" in (redone := again(tmp_path / "in"))
    assert len(redone) < 60


def test_a_restart_goes_on_inside_a_compressed_file(again, archive, texts, tmp_path):
    again(archive)
    for path in cached(tmp_path, "meta")[-3:]:
        path.unlink()
    redone = again(archive)
    assert 0 < len(redone) < len(texts) / 3
    assert redone == texts[-len(redone) :]


def test_a_higher_limit_goes_on_from_a_lower_one(again, archive, texts):
    redone = [again(archive, **limit) for limit in ({"max_samples": 30}, {"max_samples": 90}, {})]
    assert all(redone)
    assert [text for each in redone for text in each] == texts


@pytest.mark.parametrize("kind", ["part", "meta"])
def test_a_damaged_part_alone_is_made_again(again, archive, texts, tmp_path, kind):
    again(archive)
    rng, path = random.Random(0), cached(tmp_path, kind)[3]
    size = path.stat().st_size
    harms = [
        path.unlink,
        lambda: os.truncate(path, size // 2),
        *[lambda: flip_a_bit(path, rng.randrange(size))] * 4,
    ]
    for harm in harms:
        harm()
        assert 0 < len(again(archive)) < len(texts) / 5


@pytest.mark.parametrize("at", [-1, 24], ids=["a token", "a document's id"])
def test_a_part_damaged_during_the_build_publishes_nothing(stages, source, tmp_path, out, at):
    def harm(stage):
        if stage == "Count":
            flip_a_bit(cached(tmp_path, "part")[0], at)

    with pytest.raises(BuildError, match="the same command will make it again"):
        stages.run(source, out, harm, cache_dir=tmp_path / "cache")
    assert not (out / "manifest.json").exists()


def test_parts_that_the_source_no_longer_gives_are_not_joined_to_new_ones(
    stages, site, tmp_path, monkeypatch
):
    shrink(monkeypatch, 10**6)
    monkeypatch.setattr("stand_in.etag", lambda data: '"never changes"')
    stages.run(
        site.put("a.txt", b"old\n" * 50), tmp_path / "old", cache_dir=tmp_path / "cache", max_samples=20
    )
    stages.run(site.put("a.txt", b"new\n" * 50), tmp_path / "new", cache_dir=tmp_path / "cache")
    assert read_texts(tmp_path / "new") == ["new"] * 50


def test_a_file_with_no_version_is_never_taken_from_the_cache(stages, site, tmp_path, monkeypatch, out):
    monkeypatch.setattr("stand_in.etag", lambda data: "")
    for text in ("old", "new"):
        stages.run(site.put("a.txt", text.encode()), out, overwrite=True)
        assert read_texts(out) == [text]
    assert not list(tmp_path.glob("out.cache/parts/*"))


def test_a_cached_url_is_not_downloaded_again(stages, site, tmp_path, texts):
    url = site.put("a.jsonl", jsonl(texts))
    for number in range(2):
        site.requests.clear()
        stages.run(f"{url}?signature={number}", tmp_path / f"{number}", cache_dir=tmp_path / "cache")
    assert [request.headers["Range"] for request in site.requests] == ["bytes=0-0"]


def test_urls_that_differ_in_their_query_are_other_files(stages, site, tmp_path, monkeypatch):
    monkeypatch.setattr("stand_in.etag", lambda data: '"v1"')
    for language in ("en", "de"):
        url = site.put("a.txt", language.encode())
        stages.run(f"{url}?lang={language}", tmp_path / language, cache_dir=tmp_path / "cache")
        assert read_texts(tmp_path / language) == [language]


def test_skipped_records_in_the_cache_still_stop_a_strict_build(again, stages, tmp_path, texts, out):
    source = write(tmp_path / "a.jsonl", jsonl(texts) + b"{\n")
    again(source, on_error="skip")
    with pytest.raises(SourceError, match="line 201"):
        stages.run(source, out, cache_dir=tmp_path / "cache")


def test_removing_the_cache_spares_another_corpus(stages, source, tmp_path):
    stages.run(write(tmp_path / "a.txt", b"other"), tmp_path / "other", cache_dir=tmp_path / "cache")
    before = snapshot(tmp_path / "cache")
    stages.run(source, tmp_path / "out", cache_dir=tmp_path / "cache", remove_cache=True)
    assert snapshot(tmp_path / "cache") == before != {}


def test_a_task_with_threads_gives_the_same_bytes_and_parts_that_a_restart_takes(
    stages, tmp_path, texts, monkeypatch, encoded
):
    shrink(monkeypatch)
    data = jsonl(texts)
    source = write(tmp_path / "a.jsonl.gz", gzip.compress(data))
    stages.run(source, tmp_path / "alone", dedup="near")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    for out in ("threads", "again"):
        encoded.clear()
        stages.run(source, tmp_path / out, dedup="near", cache_dir=tmp_path / "cache")
        assert snapshot(tmp_path / out) == snapshot(tmp_path / "alone")
        assert encoded == texts * (out == "threads")
    with pytest.raises(SourceError, match="line 201"):
        stages.run(write(source, gzip.compress(data + b"{\n")), tmp_path / "broken")


@pytest.mark.parametrize("failing", [(CheckedEncoder, "encode"), (TokenCache, "store")])
def test_an_error_in_a_tasks_other_threads_stops_the_build(stages, source, out, monkeypatch, failing):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    monkeypatch.setattr(*failing, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stages.run(source, out)
