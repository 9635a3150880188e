"""BOS, EOS and special tokens in the text: what is stored, and what the user is told."""

import json

import pytest

from corpora import jsonl, read_manifest, run_cli, write
from reference import GPT2, ROBERTA, SMOLLM2, T5, autotokenizer_ids, build_texts, report_of
from shardmill.schemas import ConfigError, TokenizerError


def test_a_special_token_that_the_model_makes_from_text_is_counted(tmp_path, out):
    texts = ["Was <s>ten</s> coins", "Was ten coins", "An <unk> or a \u2603", "<extra_id_3></s>"]
    manifest, documents = build_texts(tmp_path, texts, tokenizer_path=T5, max_seq_len=3)
    assert documents[0] == [2751, 3, 2, 7, 3155, 324, 1, 10579, 1]
    assert documents == [[*ids, 1] for ids in autotokenizer_ids(T5, texts)]
    assert manifest.counts.with_special_tokens == 2
    warnings = " ".join(report_of(out)["warnings"])
    assert "in 2 documents, text that spells a special token became that token" in warnings
    assert "ordinary text" not in warnings


@pytest.mark.integration
def test_markers_that_the_text_has_already_are_warned_of(tmp_path, out):
    texts, settings = (
        ["<s>Hello</s>", "Hello</s>", "Hello"],
        {"tokenizer_path": ROBERTA, "special_tokens": "parse"},
    )
    assert build_texts(tmp_path, texts, **settings)[1][0] == [0, 0, 31414, 2, 2]
    bos, eos = report_of(out)["warnings"]
    assert bos.startswith("1 document got <s> twice") and bos.endswith("--no-bos")  # noqa: PT018
    assert eos.startswith("2 documents got </s> twice") and eos.endswith("--no-eos")  # noqa: PT018

    assert build_texts(tmp_path, texts, "bare", bos=False, eos=False, **settings)[1][0] == [0, 31414, 2]
    assert report_of(tmp_path / "bare")["warnings"] == []


@pytest.mark.integration
def test_a_chat_models_eos_is_spelt_out_and_can_be_replaced(tmp_path):
    source, options = write(tmp_path / "a.jsonl", jsonl(["Hello"])), ["--tokenizer", SMOLLM2]
    done = run_cli("build", source, "--out", tmp_path / "chat", *options)
    assert "no BOS, EOS is <|im_end|> (id 2)" in done.stdout
    assert done.stderr.count("--eos-token '<|endoftext|>'") == 1

    plain = tmp_path / "plain"
    done = run_cli("build", source, "--out", plain, *options, "--eos-token=<|endoftext|>")
    assert "warning" not in done.stderr
    assert "1 document came from the cache" in done.stdout
    for printed in (done.stdout, run_cli("inspect", plain).stdout):
        assert "EOS is <|endoftext|> (id 0)" in printed
    assert json.loads(run_cli("inspect", plain, "--row=0", "--json").stdout)["input_ids"][:3] == [19556, 0, 2]
    assert run_cli("verify", plain, "--source").returncode == 0
    run_cli("report", plain, "--out", tmp_path / "a.html")
    assert "EOS is &lt;|endoftext|&gt; (id 0)" in (tmp_path / "a.html").read_text()

    chat, plain = read_manifest(tmp_path / "chat"), read_manifest(plain)
    assert chat["fingerprint"] != plain["fingerprint"]
    assert chat["tokenizer"]["fingerprint"] == plain["tokenizer"]["fingerprint"]  # so that they mix


def test_naming_the_tokenizers_own_eos_changes_nothing(tmp_path):
    default, _ = build_texts(tmp_path, ["a"], "default")
    assert build_texts(tmp_path, ["a"], "named", eos_token="<|endoftext|>")[0] == default


def test_any_one_token_can_end_documents(tmp_path):
    assert build_texts(tmp_path, ["a"], tokenizer_path=GPT2, eos_token="\n")[1] == [[64, 198]]


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        (
            {"eos_token": "<|endoftxt|>"},
            TokenizerError,
            r"not one token of bytes; .* include <\|endoftext\|>",
        ),
        ({"eos_token": "\u2603", "tokenizer_path": T5}, TokenizerError, "not one token"),
        ({"eos_token": "a", "eos": False}, ConfigError, "give one of them"),
    ],
)
def test_an_impossible_eos_token_is_refused(tmp_path, out, settings, error, cause):
    with pytest.raises(error, match=cause):
        build_texts(tmp_path, ["a"], **settings)
    assert not out.exists()
