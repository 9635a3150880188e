"""A dataset that shardmill built, as a corpus."""

import shutil

import pytest

from chats import make_chats, write_records
from corpora import ROOT, jsonl, make_texts, read_manifest, run_cli, snapshot, write
from partitions import OPTIONS, read_partitions, write_labelled
from shardmill.loader import ShardStream
from shardmill.pipelines.parts import corpus
from shardmill.schemas import ConfigError, DatasetError, SourceError, documents
from token_files import in_any_order, read_ids, read_labelled

FIXTURES = ROOT / "tests/fixtures"
# Some are exactly one or two rows long, where nothing tells that a document has ended.
TEXTS = [*make_texts(90), "x" * 63, "y" * 127, "z" * 3000]


@pytest.fixture
def small_stretches(monkeypatch):
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 2000)
    monkeypatch.setattr(documents, "_MOST_BUCKET_TOKENS", 8000)
    monkeypatch.setattr(documents, "STRETCH_TOKENS", 1000)


@pytest.fixture
def old(stages, tmp_path):
    def old(name="old", texts=TEXTS, **settings):
        stages.run(write(tmp_path / f"{name}.jsonl", jsonl(texts)), tmp_path / name, **settings)
        return tmp_path / name

    return old


def assert_same_documents(new, *olds):
    for split in ("train", "validation"):
        expected = [each for old in olds for each in read_labelled(old, split)]
        assert in_any_order(read_labelled(new, split)) == in_any_order(expected)


@pytest.mark.usefixtures("small_stretches")
@pytest.mark.parametrize("shards", [1, 3, 40])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": "best-fit"},
        {"packing": "best-fit", "eos": False, "shuffle": False},
        {"packing": "pad"},
    ],
)
def test_repacking_keeps_the_documents_and_the_splits(stages, old, out, settings, shards):
    source = old(num_shards=shards, val_size=6, **settings)
    stages.run(source, out, max_seq_len=100, packing="concat")
    assert_same_documents(out, source)


def test_segments_that_lie_too_far_apart_stop_the_build(stages, old, out, monkeypatch):
    source = old(texts=[*make_texts(300), "z" * 70], packing="best-fit", num_shards=60)
    monkeypatch.setattr(documents, "STRETCH_TOKENS", 1)
    monkeypatch.setattr(documents, "_MOST_BUCKET_TOKENS", 1)
    with pytest.raises(SourceError, match="cannot all be found"):
        stages.run(source, out)


@pytest.mark.parametrize("name", ["v1/a", "v1/best-fit", "v1/pad", "v2/chat"])
def test_each_released_format_is_a_source(stages, out, name):
    stages.run(FIXTURES / name, out, max_seq_len=512)
    assert_same_documents(out, FIXTURES / name)


def test_text_and_chat_are_merged_with_their_masks(stages, chat_stages, old, tmp_path, out):
    chats, text = tmp_path / "chats", old(val_size=3)
    chat_stages.run(write_records(tmp_path / "a.jsonl", make_chats(30)), chats, max_seq_len=4096, val_size=2)
    manifest = stages.run([text, chats], out, max_seq_len=2048).manifest
    assert_same_documents(out, text, chats)
    assert manifest.stop_ids == read_manifest(chats)["stop_ids"]


def test_conversations_that_have_a_row_each_keep_it(stages, chat_stages, tmp_path, out):
    chats, source = tmp_path / "chats", write_records(tmp_path / "a.jsonl", make_chats(30))
    chat_stages.run(source, chats, max_seq_len=4096, packing="pad")
    assert stages.run(chats, out, max_seq_len=8192).manifest.splits["train"].rows == 30
    assert_same_documents(out, chats)


@pytest.mark.parametrize("pretokenized", [False, True])
def test_the_shards_alone_are_not_taken_for_documents(stages, old, out, pretokenized):
    with pytest.raises(SourceError, match="name their dataset's folder"):
        stages.run(old() / "train", out, pretokenized=pretokenized)


