"""What earlier releases built stays what the same command builds, unless it was wrong."""

import json

import pytest

from corpora import ROOT, build, jsonl, read_manifest, read_rows, read_texts, write
from reference import T5, build_texts
from shardmill.pipelines.stages import tokenize
from shardmill.pipelines.tokenizer import CheckedEncoder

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


@pytest.mark.parametrize(("name", "is_warned"), [(T5, True), ("bytes", False)])
def test_a_dataset_in_which_0_1_may_have_wrong_ids_gets_a_warning(tmp_path, out, caplog, name, is_warned):
    build_texts(tmp_path, ["a"], tokenizer_path=name)
    report = json.loads((out / "build.json").read_bytes())
    report["versions"]["shardmill"] = "0.1.0"
    (out / "build.json").write_text(json.dumps(report))
    build(tmp_path / "a.jsonl", out, tokenizer_path=name)
    assert ("shardmill verify --source" in caplog.text) == is_warned
