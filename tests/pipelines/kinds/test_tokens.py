"""--pretokenized on tables, and the rest of the job on token ids."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chats import write_records
from corpora import EOS, build, read_manifest, run_cli, snapshot
from shardmill.loader import ShardStream
from shardmill.schemas import ConfigError, SourceError
from token_files import in_any_order, make_documents, read_ids, read_labelled, with_prompt

DOCUMENTS = make_documents(80)
ANSWERED = [with_prompt(ids[:-1], 2) for ids in make_documents(80, 1, longest=40) if len(ids) < 60]


@pytest.fixture
def run(stages, tmp_path, out):
    def run(records, **settings):
        source = write_records(tmp_path / "a.jsonl", records)
        return stages.run(source, out, pretokenized=True, **settings).manifest

    return run


def unlabelled(documents):
    return [{"input_ids": ids} for ids in documents]


def save_csv(records, path):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)


def save_arrow(records, path):
    table = pa.Table.from_pylist(records)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.jsonl", lambda records, path: write_records(path, records)),
        ("a.json", lambda records, path: path.write_text(json.dumps(records, indent=1))),
        ("a.parquet", lambda records, path: pq.write_table(pa.Table.from_pylist(records), path, 9)),
        ("a.arrow", save_arrow),
        ("a.csv", save_csv),
    ],
)
def test_labels_become_masks_and_padding_is_removed_in_each_format(stages, tmp_path, out, name, save):
    padded = [
        {
            "input_ids": [0] * (at % 3) + each["input_ids"] + [EOS] * 2,
            "labels": [0] * (at % 3) + each["labels"] + [-100] * 2,
            "attention_mask": [0] * (at % 3) + [1] * len(each["labels"]) + [0] * 2,
        }
        for at, each in enumerate(ANSWERED)
    ]
    save(padded, tmp_path / name)
    manifest = stages.run(tmp_path / name, out, pretokenized=True).manifest
    assert read_labelled(out) == ANSWERED
    assert (manifest.settings.packing, manifest.format_version) == ("best-fit", 3)
    labels = [label for batch in ShardStream(out, 1) for label in batch["labels"][0] if label != -100]
    assert sorted(labels) == sorted(label for each in ANSWERED for label in each["labels"][2:])


def test_only_a_document_without_labels_gets_the_eos_that_it_lacks(run, out):
    records = [*unlabelled([[1, 2], [3, EOS], [EOS, 4], []]), with_prompt([5, 6], 0), {"input_ids": None}]
    manifest = run(records)
    assert read_ids(out) == [[1, 2, EOS], [3, EOS], [EOS, 4, EOS], [5, 6]]
    assert (manifest.counts.skipped, manifest.settings.has_masks) == ({"empty": 2}, False)
    run(records, eos=False, overwrite=True)
    assert read_ids(out) == [[1, 2], [3, EOS], [EOS, 4], [5, 6]]


def test_a_long_document_is_split_only_if_it_has_no_prompt(run, out):
    long = max(DOCUMENTS, key=len)
    run([*ANSWERED, with_prompt(long, 0)])
    assert read_labelled(out)[-1] == with_prompt(long, 0)
    assert run_cli("verify", out).returncode == 0
    with pytest.raises(ConfigError, match=f"--max-seq-len {len(long)}"):
        run([*ANSWERED, with_prompt(long, 9)], overwrite=True)
    run([*ANSWERED, with_prompt(long, 9)], overwrite=True, too_long="truncate")
    assert read_labelled(out)[-1] == with_prompt(long[:64], 9)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 258]}, "its token 1 has the id 258"),
        ({"input_ids": [1, -100]}, "its token 1 has the id -100"),
        ({"input_ids": [1, 2**70]}, "no list of whole numbers"),
        ({"input_ids": [1.5]}, "no list of whole numbers"),
        ({"input_ids": [[1, 2], [3]]}, "no list of whole numbers"),
        ({"input_ids": [1, None]}, "no list of whole numbers"),
        ({"input_ids": "[1 2 ... 9]"}, "no list of whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "token 0 has the id 1 and the label 2"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 ids, and 1 values in 'labels'"),
        ({"input_ids": [1, 2], "labels": 1}, "'labels' is no list"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "attention_mask has other values"),
        ({"input_ids": [1, *[EOS] * 16], "labels": [1, *[-100] * 16]}, "padded with the id 256"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1]}, "it has completion_mask"),
    ],
)
def test_a_bad_record_stops_the_build_and_is_named(run, record, cause):
    with pytest.raises(SourceError, match=f"a.jsonl, line 3: .*{cause}"):
        run([*unlabelled(DOCUMENTS[:2]), record])


@pytest.mark.parametrize(
    ("alone", "packed"),
    [
        ({"seq_lengths": [4]}, {"seq_lengths": [2, 2]}),
        ({"position_ids": [0, 1, 2, 3]}, {"position_ids": [0, 1, 0, 1]}),
        (
            {"position_ids": [0, 0, 1, 2], "attention_mask": [0, 1, 1, 1]},
            {"position_ids": [0, 0, 1, 0], "attention_mask": [0, 1, 1, 1]},
        ),
    ],
)
def test_labelled_rows_that_are_packed_already_are_refused(run, alone, packed):
    records = [with_prompt([1, 2, 3, 4], 2) | each for each in (alone, packed)]
    with pytest.raises(SourceError, match=r"line 2: .*a packed row of 2 documents"):
        run(records)
    assert run(records, labels=False).counts.documents == 2


def test_a_mask_that_first_comes_late_is_never_dropped_unasked(run, out):
    records = [*unlabelled([[1, EOS]] * 600), ANSWERED[0]]
    with pytest.raises(SourceError, match=r"line 601: .*--labels"):
        run(records)
    run(records, labels=True)
    assert read_labelled(out)[-1] == ANSWERED[0]
    run(records, labels=False, overwrite=True)
    assert read_labelled(out)[-1] == with_prompt(ANSWERED[0]["input_ids"], 0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"template": "{{ a }}"}, "--template needs text"),
        ({"decontaminate": "evals"}, "--decontaminate needs text"),
        ({"dedup": "near"}, "--dedup near needs text"),
        ({"transform": len}, "--transform needs text"),
        ({"chat": True}, "--chat needs text"),
        ({"bos": True}, "--bos needs text"),
        ({"packing": "concat"}, "--packing concat would part answers"),
    ],
)
def test_what_needs_text_is_refused(run, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        run(ANSWERED, **settings)


def test_limits_filters_copies_validation_and_partitions_work(run, out):
    records = [{"input_ids": ids, "keep": at % 4 > 0} for at, ids in enumerate(DOCUMENTS * 3)]
    by_length = "{{ 'long' if _tokens > 8 else 'short' }}"
    manifest = run(records, where="keep", dedup="exact", max_samples=100, val_size=2, partition_by=by_length)
    assert manifest.counts.skipped == {"where": 34, "duplicate": 40}
    for name, partition in manifest.partitions.items():
        expected = [ids for at, ids in enumerate(DOCUMENTS) if at % 4 and (len(ids) > 8) == (name == "long")]
        assert sum(split.tokens for split in partition.splits.values()) == sum(map(len, expected))
        assert partition.splits["validation"].documents == min(2, len(expected) // 10)


def test_another_answer_to_a_held_out_prompt_is_not_trained_on(run, out):
    records = [with_prompt([1, 2, 3, 4, prompt, answer], 5) for prompt in range(50) for answer in (7, 8)]
    run(records, val_fraction=0.3)
    train, held_out = ({ids[4] for ids in read_ids(out, split)} for split in ("train", "validation"))
    assert held_out
    assert not train & held_out
    assert in_any_order(read_labelled(out) + read_labelled(out, "validation")) == in_any_order(records)


@pytest.mark.integration
def test_the_commands_work_on_it_and_its_card_builds_it_again(tmp_path, out):
    source = write_records(tmp_path / "a.jsonl", ANSWERED)
    assert "needs --tokenizer" in run_cli("build", source, "--pretokenized", "--out", out).stderr
    words = ["build", source, "--pretokenized", "--tokenizer=openai-community/gpt2", "--max-seq-len=64"]
    assert "documents" in run_cli(*words, "--out", out, "--dry-run").stdout
    assert "One document, with what is trained on" in run_cli(*words, "--out", out).stdout
    assert "nothing to do" in run_cli(*words, "--out", out).stdout
    assert "against the source" in (done := run_cli("verify", out, "--source")).stdout, done.stderr
    assert done.returncode == 0
    assert "a.jsonl, record" in run_cli("trace", out, "--step=0", "--batch-size=1").stdout
    assert run_cli("report", out, "--out", tmp_path / "report.html").returncode == 0
    assert "--tokenizer openai-community/gpt2" in (out / "README.md").read_text()
    build(source, tmp_path / "two", pretokenized=True, tokenizer_path="openai-community/gpt2", workers=2)
    assert snapshot(tmp_path / "two") == snapshot(out)
    assert read_manifest(out)["settings"]["labels"]