def test_a_copy_in_both_splits_stays_held_out_and_other_splits_can_be_chosen(stages, old, tmp_path, out):
    first, second = old(), old("second", val_size=5)
    with pytest.raises(ConfigError, match="trains on documents that another has in validation"):
        stages.run([first, second], out)
    stages.run([first, second], out, dedup="exact")
    assert_same_documents(out, second)
    with pytest.raises(ConfigError, match=r"--val-size would hold out more.*--split all"):
        stages.run(second, tmp_path / "more", val_size=2)
    stages.run(second, tmp_path / "all", dataset_split="all", val_size=2)
    assert [len(read_ids(tmp_path / "all", split)) for split in ("train", "validation")] == [
        len(TEXTS) - 2,
        2,
    ]
    stages.run(second, tmp_path / "only", dataset_split="validation")
    assert sorted(read_ids(tmp_path / "only")) == sorted(read_ids(second, "validation"))


def test_partitions_are_kept_by_their_column(stages, tmp_path, out):
    def contents(dataset):
        return {key: sorted(found.values()) for key, found in read_partitions(dataset).items()}

    stages.run(write_labelled(tmp_path)[0], tmp_path / "jan", val_size=1, **OPTIONS)
    stages.run([tmp_path / "jan/web", tmp_path / "jan/code/all/low"], out, partition_by="{{ partition }}")
    assert contents(out) == contents(tmp_path / "jan")
    assert (
        stages.run(FIXTURES / "v3/partitions", tmp_path / "flat").manifest.counts.tokens
        == read_manifest(FIXTURES / "v3/partitions")["counts"]["tokens"]
    )


@pytest.mark.usefixtures("small_stretches")
def test_a_url_gives_the_same_shards(stages, old, site, tmp_path, out):
    source = old(texts=TEXTS * 9, packing="best-fit", num_shards=8)
    for path, data in snapshot(source).items():
        site.put(f"old/{path}", data)
    stages.run(source, out)
    stages.run(f"{site.cdn}/old?key=secret", tmp_path / "remote")
    assert_same_documents(out, source)
    assert snapshot(tmp_path / "remote") == snapshot(out)


@pytest.mark.integration
def test_a_bucket_is_a_source(stages, old, on_s3, out):
    source = old(val_size=3)
    for path, data in snapshot(source).items():
        on_s3.put(f"old/{path}", data)
    stages.run(f"{on_s3.url}/old", out)
    assert_same_documents(out, source)


def test_what_would_lose_or_repeat_documents_is_refused(stages, old, source, tmp_path, out):
    dataset = old(num_shards=2)
    copy = shutil.copytree(dataset, tmp_path / "copy")
    for given, settings, cause in [
        ([dataset, copy], {}, "are the same"),
        ([dataset, source], {}, "merged only with other such datasets"),
        (dataset, {"dedup": "near"}, "needs text"),
        (dataset, {"eos_token": "a"}, "--eos-token does not apply"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            stages.run(given, out, **settings)
    shard = copy / "train/shard-00001-of-00002.arrow"
    write(shard, shard.read_bytes().replace(b"m\0i\0", b"M\0I\0"))
    with pytest.raises(SourceError, match="checksum"):
        stages.run(copy, out)
    shard.unlink()
    with pytest.raises(DatasetError, match="is missing"):
        stages.run(copy, out)


def test_a_corpus_may_have_a_manifest_of_its_own(stages, tmp_path, out):
    write(tmp_path / "corpus/a.jsonl", jsonl(TEXTS))
    write(tmp_path / "corpus/manifest.json", b'{"files": 1}')
    assert stages.run(tmp_path / "corpus", out, exclude="manifest.json").manifest.counts.documents == len(
        TEXTS
    )


@pytest.mark.integration
def test_the_command_takes_the_tokenizer_length_and_packing_from_the_dataset(old, source, tmp_path, out):
    gpt2 = tmp_path / "gpt2"
    assert not run_cli("build", source, "--out", gpt2, "--max-seq-len=48", "--packing=best-fit").returncode
    assert not (done := run_cli("build", gpt2, "--out", out, "--seed=1")).returncode, done.stderr
    assert_same_documents(out, gpt2)
    assert snapshot(out / "tokenizer") == snapshot(gpt2 / "tokenizer")
    assert ShardStream([gpt2, out], 1).reader.max_seq_len == 48
    assert read_manifest(out)["settings"]["packing"] == "best-fit"
    assert not (done := run_cli("verify", out, "--source")).returncode, done.stdout + done.stderr
    assert "their tokenizers differ" in run_cli("build", gpt2, old(), "--out", tmp_path / "both").stderr
    assert (
        "--tokenizer names another"
        in run_cli("build", gpt2, "--tokenizer=bytes", "--out", tmp_path / "b").stderr
    )
