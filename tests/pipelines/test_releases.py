"""What earlier releases built stays what the same command builds, unless it was wrong."""

import json
import shutil

import pytest

from corpora import ROOT, build, jsonl, read_manifest, read_rows, read_texts, snapshot, write
from shardmill.pipelines import build_shards
from shardmill.pipelines.launch import already_built
from shardmill.pipelines.stages.tokenize import encode as tokenize
from shardmill.pipelines.tokenizer import CheckedEncoder
from shardmill.schemas import BuildError, DataConfig

MIXED = jsonl(
    ["ab", "a longer text, which fills three rows", "cdefgh", "", "twelve bytes", "i", "jk", "seven b"]
)
INPUTS = {
    "a": ("rows.jsonl", jsonl(f"row {number:05d} of it" for number in range(1000, 1025))),
    "b": ("rows.jsonl", jsonl(f"row {number:05d} of it" for number in range(2000, 2007))),
    "best-fit": ("corpus.jsonl", MIXED + b"oops\n"),
    "pad": ("corpus.jsonl", MIXED + b"oops\n"),
}


@pytest.mark.parametrize("name", INPUTS)
def test_the_inputs_of_format_1s_fixtures_give_their_rows_and_fingerprints(stages, tmp_path, out, name):
    fixture, (file, data) = ROOT / "tests/fixtures/v1" / name, INPUTS[name]
    then = read_manifest(fixture)
    stages.run(write(tmp_path / file, data), out, **then["settings"])
    now = read_manifest(out)
    assert now["fingerprint"] == then["fingerprint"]
    for part in ("source", "tokenizer"):
        assert now[part]["fingerprint"] == then[part]["fingerprint"]
    for split in then["splits"]:
        assert read_rows(out, split) == read_rows(fixture, split)


def test_tokens_that_0_1_cached_are_not_reused(stages, source, texts, tmp_path, out, monkeypatch):
    encode = CheckedEncoder.encode
    with monkeypatch.context() as patch:
        patch.setattr(tokenize, "CACHE_VERSION", 2)
        patch.setattr(CheckedEncoder, "encode", lambda self, texts: encode(self, ["wrong"] * len(texts)))
        stages.run(source, tmp_path / "old", cache_dir=tmp_path / "cache")
    assert stages.run(source, out, cache_dir=tmp_path / "cache").reused_documents == 0
    assert read_texts(out) == texts


def test_a_dataset_of_0_1_with_the_right_rows_is_compared_and_left_as_it_is(tmp_path, out):
    shutil.copytree(ROOT / "tests/fixtures/v1/a", out)
    report = {"build_id": "a1", "inputs_fingerprint": "0" * 32, "versions": {"shardmill": "0.1.0"}}
    write(out / "build.json", json.dumps(report).encode())
    before, (file, data) = snapshot(out), INPUTS["a"]
    settings = read_manifest(out)["settings"] | {"tokenizer_path": "bytes", "workers": 1}
    result = build_shards(DataConfig(data_files=write(tmp_path / file, data), output_dir=out, **settings))
    assert (result.already_built, result.compared, result.report) == (True, True, report)
    assert snapshot(out) == before


def test_a_dataset_that_an_earlier_release_misread_is_not_called_built(stages, source, texts, out):
    encode = CheckedEncoder.encode
    with pytest.MonkeyPatch.context() as patch:
        for module in (tokenize, already_built):
            patch.setattr(module, "CACHE_VERSION", 2)
        patch.setattr(CheckedEncoder, "encode", lambda self, texts: encode(self, ["wrong"] * len(texts)))
        stages.run(source, out)
    before = snapshot(out)
    with pytest.raises(BuildError, match=r"gave other rows.*--overwrite"):
        build(source, out)
    assert snapshot(out) == before

    build(source, out, overwrite=True)
    report = json.loads((out / "build.json").read_bytes())
    assert (read_texts(out), report["reused_documents"]) == (texts, 200)
