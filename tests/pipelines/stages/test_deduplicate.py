"""--dedup, with limits so small that a few hundred documents need many tasks and rounds."""

import collections
import itertools
import random
import textwrap

import numpy as np
import pytest

from chats import assistant, read_conversations, user, write_records
from cleaning import chain, jaccard, prose, read_dropped
from corpora import jsonl, read_documents, read_texts, snapshot, write
from shardmill.pipelines.curation.minhash import signatures_of
from shardmill.pipelines.curation.words import split_words
from shardmill.pipelines.parts.part_file import KEYS, DamagedPartError
from shardmill.pipelines.stages import list_dropped
from shardmill.pipelines.stages.deduplicate import rounds, runs, sign
from shardmill.pipelines.stages.deduplicate.match import OFFER
from shardmill.schemas.hashing import mix
from stages import force_merging, replace_in_job, shrink


def use_blocks(patch, records):
    for dedup in ("exact", "near"):
        patch.setitem(sign.BLOCK_RECORDS, dedup, records)


def make_tiny(patch, rows, **limits):
    shrink(patch, **limits)
    force_merging(patch, 3)
    patch.setattr(runs, "MOST_BYTES", rows * OFFER.itemsize)
    patch.setattr(runs, "_PAGE_ROWS", 4)


def edited(rng, text, edits):
    words = text.split()
    for at in rng.sample(range(len(words)), edits):
        words[at] = prose(rng, 1)
    return " ".join(words)


def check_drops(dataset, texts):
    """Against the true similarity. Gives the documents that are kept."""
    found, kept = read_dropped(dataset), set(read_documents(dataset))
    assert sorted([*kept, *found]) == list(range(len(texts)))
    firsts = {text: number for number, text in reversed(list(enumerate(texts)))}
    for number, text in enumerate(texts):
        assert (found.get(number, {}).get("reason") == "duplicate") == (firsts[text] < number)
    for number, row in found.items():
        assert row["kept_doc_id"] in kept
        assert row["kept_doc_id"] < number
        assert (
            texts[number] == texts[row["kept_doc_id"]]
            or jaccard(texts[number], texts[row["kept_doc_id"]]) > 0.5
        )
    return kept


@pytest.mark.parametrize("seed", range(6))
def test_exact_copies_match_a_plain_model(stages, tmp_path, out, monkeypatch, seed):
    rng = random.Random(seed)
    texts = [rng.choice(["", "a", "A", "a ", f"text {rng.randrange(100)}"]) for _ in range(400)]
    for number in range(4):
        write(tmp_path / f"in/{number}.jsonl", jsonl(texts[number * 100 :][:100]))
    make_tiny(monkeypatch, rows=rng.choice([16, 64]))
    use_blocks(monkeypatch, rng.choice([16, 64, 512]))
    monkeypatch.setattr(list_dropped, "RECORDS_PER_LIST", 150)
    limit = 250 if seed % 2 else None
    manifest = stages.run(tmp_path / "in", out, dedup="exact", max_samples=limit, shuffle=seed < 4).manifest

    documents = [(number, text) for number, text in enumerate(texts) if text][:limit]
    copies = {number: texts.index(text) for number, text in documents if texts.index(text) != number}
    assert read_texts(out) == list(dict.fromkeys(text for _, text in documents))
    assert {number: row["kept_doc_id"] for number, row in read_dropped(out).items()} == copies
    assert manifest.counts.skipped["duplicate"] == len(copies)
    assert manifest.counts.records == manifest.counts.documents + sum(manifest.counts.skipped.values())


@pytest.mark.parametrize("block", [64, 4096])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_chain_of_small_edits_is_thinned_out_and_its_ends_are_not_joined(
    stages, tmp_path, out, monkeypatch, block, shuffled
):
    texts = chain(400, words=100)
    texts += texts[::7]
    if shuffled:
        random.Random(0).shuffle(texts)
    use_blocks(monkeypatch, block)
    stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, dedup="near")
    kept = check_drops(out, texts)
    # A document is 0.75 like the one 14 edits on.
    assert 400 / 40 < len(kept) < 400 / 7


def test_a_chain_longer_than_the_passes_loses_nothing_and_keeps_no_copy(stages, tmp_path, out, monkeypatch):
    texts = chain(150, words=40) * 2
    use_blocks(monkeypatch, 4)
    done = []
    stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, dedup="near", after=done.append)
    assert done.count("Deduplicate") == 2 + 2 * (rounds.WAITING_PASSES + 2)  # With Sign and Drop.
    check_drops(out, texts)


@pytest.mark.parametrize("block", [256, 4096])
def test_a_common_header_drops_nothing_and_hides_no_copy(stages, tmp_path, out, monkeypatch, block):
    rng = random.Random(0)
    header = prose(rng, 200)
    texts = [f"{header} {prose(rng, 100)}" for _ in range(2000)]
    texts += [edited(rng, text, 2) for text in rng.sample(texts, 200)]
    use_blocks(monkeypatch, block)
    stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, dedup="near", max_seq_len=4096)
    assert check_drops(out, texts) == set(range(2000))


