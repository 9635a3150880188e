"""--dedup-against, compared with a plain model and with the true similarity."""

import random
import shutil

import pytest

from chats import assistant, read_conversations, user
from cleaning import jaccard, prose, read_dropped, write_records
from corpora import ROOT, build, jsonl, read_documents, read_manifest, read_texts, snapshot, write
from partitions import OPTIONS, partitions_of, read_partitions, write_labelled
from shardmill.pipelines.parts import dedup_index
from shardmill.pipelines.stages.deduplicate import runs, sign
from shardmill.schemas import BuildError, ConfigError, DatasetError, SourceError
from stages import force_merging, shrink


def make_tiny(patch, block, per_file):
    shrink(patch, task_bytes=3000, part_bytes=5000, writer_tokens=10**5)
    patch.setattr("shardmill.pipelines.parts.corpus.BUCKET_TOKENS", 10**5)
    force_merging(patch, 4)
    patch.setattr(runs, "MOST_BYTES", 20_000)
    patch.setattr(dedup_index, "RECORDS_PER_FILE", per_file)
    for dedup in ("exact", "near"):
        patch.setitem(sign.BLOCK_RECORDS, dedup, block)


@pytest.mark.parametrize(
    ("dedup", "block", "per_file"), [("exact", 16, 64), ("exact", 64, 16), ("near", 32, 32)]
)
def test_over_three_months_each_text_is_stored_once_in_its_first_partition(
    stages, tmp_path, monkeypatch, dedup, block, per_file
):
    make_tiny(monkeypatch, block, per_file)
    firsts, months = {}, []
    for month in range(3):
        sources, records = write_labelled(tmp_path / f"in-{month}", month, earlier=list(firsts))
        out, options = tmp_path / f"month-{month}", OPTIONS | {"dedup": dedup, "val_fraction": 0.2}
        fingerprint = stages.run(sources, out, dedup_against=months, **options).manifest.fingerprint
        kept, dropped = {}, {}
        for doc_id, (name, text) in enumerate(records):
            dataset, first = firsts.setdefault(text, (fingerprint, doc_id))
            if (dataset, first) == (fingerprint, doc_id):
                kept[doc_id] = name
            else:
                dropped[doc_id] = (first, None, None) if dataset == fingerprint else (None, dataset, first)
        assert partitions_of(out) == kept
        causes = {
            doc_id: (row["kept_doc_id"], row["earlier_dataset"], row["earlier_doc_id"])
            for doc_id, row in read_dropped(out).items()
        }
        assert causes == dropped
        assert len({dataset for _, dataset, _ in dropped.values()}) == month + 1
        months.append(out)
        shutil.rmtree(tmp_path / f"in-{month}")
        shutil.rmtree(f"{out}.cache")


@pytest.mark.parametrize("is_tiny", [False, True])
def test_near_copies_of_an_earlier_dataset_go_and_documents_with_its_header_stay(
    stages, tmp_path, out, monkeypatch, is_tiny
):
    if is_tiny:
        make_tiny(monkeypatch, 16, 32)
    rng = random.Random(0)
    header = prose(rng, 100)
    old = [f"{header} {prose(rng, 100)}" for _ in range(60)]
    new = (
        [f"{text} edited" for text in old[::2]]
        + [f"{header} {prose(rng, 100)}" for _ in range(30)]
        + old[:10]
    )
    new += [f"{text} twice" for text in new[25:35]]
    options = {"dedup": "near", "max_seq_len": 2048}
    stages.run(write(tmp_path / "old.jsonl", jsonl(old)), tmp_path / "old", val_size=20, **options)
    built = stages.run(
        write(tmp_path / "new.jsonl", jsonl(new)), out, dedup_against=tmp_path / "old", **options
    )
    assert read_texts(out) == new[30:60]
    assert built.manifest.counts.skipped == {"duplicate": 10, "near_duplicate": 40}
    for doc_id, row in read_dropped(out).items():
        kept = new[row["kept_doc_id"]] if row["earlier_dataset"] is None else old[row["earlier_doc_id"]]
        assert jaccard(new[doc_id], kept) > 0.9


