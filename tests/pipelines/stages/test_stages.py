"""The stages together, with their limits made tiny so that a small corpus meets every boundary."""

import errno

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpora import BOS, EOS, jsonl, make_texts, read_documents, read_rows, read_texts, snapshot, write
from shardmill.pipelines.parts import corpus
from shardmill.schemas import BuildError, SourceError
from stages import shrink


@settings(max_examples=60)
@given(
    texts=st.lists(st.text(max_size=120), max_size=25),
    max_seq_len=st.integers(1, 50),
    num_shards=st.integers(1, 4),
    options=st.fixed_dictionaries(dict.fromkeys(("bos", "eos", "shuffle"), st.booleans())),
    task_bytes=st.integers(40, 2000),
)
def test_shards_hold_exactly_the_documents(
    stages, tmp_path_factory, texts, max_seq_len, num_shards, options, task_bytes
):
    folder, texts = tmp_path_factory.mktemp("case"), [*texts, "x" * 200]
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, task_bytes)
        source = write(folder / "a.jsonl", jsonl(texts))
        manifest = stages.run(
            source, folder / "out", max_seq_len=max_seq_len, num_shards=num_shards, **options
        ).manifest

    documents, rows = read_documents(folder / "out"), read_rows(folder / "out")
    bos, eos = [BOS] * options["bos"], [EOS] * options["eos"]
    assert documents == {n: [*bos, *text.encode(), *eos] for n, text in enumerate(texts) if text}
    assert options["shuffle"] or list(documents) == sorted(documents)
    assert {sum(row["doc_lengths"]) for row in rows[:-1]} == {max_seq_len}
    padding = rows[-1]["input_ids"][sum(rows[-1]["doc_lengths"]) :]
    assert padding == [EOS] * manifest.splits["train"].padding
    assert manifest.counts.records == len(texts) == len(documents) + manifest.counts.skipped.get("empty", 0)
    assert manifest.counts.tokens == sum(map(len, documents.values()))


@pytest.mark.parametrize("shuffle", [True, False])
def test_how_the_work_is_cut_does_not_change_the_bytes(stages, source, tmp_path, monkeypatch, shuffle):
    for name, sizes in {"fine": (700, 500, 200), "coarse": (10**6, 10**6, 10**6)}.items():
        shrink(monkeypatch, *sizes)
        stages.run(source, tmp_path / name, num_shards=7, shuffle=shuffle)
    assert snapshot(tmp_path / "fine") == snapshot(tmp_path / "coarse")


def test_the_shuffle_is_global_and_follows_the_seed(stages, tmp_path, monkeypatch):
    shrink(monkeypatch, 10**4, 10**4, 10**4)
    monkeypatch.setattr(corpus, "BUCKET_TOKENS", 3000)
    for number in range(4):
        write(tmp_path / f"in/{number}.jsonl", jsonl(make_texts(500, number, words=2)))
    orders = []
    for seed in (0, 1):
        stages.run(tmp_path / "in", tmp_path / f"{seed}", seed=seed)
        orders.append(np.array(list(read_documents(tmp_path / f"{seed}"))))

    for order in orders:
        assert abs(np.corrcoef(order, np.arange(2000))[0, 1]) < 0.1
        assert all(len(set(stretch // 500)) == 4 for stretch in np.split(order, 40))
    assert (orders[0] == orders[1]).mean() < 0.01


def test_a_document_that_spans_three_shards_is_whole(stages, tmp_path, out, monkeypatch):
    shrink(monkeypatch, writer_tokens=1)
    texts = ["a", "".join(make_texts(40)), "b"]
    stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, num_shards=3)
    assert read_texts(out) == texts


def test_the_fingerprint_covers_the_tokens_and_the_settings(stages, tmp_path):
    def fingerprint(name, texts, **settings):
        source = write(tmp_path / f"{name}-in/a.jsonl", jsonl(texts))
        return stages.run(source, tmp_path / name, **settings).manifest.fingerprint

    first = fingerprint("first", ["one", "two"])
    assert fingerprint("again", ["one", "two"]) == first
    others = {
        fingerprint("edited", ["one", "twe"]),
        fingerprint("swapped", ["two", "one"]),
        fingerprint("seed", ["one", "two"], seed=1),
        fingerprint("length", ["one", "two"], max_seq_len=32),
    }
    assert len(others - {first}) == 4


def test_records_without_text_are_counted(stages, tmp_path, out):
    data = b'{"text": "a"}\n\n  \n{"text": null}\n{"text": ""}\n{"id": 1}\n{"text": " "}\n'
    write(tmp_path / "in/empty.jsonl", b"")
    write(tmp_path / "in/some.jsonl", data)
    outcome = stages.run(tmp_path / "in", out, on_error="skip")
    manifest = outcome.manifest
    assert "empty.jsonl" in outcome.remarks[0]
    assert read_texts(out) == ["a", " "]
    assert manifest.counts.skipped == {"empty": 4, "missing_text": 1}
    assert (manifest.counts.records, manifest.source.files, manifest.source.empty_files) == (7, 2, 1)


def test_a_lone_surrogate_is_replaced_and_counted(stages, tmp_path, out):
    manifest = stages.run(write(tmp_path / "a.jsonl", jsonl(["a\ud800b", "😀"])), out).manifest
    assert read_texts(out) == ["a\ufffdb", "😀"]
    assert manifest.counts.repaired == 1


def test_a_corpus_without_the_column_lists_those_found(stages, tmp_path, out):
    source = write(tmp_path / "a.jsonl", b'\n{"content": "a", "id": 1}\n')
    with pytest.raises(SourceError, match=r"(?s)a.jsonl, line 2: .*'content', 'id'.*--text-column content"):
        stages.run(source, out)


def test_chat_markup_read_as_text_stops_the_build(stages, source, tmp_path, out):
    chat = write(tmp_path / "chat.jsonl", jsonl(["hi<|endoftext|>there"] * 20))
    with pytest.raises(SourceError, match="--special-tokens parse"):
        stages.run(chat, out)
    assert stages.run(source, tmp_path / "plain").warnings == []


@pytest.mark.parametrize("task_bytes", [100, 10**6])
def test_an_error_gives_the_line_however_the_file_was_cut(
    stages, texts, tmp_path, out, monkeypatch, task_bytes
):
    shrink(monkeypatch, task_bytes)
    source = write(tmp_path / "a.jsonl", jsonl(texts[:50]) + b'{"text": "cut\n' + jsonl(texts[50:]))
    with pytest.raises(SourceError, match=r"a.jsonl, line 51: .*mend or remove the line"):
        stages.run(source, out)


def test_a_disk_that_fails_once_behind_a_writer_stops_the_build(stages, source, out, monkeypatch):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fsync(descriptor):
        if failures:
            raise failures.pop()

    monkeypatch.setattr("shardmill.pipelines.stages.write.shards._FLUSHED_BYTES", 0)
    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(BuildError, match=r"shard-00000.*Input/output error"):
        stages.run(source, out)
    assert not (out / "manifest.json").exists()