@pytest.mark.parametrize("seed", range(4))
def test_near_leaves_no_close_pair_and_gives_the_same_bytes_however_the_work_is_cut(
    stages, tmp_path, monkeypatch, seed
):
    rng = random.Random(seed)
    texts = [*(prose(rng, 100) for _ in range(25)), "Hi!"]
    while len(texts) < 150:
        text = rng.choice(texts)
        texts.append(text if text == "Hi!" else edited(rng, text, rng.choice([0, 0, 1, 1, 3, 10])))
    rng.shuffle(texts)
    source = write(tmp_path / "a.jsonl", jsonl(texts))
    use_blocks(monkeypatch, 16)
    stages.run(source, tmp_path / "whole", dedup="near")
    make_tiny(monkeypatch, rows=200, task_bytes=5000, part_bytes=5000, writer_tokens=2**25)
    monkeypatch.setattr("shardmill.pipelines.parts.corpus.BUCKET_TOKENS", 2**25)
    stages.run(source, tmp_path / "cut", dedup="near")
    assert snapshot(tmp_path / "cut") == snapshot(tmp_path / "whole")
    kept = [texts[number] for number in check_drops(tmp_path / "cut", texts) if texts[number] != "Hi!"]
    assert max(itertools.starmap(jaccard, itertools.combinations(kept, 2))) < 0.9


def test_the_rounds_that_a_graph_lacks_are_done_in_one_task_which_may_run_twice(
    stages, tmp_path, out, monkeypatch
):
    make_tiny(monkeypatch, rows=200, task_bytes=9000, part_bytes=5000)
    use_blocks(monkeypatch, 16)
    first_matches = rounds.first_matches

    def finished(context, *arguments):
        matches = first_matches(context, *arguments)
        return [rounds.finish(context, matches) for _ in range(2)][1]

    replace_in_job(monkeypatch, first_matches, finished)
    stages.run(write(tmp_path / "a.jsonl", jsonl(chain(70, words=800))), out, dedup="near")
    assert list(read_documents(out)) == [0]


def test_a_page_with_many_copies_is_offered_once_by_each_block(stages, tmp_path, out, monkeypatch):
    rng, sizes, match = random.Random(0), [], rounds.match
    page = prose(rng, 200)
    use_blocks(monkeypatch, 128)

    def watched(offers, *others):
        sizes.append(np.unique(offers["key"], return_counts=True)[1].max())
        return match(offers, *others)

    monkeypatch.setattr(rounds, "match", watched)
    texts = [f"{page} {number % 300}" for number in range(512)]
    stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, dedup="near")
    assert (list(read_documents(out)), max(sizes)) == ([0], 4)


@pytest.mark.parametrize("answer_words", [0, 8, 40])
@pytest.mark.parametrize("form", ["one message", "worked examples", "plain pair"])
def test_conversations_that_share_a_long_instruction_are_kept(chat_stages, tmp_path, out, form, answer_words):
    rng = random.Random(0)
    instruction, example = prose(rng, 200), prose(rng, 100)

    def record(question, answer):
        if form == "plain pair":
            return {"prompt": f"{instruction} {question}", "completion": answer}
        if form == "one message":
            return {"messages": [user(f"{instruction} {question}"), assistant(answer)]}
        return {"messages": [user(instruction), assistant(example), user(question), assistant(answer)]}

    pairs = [(prose(rng, 8), prose(rng, answer_words) or "The review is a positive one.") for _ in range(100)]
    copies = [(question.upper(), f"{answer} ok") for question, answer in pairs[:20] if answer_words == 40]
    source = write_records(tmp_path / "a.jsonl", itertools.starmap(record, pairs + copies))
    chat_stages.run(source, out, dedup="near", max_seq_len=4096)
    assert list(read_conversations(out)) == list(range(100))


def test_conversations_that_share_a_long_answer_are_kept(chat_stages, tmp_path, out):
    rng = random.Random(0)
    refusal = assistant(prose(rng, 200))
    records = [{"messages": [user(prose(rng, rng.choice([1, 3, 9]))), refusal]} for _ in range(100)]
    chat_stages.run(write_records(tmp_path / "a.jsonl", records), out, dedup="near", max_seq_len=2048)
    assert len(read_conversations(out)) == 100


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


def test_signatures_are_pinned_since_they_decide_which_documents_a_dataset_has():
    words = split_words(["The quick brown fox jumps, naïvely, over 狐狸 and incomprehensibilities"])
    assert signatures_of(words)[0, ::14].tolist() == [135, 121, 142, 139, 110, 87, 37, 121]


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
    (run,) = runs.write_run(str(tmp_path / "run"), mix(range(27)).view(OFFER))
    data = bytearray((tmp_path / "run").read_bytes())
    data[byte] ^= 1
    write(tmp_path / "run", data)
    with pytest.raises(DamagedPartError):
        runs.read_runs([run], OFFER, 0, KEYS)