def test_a_partition_counts_alone_and_two_earlier_datasets_may_overlap(stages, tmp_path, out):
    texts = [prose(random.Random(number), 30) for number in range(4)]
    records = [
        {"text": text, "topic": name} for text, name in zip(texts, ["a/x", "ab/x", "b/x"], strict=False)
    ]
    old, new = write_records(tmp_path / "old.jsonl", records), write(tmp_path / "new.jsonl", jsonl(texts))
    for name in ("one", "two"):
        stages.run(old, tmp_path / name, dedup="near", partition_by="{{ topic }}")
    for dedup in ("exact", "near"):
        against = [tmp_path / "one/a", tmp_path / "two/a/x", tmp_path / "two/b"]
        stages.run(new, out, dedup=dedup, dedup_against=against, overwrite=True)
        assert sorted(read_documents(out)) == [1, 3]


def test_a_conversation_of_an_earlier_dataset_goes_and_another_answer_stays(chat_stages, tmp_path, out):
    records = [{"messages": [user("why"), assistant(answer)]} for answer in ("so", "no idea")]
    chat_stages.run(write_records(tmp_path / "old.jsonl", records[:1]), tmp_path / "old", dedup="exact")
    chat_stages.run(
        write_records(tmp_path / "new.jsonl", records), out, dedup="exact", dedup_against=tmp_path / "old"
    )
    assert list(read_conversations(out)) == [1]


def write_answers(path, questions):
    """Each answer is new, so none is a copy."""
    records = [
        {"messages": [user(f"q{question}"), assistant(f"{path.stem} {at}")], "source": f"s{at % 3}"}
        for at, question in enumerate(questions)
    ]
    return write_records(path, records)


def ids_by_split(dataset):
    manifest, found = read_manifest(dataset), {"train": set(), "validation": set()}
    for (_, split), documents in read_partitions(dataset).items() if manifest.get("partitions") else ():
        found[split] |= set(documents)
    return found | {split: set(read_conversations(dataset, split)) for split in manifest["splits"]}


BY_SOURCE = {"partition_by": "{{ source }}"}


@pytest.mark.parametrize(
    ("dedup", "months"),
    [
        ("exact", [{"val_size": 12}, {}, {"val_size": 30}]),
        ("near", [{"val_fraction": 0.1}, {"val_fraction": 0.3}, {"val_size": 3}]),
        ("exact", [{}, {"val_size": 20}, {"val_fraction": 0.05}]),
        ("near", [BY_SOURCE | {"val_size": 4}, BY_SOURCE | {"val_size": 2}, BY_SOURCE]),
    ],
)
def test_no_question_is_held_out_in_one_month_and_trained_on_in_another(
    chat_stages, tmp_path, monkeypatch, dedup, months
):
    make_tiny(monkeypatch, 16, 32)
    rng, earlier, sides = random.Random(0), [], {"train": set(), "validation": set()}
    for month, options in enumerate(months):
        questions = [rng.randrange(80 * (month + 1)) for _ in range(160)]
        out = tmp_path / f"month-{month}"
        source = write_answers(tmp_path / f"in-{month}.jsonl", questions)
        counts = chat_stages.run(source, out, dedup=dedup, dedup_against=earlier, **options).manifest.counts
        found = ids_by_split(out)
        for split, ids in found.items():
            sides[split] |= {questions[doc_id] for doc_id in ids}
        assert not sides["train"] & sides["validation"]
        assert found["train"] == {at for at, each in enumerate(questions) if each not in sides["validation"]}
        assert counts.skipped.get("validation_copy", 0) == 160 - sum(map(len, found.values()))
        if "val_size" in options:
            assert len(found["validation"]) == options["val_size"] * (3 if "partition_by" in options else 1)
        earlier.append(out)


