"""Each packing, on lengths and in whole builds."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpora import BOS, EOS, jsonl, make_texts, read_manifest, read_rows, run_cli, snapshot, write
from shardmill.loader import ShardLoader
from shardmill.pipelines.parts import corpus
from shardmill.pipelines.stages.pack.packing import pack_best_fit, pack_concat
from stages import force_merging, shrink


def plain_best_fit(lengths, size):
    """What each row holds in the end, one piece at a time."""
    pieces = [min(size, length - at) for length in lengths for at in range(0, length, size)]
    filled = []
    for piece in sorted(pieces, reverse=True):
        fullest = max((each for each in filled if each + piece <= size), default=None)
        if fullest is None:
            filled.append(piece)
        else:
            filled[filled.index(fullest)] += piece
    return sorted(filled)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=80), st.integers(1, 25))
def test_rows_fill_as_best_fit_decreasing_fills_them(lengths, size):
    segments, rows = pack_best_fit(np.array(lengths), size, np.uint64(1))
    filled = np.bincount(segments.start // size, segments.length, rows)
    assert sorted(filled) == plain_best_fit(lengths, size)
    assert np.bincount(segments.document).tolist() == [-(-length // size) for length in lengths]


def segments_by_document(dataset, split="train"):
    found = collections.defaultdict(list)
    for row in read_rows(dataset, split):
        at = 0
        for length, doc_id, offset in zip(
            row["doc_lengths"], row["doc_ids"], row["doc_offsets"], strict=True
        ):
            found[doc_id].append((offset, row["input_ids"][at : at + length]))
            at += length
        assert at > 0
        assert set(row["input_ids"][at:]) <= {EOS}
    return {doc_id: sorted(segments) for doc_id, segments in found.items()}


@settings(max_examples=40)
@given(
    texts=st.lists(st.text(max_size=60), max_size=25),
    size=st.integers(1, 50),
    packing=st.sampled_from(["best-fit", "pad"]),
    options=st.fixed_dictionaries(dict.fromkeys(("bos", "eos", "shuffle"), st.booleans())),
)
def test_only_a_document_longer_than_a_row_is_cut_or_truncated(
    stages, tmp_path_factory, texts, size, packing, options
):
    folder, texts = tmp_path_factory.mktemp("case"), [*texts, "x" * 200, "y"]
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        source = write(folder / "a.jsonl", jsonl(texts))
        manifest = stages.run(
            source, folder / "out", max_seq_len=size, packing=packing, num_shards=2, **options
        ).manifest

    documents = {
        n: [BOS] * options["bos"] + [*text.encode()] + [EOS] * options["eos"]
        for n, text in enumerate(texts)
        if text
    }
    expected = {
        n: [(at, ids[at : at + size]) for at in range(0, len(ids), size)] for n, ids in documents.items()
    }
    lost = [len(ids) - size for ids in documents.values() if len(ids) > size]
    counts, split = manifest.counts, manifest.splits["train"]
    if packing == "pad":
        expected = {n: segments[:1] for n, segments in expected.items()}
        assert (split.rows, counts.truncated_documents, counts.truncated_tokens) == (
            len(documents),
            len(lost),
            sum(lost),
        )
    assert segments_by_document(folder / "out") == expected
    assert split.cut_documents == (len(lost) if packing == "best-fit" else 0)
    assert counts.tokens + counts.truncated_tokens == sum(map(len, documents.values()))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("packing", ["best-fit", "pad"])
def test_how_the_work_is_cut_does_not_change_packed_bytes(
    stages, source, tmp_path, monkeypatch, packing, shuffle
):
    for name, sizes in {"coarse": (10**6, 10**6, 10**6), "fine": (3000, 2000, 200)}.items():
        shrink(monkeypatch, *sizes)
        monkeypatch.setattr(corpus, "BUCKET_TOKENS", 4000)
        force_merging(monkeypatch, 8)
        stages.run(source, tmp_path / name, num_shards=7, packing=packing, shuffle=shuffle, val_size=30)
    assert snapshot(tmp_path / "fine") == snapshot(tmp_path / "coarse")


def test_the_order_of_rows_says_nothing_about_length(stages, tmp_path, out):
    stages.run(write(tmp_path / "a.jsonl", jsonl(make_texts(3000, words=10))), out, packing="best-fit")
    longest = [max(row["doc_lengths"]) for row in read_rows(out)]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.06


def test_pad_shows_its_loss_and_its_padding_has_no_labels(tmp_path, out):
    source = write(tmp_path / "a.jsonl", jsonl(["short", "x" * 20]))
    done = run_cli(
        "build", source, "--out", out, "--tokenizer=bytes", "--max-seq-len=8", "--packing=pad", "--no-shuffle"
    )
    assert "truncated: 1 document lost 13 tokens" in done.stdout
    assert read_manifest(out)["counts"]["truncated_tokens"] == 13
    (batch,) = ShardLoader(out, 2, shuffle=False)
    assert batch["labels"].tolist() == [[*b"short", EOS, -100, -100], [*b"x" * 8]]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 17), st.data())
def test_concat_loses_and_invents_nothing(lengths, max_seq_len, data):
    stream = [(document, token) for document, length in enumerate(lengths) for token in range(length)]
    skip = data.draw(st.integers(0, len(stream) - 1))
    tokens = data.draw(st.integers(1, len(stream) - skip))

    packed = []
    for document, offset, length, start in zip(
        *pack_concat(np.array(lengths), -skip, tokens, max_seq_len), strict=True
    ):
        assert length > 0
        assert start == len(packed)
        assert start // max_seq_len == (start + length - 1) // max_seq_len
        packed += [(document, token) for token in range(offset, offset + length)]
        assert offset == 0 or start % max_seq_len == 0

    assert packed == stream[skip : skip + tokens]
