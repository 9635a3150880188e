"""--dedup, with limits so small that a few hundred documents need many tasks and rounds."""

import collections
import random
import textwrap

import numpy as np
import pytest

from cleaning import chain, jaccard, prose, read_dropped
from corpora import jsonl, read_documents, read_texts, snapshot, write
from shardmill.pipelines.curation.minhash import band_hashes
from shardmill.pipelines.curation.words import split_words
from shardmill.pipelines.stages import dropped
from shardmill.pipelines.stages.dedup import rounds, runs
from shardmill.pipelines.stages.dedup.link import link
from shardmill.pipelines.stages.parts import KEYS, DamagedPartError
from shardmill.schemas.hashing import mix
from stages import force_merging, shrink


def make_tiny(patch, rows, **limits):
    shrink(patch, **limits)
    force_merging(patch, 3)
    patch.setattr(runs, "MOST_ROWS", rows)
    patch.setattr(runs, "_BLOCK_ROWS", 4)


@pytest.mark.parametrize("seed", range(6))
def test_exact_copies_match_a_plain_model(stages, tmp_path, out, monkeypatch, seed):
    rng = random.Random(seed)
    texts = [rng.choice(["", "a", "A", "a ", f"text {rng.randrange(100)}"]) for _ in range(400)]
    for number in range(4):
        write(tmp_path / f"in/{number}.jsonl", jsonl(texts[number * 100 :][:100]))
    make_tiny(monkeypatch, rows=rng.choice([16, 64]))
    monkeypatch.setattr(dropped, "RECORDS_PER_LIST", 150)
    limit = 250 if seed % 2 else None
    manifest = stages.run(tmp_path / "in", out, dedup="exact", max_samples=limit, shuffle=seed < 4).manifest

    documents = [(number, text) for number, text in enumerate(texts) if text][:limit]
    copies = {number: texts.index(text) for number, text in documents if texts.index(text) != number}
    assert read_texts(out) == list(dict.fromkeys(text for _, text in documents))
    assert {number: row["kept_doc_id"] for number, row in read_dropped(out).items()} == copies
    assert manifest.counts.skipped["duplicate"] == len(copies)
    assert manifest.counts.records == manifest.counts.documents + sum(manifest.counts.skipped.values())


def test_near_keeps_the_first_of_a_chain_with_the_same_bytes_however_the_work_is_cut(
    stages, tmp_path, monkeypatch
):
    rng = random.Random(0)
    links = chain(150)
    texts = [*links, *links[:20], *(prose(rng, 30) for _ in range(30)), *["Hi!"] * 3]
    rng.shuffle(texts)
    source, options = write(tmp_path / "a.jsonl", jsonl(texts)), {"dedup": "near", "val_fraction": 0.2}
    stages.run(source, tmp_path / "whole", **options)
    make_tiny(monkeypatch, rows=60, task_bytes=9000, part_bytes=5000, writer_tokens=2**25)
    monkeypatch.setattr("shardmill.pipelines.stages.corpus.BUCKET_TOKENS", 2**25)
    done = []
    stages.run(source, tmp_path / "cut", after=done.append, **options)
    assert "Round 6" in done
    assert snapshot(tmp_path / "cut") == snapshot(tmp_path / "whole")

    first = min(map(texts.index, links))
    expected = {
        number: ("duplicate" if text in texts[:number] else "near_duplicate", kept)
        for number, text in enumerate(texts)
        if (kept := first if text in links else texts.index(text)) != number
    }
    found = read_dropped(tmp_path / "cut")
    assert {number: (row["reason"], row["kept_doc_id"]) for number, row in found.items()} == expected
    stored = [*read_documents(tmp_path / "cut"), *read_documents(tmp_path / "cut", "validation")]
    assert sorted([*stored, *found]) == list(range(len(texts)))


def test_the_rounds_that_a_graph_lacks_are_done_in_one_task_which_may_run_twice(
    stages, tmp_path, out, monkeypatch
):
    make_tiny(monkeypatch, rows=60, task_bytes=9000, part_bytes=5000)
    first_matches = rounds.first_matches

    def finished(context, *arguments):
        matches = first_matches(context, *arguments)
        return [rounds.finish(context, matches) for _ in range(2)][1]

    monkeypatch.setattr(rounds, "first_matches", finished)
    stages.run(write(tmp_path / "a.jsonl", jsonl(chain(100))), out, dedup="near")
    assert list(read_documents(out)) == [0]


