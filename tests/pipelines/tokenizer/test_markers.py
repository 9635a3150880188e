"""The token that ends each document."""

import json
from importlib.resources import files

import numpy as np
import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from corpora import jsonl, read_documents, read_manifest, run_cli, write
from reference import GPT2, SMOLLM2, T5, build_texts
from shardmill.loader import ShardLoader
from shardmill.pipelines.tokenizer.builtin import save_bytes_tokenizer
from shardmill.pipelines.tokenizer.markers import document_token, ends_only_turns
from shardmill.schemas import ConfigError, TokenizerError
from stages import Stages

LLAMA_3 = ["<|begin_of_text|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
PHI_3 = ["<s>", "</s>", "<|endoftext|>", "<|end|>"]
COHERE = ["<BOS_TOKEN>", "<EOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"]


def real_template(name):
    return (files("trl") / f"chat_templates/{name}.jinja").read_text("utf-8")


def save_look_alike(folder, special_tokens, eos, template):
    """A vocabulary of bytes, with a model's special tokens and its chat template."""
    folder.mkdir()
    save_bytes_tokenizer(folder)
    definition = json.loads((folder / "tokenizer.json").read_bytes()) | {"added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens({"extra_special_tokens": special_tokens, "eos_token": eos})
    tokenizer.add_tokens(["</s>"] if "</s>" not in special_tokens else [])  # Gemma has it as an HTML tag.
    if template:
        tokenizer.chat_template = real_template(template)
    tokenizer.save_pretrained(folder)
    return folder


def last_token(tmp_path, folder, **settings):
    stages = Stages(tmp_path / "frozen", tokenizer_path=folder, engine="tokenizers", **settings)
    built = stages.run(write(tmp_path / "a.jsonl", jsonl(["a"])), tmp_path / "out")
    last = read_documents(tmp_path / "out")[0][-1]
    return AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(last), built.remarks


@pytest.mark.parametrize(
    ("eos", "template", "expected"),
    [
        ("<|im_end|>", "qwen3", True),
        ("<|im_end|>", "phi4", True),
        ("<|im_end|>", None, True),
        ("<|eot_id|>", "llama3_1", True),
        ("<turn|>", "gemma4", True),
        ("<|return|>", "gptoss", True),
        ("<|endoftext|>", "qwen2_5_base", False),
        ("<|endoftext|>", "phi3", False),
        ("<eos>", "gemma3", False),
        ("</s>", "mistral", False),
        ("<\uff5cend\u2581of\u2581sentence\uff5c>", "deepseekv3", False),
        ("<|eod|>", "qwen3", False),
        ("<|eod|>", None, False),
    ],
)
def test_an_eos_that_belongs_to_chats_is_told_from_a_documents(eos, template, expected):
    assert ends_only_turns(eos, real_template(template) if template else "") == expected


@pytest.mark.integration
@pytest.mark.parametrize(
    ("special_tokens", "eos", "template", "expected"),
    [
        (LLAMA_3, "<|eot_id|>", "llama3_1", "<|end_of_text|>"),
        (PHI_3, "<|endoftext|>", "phi3", "<|endoftext|>"),
    ],
)
def test_documents_end_in_the_models_document_token(tmp_path, special_tokens, eos, template, expected):
    token, remarks = last_token(tmp_path, save_look_alike(tmp_path / "model", special_tokens, eos, template))
    said = f"documents end in {expected}, not in the tokenizer's own EOS, {eos}, which ends a chat turn"
    assert (token, remarks) == (expected, [] if eos == expected else [said])


@pytest.mark.integration
def test_an_unknown_document_token_stops_the_build_until_it_is_named(tmp_path, out):
    folder = save_look_alike(tmp_path / "model", COHERE, "<|END_OF_TURN_TOKEN|>", "cohere")
    settings = {"tokenizer_path": folder, "engine": "tokenizers"}
    with pytest.raises(TokenizerError, match=r"ends a chat turn.*--eos-token with one of .*<EOS_TOKEN>"):
        build_texts(tmp_path, ["a"], **settings)
    assert not out.exists()
    assert last_token(tmp_path, folder, eos_token="<EOS_TOKEN>")[0] == "<EOS_TOKEN>"
    assert build_texts(tmp_path, ["a"], "bare", eos=False, **settings)[1] == [[97]]


def test_of_two_possible_document_tokens_neither_is_taken(stages):
    tokenizer = stages.tokenizer.model_copy(update={"special_tokens": PHI_3, "eos_token": "<|end|>"})
    with pytest.raises(TokenizerError, match=r"--eos-token '<\|endoftext\|>' or --eos-token '</s>'"):
        document_token(tokenizer)


@pytest.mark.integration
def test_every_command_agrees_on_the_document_token_of_smollm2_instruct(tmp_path, out):
    source = write(tmp_path / "a.jsonl", jsonl(["Hello"]))
    done = run_cli("build", source, "--out", out, "--tokenizer", SMOLLM2, "--max-seq-len=4")
    assert "warning" not in done.stderr
    assert "documents end in <|endoftext|>, not in the tokenizer's own EOS, <|im_end|>" in done.stdout
    for printed in (done.stdout, run_cli("inspect", out).stdout):
        assert "EOS is <|endoftext|> (id 0)" in printed
    assert run_cli("verify", out, "--source").returncode == 0
    assert json.loads(run_cli("inspect", out, "--row=0", "--json").stdout)["segments"][0]["text"] == "Hello"
    run_cli("export", out, "--out", tmp_path / "flat")
    assert np.fromfile(tmp_path / "flat.bin", np.uint16).tolist() == [19556, 0]
    run_cli("report", out, "--out", tmp_path / "a.html")
    assert "EOS is &lt;|endoftext|&gt; (id 0)" in (tmp_path / "a.html").read_text()
    assert next(iter(ShardLoader(out, 1)))["labels"][0, 1:].tolist() == [0, -100, -100]


@pytest.mark.integration
def test_naming_a_chat_models_document_token_changes_nothing_and_its_eos_can_be_kept(tmp_path):
    default, _ = build_texts(tmp_path, ["Hello"], "default", tokenizer_path=SMOLLM2)
    named, _ = build_texts(tmp_path, ["Hello"], "named", tokenizer_path=SMOLLM2, eos_token="<|endoftext|>")
    kept, documents = build_texts(tmp_path, ["Hello"], "kept", tokenizer_path=SMOLLM2, eos_token="<|im_end|>")
    assert named == default
    assert documents == [[19556, 2]]
    assert kept.fingerprint != default.fingerprint
    assert kept.tokenizer.fingerprint == default.tokenizer.fingerprint  # so that they mix
    assert read_manifest(tmp_path / "kept")["settings"]["eos_token"] is None


def test_naming_the_tokenizers_own_eos_changes_nothing(tmp_path):
    default, _ = build_texts(tmp_path, ["a"], "default")
    assert build_texts(tmp_path, ["a"], "named", eos_token="<|endoftext|>")[0] == default


@pytest.mark.integration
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
@pytest.mark.integration
def test_an_impossible_eos_token_is_refused(tmp_path, out, settings, error, cause):
    with pytest.raises(error, match=cause):
        build_texts(tmp_path, ["a"], **settings)
    assert not out.exists()
