"""Workers with tokenizers 1.x, which `make shards` takes by itself where that helps."""

import json
import sys

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from corpora import run_cli
from reference import BERT, GPT2, T5, autotokenizer_ids, build_texts, report_of
from shardmill.schemas import TokenizerError


def worker_version(dataset):
    return report_of(dataset)["worker_versions"]["tokenizers"][0]


@pytest.mark.parametrize(
    ("name", "version", "said"),
    [
        (T5, "1", "The workers use tokenizers 1."),
        (BERT, "0", "differs from AutoTokenizer"),
        (GPT2, "0", "gigatoken"),
    ],
)
def test_the_fast_python_is_taken_where_it_is_needed_and_exact(
    tmp_path, out, monkeypatch, caplog, fast_python, name, version, said
):
    monkeypatch.setenv("SHARDMILL_FAST_PYTHON", fast_python)
    texts = ["------- end", "a\u166db"]
    with caplog.at_level("INFO", "shardmill"):
        _, documents = build_texts(tmp_path, texts, tokenizer_path=name, bos=False, eos=False)
    assert documents == autotokenizer_ids(name, texts)
    assert worker_version(out) == version
    assert said in caplog.text
    assert ("slow path" in caplog.text) == (name == BERT)


@pytest.mark.parametrize("python", ["/nowhere/python", "/bin/false", sys.executable])
def test_a_fast_python_that_is_of_no_use_costs_only_time(tmp_path, out, monkeypatch, caplog, python):
    monkeypatch.setenv("SHARDMILL_FAST_PYTHON", python)
    with caplog.at_level("INFO", "shardmill"):
        _, documents = build_texts(tmp_path, ["------- end"], tokenizer_path=T5)
    assert documents == [[3, 18, 14817, 14817, 414, 1]]
    assert f"{python} is of no use" in caplog.text


def test_unknown_characters_and_added_tokens_keep_their_ids_under_unigram(tmp_path, fast_python):
    # `x` has no piece of its own, so whether `ax` is taken turns on the penalty of an unknown character.
    pieces = [
        ("?", 0.0),
        ("a", -1.25),
        ("ax", -20.5),
        ("b", -1.5),
        ("bx", -20.5),
        ("ab", -2.75),
        ("aab", -1.0),
    ]
    backend = Tokenizer(models.Unigram(pieces, 0))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_tokens(["new"])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path / "unigram")
    texts = ["ax bx aabx abx new a"]
    _, documents = build_texts(
        tmp_path, texts, tokenizer_path=tmp_path / "unigram", worker_python=fast_python
    )
    assert documents == [[*autotokenizer_ids(tmp_path / "unigram", texts)[0], 8]]
    assert {2, 7} <= set(documents[0])


def test_scores_that_transformers_itself_has_moved_stay_as_it_has_them(tmp_path, out, fast_python):
    """Without a class of its own, AutoTokenizer parses the scores as `tokenizers` does, anew at each load."""
    backend = Tokenizer.from_file(hf_hub_download(T5, "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path / "generic")
    texts = [f"{character * length} end" for character in "-=._*" for length in range(1, 40)]
    _, documents = build_texts(tmp_path, texts, tokenizer_path=tmp_path / "generic", eos=False)
    assert documents == autotokenizer_ids(tmp_path / "generic", texts)
    assert json.loads(run_cli("verify", out, "--source", "--json").stdout)["problems"] == []
    with pytest.raises(TokenizerError, match="scores exactly"):
        build_texts(
            tmp_path, texts, "1.x/out", tokenizer_path=tmp_path / "generic", worker_python=fast_python
        )