def link_until_quiet(later, earlier, ranges):
    """Gives each document's last edge, the rounds, and the most that a task had of its share of a round."""
    rows, quiet, count, most = runs.make_rows(mix(later), later, earlier, runs.Kind.NEAR_DUPLICATE), 0, 0, 0
    while quiet < 2:
        width, owners = KEYS // ranges, rows["key"] // np.uint64(KEYS // ranges)
        done = [link(rows.compress(owners == at), at * width, (at + 1) * width) for at in range(ranges)]
        most = max(most, np.bincount(owners.astype(int)).max() * ranges / max(1, len(rows)))
        rows = runs.join_rows([rows for each in done for rows in (each.edges, each.messages)])
        quiet, count = 0 if any(each.has_news for each in done) else quiet + 1, count + 1
    edges = runs.join_rows([each.edges for each in done])
    assert len(edges) == len(set(edges["doc_id"].tolist()))
    return dict(zip(edges["doc_id"].tolist(), edges["other"].tolist(), strict=True)), count, most


@pytest.mark.parametrize("shape", ["chain", "shuffled chain", "star"])
def test_long_chains_take_few_rounds_and_no_task_gets_far_more_than_its_share(shape):
    ids = np.random.default_rng(0).permutation(2**15) if shape == "shuffled chain" else np.arange(2**15)
    ends = ids[1:], ids[:-1] * (shape != "star")
    kept, count, most = link_until_quiet(np.maximum(*ends), np.minimum(*ends), ranges=32)
    assert kept == dict.fromkeys(range(1, 2**15), 0)
    assert count <= 2 * 15
    assert most <= 2


@pytest.mark.parametrize("seed", range(20))
def test_linking_finds_the_components_of_a_random_graph(seed):
    rng = random.Random(seed)
    edges = [sorted(rng.sample(range(120), 2)) for _ in range(rng.randrange(1, 120))]
    group = {node: {node} for node in range(120)}
    for one, other in edges:
        group |= dict.fromkeys(both := group[one] | group[other], both)
    earlier, later = np.array(edges).T
    kept, _, _ = link_until_quiet(later, earlier, ranges=rng.choice([2, 16]))
    assert kept == {node: min(nodes) for node, nodes in group.items() if node != min(nodes)}


def test_near_removes_close_copies_and_leaves_distant_ones(stages, tmp_path, out):
    rng, pairs = random.Random(0), []
    for number in range(1200):
        is_chinese, edits = number % 3 == 0, rng.choice([0, 1, 2, 45, 60])
        new = (lambda: chr(0x4E00 + rng.randrange(3000))) if is_chinese else (lambda: prose(rng, 1))
        words = [new() for _ in range(200)]
        copy = list(words)
        for at in rng.sample(range(200), edits):
            copy[at] = new()
        original, copy = ("" if is_chinese else " ").join(words), ("" if is_chinese else " ").join(copy)
        pairs.append((original, textwrap.fill(copy.upper(), 37) + "。"))
    stages.run(write(tmp_path / "a.jsonl", jsonl(text for pair in pairs for text in pair)), out, dedup="near")
    found, removed = read_dropped(out), collections.defaultdict(list)
    for number, pair in enumerate(pairs):
        similarity = jaccard(*pair)
        removed["close" if similarity >= 0.9 else "distant" if similarity <= 0.3 else ""].append(
            2 * number + 1 in found
        )
    assert min(len(removed["close"]), len(removed["distant"])) > 400
    assert np.mean(removed["close"]) >= 0.99
    assert np.mean(removed["distant"]) <= 0.005


def test_short_and_wordless_documents_are_no_near_copies(stages, tmp_path, out):
    texts = ["...", "!!!", "😀", " ", "Yes", "yes.", "one two three four", "One, two, three, four", "..."]
    manifest = stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, dedup="near").manifest
    assert (read_texts(out), manifest.counts.skipped) == (texts[:-1], {"duplicate": 1})


def test_the_bands_are_pinned_since_they_decide_which_documents_a_dataset_has():
    _, bands = band_hashes(
        split_words(["The quick brown fox jumps, naïvely, over 狐狸 and incomprehensibilities"])
    )
    assert bands[0, [0, 13]].tolist() == [15985956162333727804, 14833442263554995843]


def test_turning_exact_on_or_off_tokenizes_nothing_again(stages, tmp_path):
    source = write(tmp_path / "a.jsonl", jsonl("abab"))
    builds = [
        stages.run(source, tmp_path / str(number), dedup=dedup, cache_dir=tmp_path / "cache")
        for number, dedup in enumerate(["none", "exact", "none", "near", "near", "exact"])
    ]
    assert [each.reused_documents for each in builds] == [0, 4, 4, 0, 4, 4]
    assert [each.manifest.counts.documents for each in builds] == [4, 2, 4, 2, 2, 2]
    assert snapshot(tmp_path / "0") == snapshot(tmp_path / "2")


@pytest.mark.parametrize("byte", [0, 10, -1])
def test_a_run_that_changes_is_noticed(tmp_path, byte):
    (run,) = runs.write_run(str(tmp_path / "run"), runs.make_rows(mix(range(9)), 1, 2, 3))
    data = bytearray((tmp_path / "run").read_bytes())
    data[byte] ^= 1
    write(tmp_path / "run", data)
    with pytest.raises(DamagedPartError):
        runs.read_runs([run], 0, KEYS)
