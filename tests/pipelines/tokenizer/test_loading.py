"""The forms in which a tokenizer comes, and in which it is handed on."""

import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from corpora import write
from reference import GPT2, SMOLLM2, T5, XLMR, autotokenizer_ids, build_texts
from shardmill.schemas import TokenizerError

TEXTS = ["Hello there, 12 worlds!", "  naïve\n\n中文"]


def download(name, files, folder):
    folder.mkdir()
    for file in files:
        shutil.copyfile(hf_hub_download(name, file), folder / file)
    return folder


@pytest.mark.integration
def test_a_folder_with_only_a_sentencepiece_model_builds(tmp_path):
    folder = download(T5, ["spiece.model", "config.json"], tmp_path / "t5")
    _, documents = build_texts(tmp_path, TEXTS, tokenizer_path=folder)
    assert documents == [[*ids, 1] for ids in autotokenizer_ids(folder, TEXTS)]
    assert documents[0][:3] == [8774, 132, 6]


def test_a_sentencepiece_model_that_is_a_pointer_is_named(tmp_path):
    folder = download(T5, ["config.json"], tmp_path / "t5")
    write(folder / "spiece.model", b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(TokenizerError, match=r"spiece\.model is no SentencePiece model.*fetch it again"):
        build_texts(tmp_path, TEXTS, tokenizer_path=folder)


@pytest.mark.parametrize(
    ("beside", "cause"), [([], "config.json beside it"), (["config.json", "tokenizer.json"], "might take")]
)
def test_a_sentencepiece_file_is_refused_unless_it_is_what_would_be_read(tmp_path, beside, cause):
    folder = download(T5, ["spiece.model", *beside], tmp_path / "t5")
    with pytest.raises(TokenizerError, match=cause):
        build_texts(tmp_path, TEXTS, tokenizer_path=folder / "spiece.model")


@pytest.mark.integration
def test_a_path_to_a_tokenizer_json_works_alone_and_with_its_settings(tmp_path):
    folder = download(GPT2, ["tokenizer.json"], tmp_path / "gpt2")
    expected = [[*ids, 50256] for ids in autotokenizer_ids(GPT2, TEXTS)]
    path = folder / "tokenizer.json"
    with pytest.raises(TokenizerError, match=r"--eos-token; its special tokens are <\|endoftext\|>"):
        build_texts(tmp_path, TEXTS, tokenizer_path=path)
    assert (
        build_texts(tmp_path, TEXTS, "alone", tokenizer_path=path, eos_token="<|endoftext|>")[1] == expected
    )

    shutil.copyfile(hf_hub_download(GPT2, "config.json"), folder / "config.json")
    assert build_texts(tmp_path, TEXTS, "beside", tokenizer_path=path)[1] == expected


@pytest.mark.parametrize(
    ("name", "cause"), [("absent.json", "does not exist"), ("notes.json", "cannot load")]
)
def test_a_path_that_is_no_tokenizer_is_refused(tmp_path, name, cause):
    write(tmp_path / "notes.json", b"{}")
    with pytest.raises(TokenizerError, match=cause):
        build_texts(tmp_path, TEXTS, tokenizer_path=tmp_path / name)


@pytest.mark.integration
@pytest.mark.timeout(600)
def test_the_saved_tokenizer_opens_in_transformers_4_and_5(tmp_path, family, old_environment):
    names = ["bytes", SMOLLM2, T5, XLMR, family("llama3")]
    folders, expected = [], []
    for number, name in enumerate(names):
        special_tokens = "parse" if name == XLMR else "text"  # as other tests have probed them
        settings = {"tokenizer_path": name, "special_tokens": special_tokens, "bos": False}
        if name == SMOLLM2:
            settings["eos_token"] = "<|im_end|>"  # its own, which the script adds
        expected.append(build_texts(tmp_path, TEXTS, str(number), **settings)[1])
        folders.append(tmp_path / f"{number}/tokenizer")
    script = (
        "import json, sys, transformers; texts = json.loads(sys.argv[1]);"
        "loaded = map(transformers.AutoTokenizer.from_pretrained, sys.argv[2:]);"
        "print(json.dumps([[t.encode(x, add_special_tokens=False) + [t.eos_token_id] for x in texts] "
        "for t in loaded]))"
    )
    for python in (old_environment / "bin/python", sys.executable):
        assert (
            json.loads(subprocess.check_output([python, "-c", script, json.dumps(TEXTS), *folders]))
            == expected
        )
    assert "<|im_start|>" in AutoTokenizer.from_pretrained(folders[1]).all_special_tokens