def test_new_answers_to_old_questions_are_held_out_only_where_those_were(chat_stages, tmp_path, out):
    old, new = (write_answers(tmp_path / f"{name}.jsonl", range(400)) for name in ("old", "new"))
    chat_stages.run(old, tmp_path / "old", dedup="exact", val_fraction=0.25)
    before, options = ids_by_split(tmp_path / "old"), {"dedup": "exact", "dedup_against": tmp_path / "old"}
    chat_stages.run(new, out, val_fraction=0.5, **options)
    assert ids_by_split(out) == before
    chat_stages.run(new, out, overwrite=True, **options)
    assert ids_by_split(out) == before | {"validation": set()}
    with pytest.raises(ConfigError, match=f"Pass --val-size {len(before['validation'])}, or leave"):
        chat_stages.run(new, tmp_path / "more", val_size=300, **options)

    chat_stages.run(old, tmp_path / "old", dedup="exact", overwrite=True)
    with pytest.raises(ConfigError, match=r"only 0 of these conversations.*Leave out --val-fraction"):
        chat_stages.run(new, tmp_path / "more", val_fraction=0.5, **options)


def test_what_cannot_serve_is_refused_with_the_remedy(stages, chat_stages, source, tmp_path, out):
    for dedup in ("none", "exact"):
        stages.run(source, tmp_path / dedup, dedup=dedup)
    stages.run(tmp_path / "exact", tmp_path / "repacked")
    shutil.copytree(tmp_path / "exact", tmp_path / "damaged")
    next(tmp_path.glob("damaged/dedup/*/*")).unlink()
    older = shutil.copytree(tmp_path / "exact", tmp_path / "older") / "manifest.json"
    older.write_text(older.read_text().replace('"dedup_index"', '"unknown"'))
    for against, dedup, cause in [
        (tmp_path / "exact", "none", "needs --dedup exact or --dedup near"),
        (tmp_path / "none", "exact", "without --dedup.*again with --dedup exact"),
        (ROOT / "tests/fixtures/v1/a", "near", "without --dedup.*again with --dedup near"),
        (tmp_path / "older", "exact", "another release.*again with --dedup exact"),
        (tmp_path / "exact", "near", "cannot show near copies.*again with --dedup near"),
        (tmp_path / "repacked", "near", "name the dataset that it was made from"),
        (tmp_path / "damaged", "exact", "000000.arrow is missing"),
        (source, "exact", "not its corpus"),
        ("https://127.0.0.1/old?secret", "exact", "Download https://127.0.0.1/old first"),
    ]:
        with pytest.raises((ConfigError, DatasetError), match=cause):
            stages.prepare(source, out, dedup=dedup, dedup_against=against)
    with pytest.raises(ConfigError, match="built from text, and this corpus is chat"):
        chat_stages.prepare(source, out, dedup="exact", dedup_against=tmp_path / "exact")
    with pytest.raises(ConfigError, match="Name a repacked copy"):
        stages.prepare(tmp_path / "none", out, dedup="exact", dedup_against=tmp_path / "exact")
    with pytest.raises(ConfigError, match="both --dedup-against and --out"):
        stages.prepare(
            source, tmp_path / "exact", dedup="exact", dedup_against=tmp_path / "exact", overwrite=True
        )
    with pytest.raises(SourceError, match="all 200 documents are copies"):
        stages.run(source, out, dedup="exact", dedup_against=tmp_path / "exact")

    index = next(tmp_path.glob("exact/dedup/*/*"))
    index.write_bytes(index.read_bytes()[:-100] + b"x" * 100)
    with pytest.raises(DatasetError, match=r"000000.arrow.*checksum"):
        stages.run(source, out, dedup="exact", dedup_against=tmp_path / "exact")


@pytest.mark.integration
def test_the_beam_job_agrees_and_notices_that_the_earlier_dataset_has_changed(
    stages, source, texts, tmp_path, out
):
    old = tmp_path / "old"
    stages.run(write(tmp_path / "old.jsonl", jsonl(texts[:50])), old, dedup="near")
    stages.run(source, tmp_path / "direct", dedup="near", dedup_against=old)
    build(source, out, dedup="near", dedup_against=old)
    assert snapshot(out) == snapshot(tmp_path / "direct")
    stages.run(write(tmp_path / "old.jsonl", jsonl(texts[:60])), old, dedup="near", overwrite=True)
    with pytest.raises(BuildError, match="gave other rows"):
        build(source, out, dedup="near", dedup_against=old)
