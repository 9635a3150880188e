"""A whole recipe, through the real job, and what the commands say of it."""

import json
import random
import site
import subprocess
import sys
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from cleaning import RECIPE, prose, read_dropped, recipe_flags, write_raw_corpus
from corpora import ROOT, build, jsonl, read_manifest, read_texts, run_cli, snapshot, write
from shardmill.pipelines import WriteShards
from shardmill.schemas import DataConfig, SourceError


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cleaning")
    records, out = write_raw_corpus(folder), folder / "first/out"
    done = run_cli(
        "build", folder / "in", "--out", out, "--tokenizer=bytes", "--workers=1", *recipe_flags(folder)
    )
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(folder=folder, records=records, out=out, summary=done.stdout)


SKIPPED = {"transform": 5, "where": 10, "contaminated": 5, "duplicate": 4, "near_duplicate": 5}


def test_the_summary_manifest_card_and_report_tell_the_recipe_and_every_drop(built, tmp_path):
    manifest = read_manifest(built.out)
    assert manifest["counts"]["skipped"] == SKIPPED
    assert [step["step"] for step in manifest["recipe"]] == [
        "transform",
        "where",
        "template",
        "decontaminate",
    ]
    assert str(built.folder) not in json.dumps(manifest)
    assert "-10 where             90.0% left" in built.summary
    assert "121 documents stored" in built.summary
    assert "    --where 'score >= 1'\n" in (built.out / "README.md").read_text()
    run_cli("report", built.out, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "score &gt;= 1" in page
    assert "<td>near duplicate</td><td>5</td><td>121</td>" in page


def test_inspect_shows_each_kind_of_drop_beside_its_cause(built):
    examples = json.loads(run_cli("inspect", built.out, "--dropped", "--json").stdout)["examples"]
    first = {each["reason"]: each for each in reversed(examples)}
    assert (first["duplicate"]["dropped"]["file"], first["duplicate"]["cause"]["file"]) == (
        "1.jsonl",
        "0.jsonl",
    )
    assert "SEVEN GREY MILLERS" in first["contaminated"]["dropped"]["text"]
    cause = first["contaminated"]["cause"]
    assert (cause["file"], cause["record"], cause["text"]) == ("evals.jsonl", 1, "")
    near = first["near_duplicate"]
    assert near["dropped"]["text"].endswith(" edited")
    assert near["dropped"]["text"].startswith(near["cause"]["text"])
    shown = run_cli("inspect", built.out, "--dropped").stdout
    assert ["dropped:", "0.jsonl,", "record", "4", "benchmark:", "evals.jsonl,", "record", "1"] in map(
        str.split, shown.splitlines()
    )


def test_verify_and_trace_work_through_the_steps(built):
    done = run_cli("verify", built.out, "--source", "--json")
    assert (done.returncode, json.loads(done.stdout)["compared_records"]) == (0, 150), done.stdout
    (row,) = json.loads(run_cli("trace", built.out, "--step=0", "--batch-size=1", "--json").stdout)["rows"]
    for segment in row["segments"]:
        record = built.records[30 * int(segment["file"][0]) + segment["record"] - 1]
        assert segment["text"] in f"{record['title']}\n\n{record['body']}"


@pytest.mark.integration
def test_five_workers_and_a_configuration_file_give_the_same_bytes(built, tmp_path, out):
    files = {
        "transform": f"{built.folder}/clean.py:no_spam",
        "decontaminate": str(built.folder / "evals.jsonl"),
    }
    config = write(tmp_path / "build.yaml", json.dumps(RECIPE | files).encode())
    run_cli(
        "build", built.folder / "in", "--out", out, "--tokenizer=bytes", "--workers=5", "--config", config
    )
    assert snapshot(out) == snapshot(built.out)


def write_shards(elements, out, *flags, **settings):
    config = DataConfig(output_dir=out, cache_dir=f"{out}.cache", tokenizer_path="bytes", **settings)
    with beam.Pipeline(FnApiRunner(), PipelineOptions(list(flags))) as pipeline:
        pipeline | beam.Create(elements) | WriteShards(config)


@pytest.mark.integration
def test_write_shards_takes_the_same_recipe(built, tmp_path):
    def no_spam(record):
        return None if record["title"] == "spam" else record

    recipe = RECIPE | {"transform": no_spam, "decontaminate": built.folder / "evals.jsonl"}
    write_shards(built.records, tmp_path / "one", **recipe)
    write_shards(built.records[::-1], tmp_path / "two", "--direct_runner_bundle_repeat=1", **recipe)
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "two")
    assert read_manifest(tmp_path / "one")["counts"]["skipped"] == SKIPPED
    assert len(read_dropped(tmp_path / "one")) == 14
    with pytest.raises(SourceError, match="no column 'scroe'; the columns found are 'title'"):
        write_shards(built.records, tmp_path / "three", where="scroe > 1")


@pytest.mark.integration
@pytest.mark.timeout(600)
def test_the_example_applies_datatroves_quality_filter(tmp_path, out):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (own,) = (tmp_path / "venv").glob("lib/*/site-packages")
    write(own / "ours.pth", f"import site; site.addsitedir({site.getsitepackages()[0]!r})".encode())
    python = tmp_path / "venv/bin/python"
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-compile", "datatrove", "spacy", "regex"], check=True
    )
    good = "The miller and his wife have gone to the market with all of that flour. " * 6
    source = write(tmp_path / "a.jsonl", jsonl(["Too short.", good, prose(random.Random(0), 80)]))
    main = "from shardmill.pipelines.cli import main; main()"
    words = [
        "build",
        source,
        "--tokenizer=bytes",
        "--out",
        out,
        f"--transform={ROOT}/examples/gopher_filter.py:keep_good",
    ]
    subprocess.run([python, "-P", "-c", main, *words], check=True)
    assert read_texts(out) == [good]


@pytest.mark.integration
def test_a_million_copies_of_one_page_leave_one(tmp_path, out):
    for number in range(4):
        write(tmp_path / f"in/{number}.txt", b"a b c d e f\n" * 250_000)
    manifest = build(tmp_path / "in", out, dedup="near", workers=2)
    assert (manifest.counts.skipped, read_texts(out)) == ({"duplicate": 999_999}, ["a b c d e f"])
