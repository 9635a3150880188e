"""Where AutoTokenizer does not follow a model's own files, the summary says so."""

import ast
import base64
import json
import re
import shutil

import pytest
import tiktoken
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from corpora import jsonl, run_cli, write
from reference import GPT2, SMOLLM2, autotokenizer_ids, build_texts, report_of


@pytest.mark.integration
def test_the_summary_says_that_smollm2_has_autotokenizers_ids_and_how_to_get_its_files(tmp_path, out):
    source = write(tmp_path / "a.jsonl", jsonl(["a"]))
    done = run_cli("build", source, "--out", out, "--tokenizer", SMOLLM2, "--json")
    remark = json.loads(done.stdout)["remarks"][0]
    shown = re.match(r"the ids are AutoTokenizer's, .* tokenizer.json, as on ('.*')\. For", remark)[1]
    text, copy = ast.literal_eval(shown), tmp_path / "alone/tokenizer.json"
    copy.parent.mkdir()
    shutil.copyfile(hf_hub_download(SMOLLM2, "tokenizer.json"), copy)
    own = Tokenizer.from_file(str(copy)).encode(text).ids
    assert [own] != autotokenizer_ids(SMOLLM2, [text])
    assert build_texts(tmp_path, [text], "own", tokenizer_path=copy, eos=False)[1] == [own]
    assert report_of(tmp_path / "own")["remarks"] == []


@pytest.mark.integration
def test_nothing_is_said_of_a_tokenizer_that_is_rebuilt_to_the_same_ids(tmp_path, out):
    build_texts(tmp_path, ["a"], tokenizer_path=GPT2)
    assert report_of(out)["remarks"] == []


def save_ranks(folder, merged):
    ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *merged])}
    lines = (base64.b64encode(token) + b" %d\n" % rank for token, rank in ranks.items())
    write(folder / "tokenizer.model", b"".join(lines))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    write(folder / "tokenizer_config.json", json.dumps(config).encode())
    return ranks


@pytest.mark.integration
def test_the_summary_gives_the_pattern_for_tiktoken_ranks_and_changed_ranks_are_read_again(tmp_path):
    text = "the 123456"
    for name, merged in (("first", [b"34", b"th"]), ("second", [b"12", b"he", b"34"])):
        ranks = save_ranks(tmp_path / "model", merged)
        _, documents = build_texts(tmp_path, [text], name, tokenizer_path=tmp_path / "model", eos=False)
        (remark,) = report_of(tmp_path / name)["remarks"]
        said, pattern = remark.split(": ", 1)
        assert said.startswith("tokenizer.model has only tiktoken ranks")
        encoding = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        assert documents == [encoding.encode(text)]
