import json
import shutil
import subprocess
import sys

import pytest

from corpora import ROOT, build, jsonl, make_texts, read_manifest, run_cli, snapshot, write
from shardmill.pipelines.sources.formats import quotes
from shardmill.pipelines.stages.write import fill
from shardmill.schemas import Manifest

SHARDS = [f"train/shard-0000{n}-of-00004.arrow" for n in range(4)]


@pytest.fixture(scope="module")
def built(stages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    source = write(folder / "a.jsonl", jsonl(["", *make_texts(100)]))
    stages.run(source, folder / "out", num_shards=4, val_size=5, bos=True)
    return folder / "out"


@pytest.fixture
def copy(built, out):
    return shutil.copytree(built, out)


def named(result):
    assert (result.status, result.values["ok"]) == (1, False)
    return [problem["path"] for problem in result.values["problems"]]


@pytest.mark.parametrize("packing", ["concat", "best-fit", "pad"])
def test_a_fresh_dataset_is_whole(command, stages, source, out, packing):
    stages.run(source, out, packing=packing, val_size=9, num_shards=3, bos=True)
    assert command("verify", out, "--json").values["problems"] == []


@pytest.mark.parametrize("dataset", sorted(ROOT.glob("tests/fixtures/v*/*/")), ids=lambda path: path.name)
def test_a_stored_dataset_of_each_format_passes_every_command(command, dataset, tmp_path):
    assert "is whole" in command("verify", dataset).text
    for words in (["inspect"], ["report", "--out", tmp_path / "a.html"]):
        assert command(*words, dataset).status == 0
    if read_manifest(dataset)["settings"]["packing"] == "concat":
        assert command("export", "--out", tmp_path / "a", dataset).status == 0


def test_a_key_that_a_later_writer_adds_and_seals_is_no_edit(command, stages, source, out, monkeypatch):
    dump = Manifest.model_dump_json
    monkeypatch.setattr(
        Manifest, "model_dump_json", lambda *one, **how: '{"later": 1,' + dump(*one, **how)[1:]
    )
    stages.run(source, out)
    assert read_manifest(out)["later"] == 1
    assert command("verify", out).status == 0


def test_every_bad_file_is_named(command, copy):
    data = bytearray((copy / SHARDS[0]).read_bytes())
    data[len(data) // 2] ^= 1
    write(copy / SHARDS[0], data)
    (copy / SHARDS[1]).unlink()
    third, fourth = ((copy / name).read_bytes() for name in SHARDS[2:])
    write(copy / SHARDS[2], fourth)
    write(copy / SHARDS[3], third)
    write(copy / "tokenizer/tokenizer.json", b"{}")
    stray = "train/shard-00000-of-00009.arrow"
    write(copy / stray, third)
    assert named(command("verify", copy, "--json")) == [*SHARDS, "tokenizer/tokenizer.json", stray]


def numbers_in(values, path=()):
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        if isinstance(value, dict | list):
            yield from numbers_in(value, (*path, key))
        elif type(value) is int:
            yield (*path, key)


def test_an_edit_of_any_number_in_the_manifest_is_caught(command, built, copy):
    paths = list(numbers_in(read_manifest(built)))
    assert ("counts", "skipped", "empty") in paths
    for *parents, key in paths:
        manifest = holder = read_manifest(built)
        for parent in parents:
            holder = holder[parent]
        holder[key] += 1
        write(copy / "manifest.json", json.dumps(manifest).encode())
        assert named(command("verify", copy, "--json")), (*parents, key)


@pytest.mark.parametrize(
    ("at", "value", "cause"),
    [
        (5, 300, "has the id 300"),
        (0, 7, "does not start with BOS"),
        (-1, 7, "padding"),
        (12, 7, "does not end with EOS"),
    ],
)
def test_wrong_tokens_under_a_right_checksum_are_caught(
    command, stages, tmp_path, out, monkeypatch, at, value, cause
):
    copy = fill._copy
    monkeypatch.setattr(fill, "_copy", lambda *given: (copy(*given), given[-1].put(at, value))[0])
    stages.run(write(tmp_path / "a.txt", b"eleven long"), out, bos=True)
    assert cause in command("verify", out).text


def test_a_remote_dataset_is_checked_too(command, built, site):
    urls = {path: site.put(f"data/{path}", data) for path, data in snapshot(built).items()}
    url = urls["manifest.json"].removesuffix("/manifest.json")
    assert command("verify", url).status == 0
    assert (
        command("inspect", url, "--row=9", "--json").values
        == command("inspect", built, "--row=9", "--json").values
    )
    site.put(f"data/{SHARDS[2]}", b"short")
    assert named(command("verify", url, "--json")) == [SHARDS[2]]


@pytest.mark.integration
def test_the_source_check_sees_an_edited_record_wherever_the_corpus_is(tmp_path, out):
    texts = ["", "a\ud800", "<|endoftext|>", *make_texts(40)]
    write(tmp_path / "in/a.jsonl", jsonl(texts, "body"))
    build(
        tmp_path / "in",
        out,
        text_column="body",
        packing="best-fit",
        tokenizer_path="openai-community/gpt2",
        max_seq_len=16,
    )
    assert json.loads(run_cli("verify", out, "--source", "--json").stdout)["compared_records"] == 43

    texts[9] = texts[9].replace("0.", "9.")
    write(tmp_path / "moved/a.jsonl", jsonl(texts, "body"))
    done = run_cli("verify", out, "--source", tmp_path / "moved")
    assert done.returncode == 1
    assert done.stdout.startswith("a.jsonl, record 10 gives")
    assert "has 1 problem." in done.stdout


@pytest.mark.parametrize("bad_row", ["", "9\ttoo\twide\n"])
def test_the_source_check_names_the_cause_for_rows_that_were_merged(stages, tmp_path, out, bad_row):
    table = f'id\ttext\n{bad_row}0\tfirst\n1\t"Open\n2\tplain\n3\ta nail of 5"\n4\tlast\n5\tmore\n'
    source = write(tmp_path / "a.tsv", table.encode())
    with pytest.MonkeyPatch.context() as patch:  # Version 0.1 took every quote at its word.
        patch.setattr(quotes.RowReader, "_judge_all", lambda self, rows: rows)
        stages.run(source, out, on_error="skip")
    done = run_cli("verify", out, "--source", source)
    assert done.returncode == 1
    assert f'a.tsv, line {3 + bool(bad_row)}: a quote (") joins' in done.stdout
    assert "--quoting. The build" in done.stdout
    assert "--overwrite" in done.stdout
    assert "has 1 problem." in done.stdout


def test_looking_needs_none_of_the_builders_libraries(built, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()));"
        "from shardmill.pipelines.cli import main; main()"
    )
    heavy = (
        "apache_beam transformers datasets torch gigatoken isal msgspec filelock psutil cloudpickle pandas"
    )
    for absent, words in (
        (f"{heavy} tokenizers", ["verify"]),
        (f"{heavy} tokenizers", ["inspect"]),
        (f"{heavy} tokenizers", ["export", "--out", tmp_path / "a"]),
        (heavy, ["trace", "--step=0", "--batch-size=1"]),
        (heavy, ["report", "--out", tmp_path / "a.html"]),
    ):
        subprocess.run([sys.executable, "-c", script, absent, *words, built], check=True, capture_output=True)
