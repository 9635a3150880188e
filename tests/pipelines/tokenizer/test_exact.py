"""The first promise: a document's ids are AutoTokenizer's. These tests download tokenizers."""

import inspect
import textwrap

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from corpora import make_texts, snapshot, write
from reference import GPT2, PYTHIA, SMOLLM2, T5, XLMR, autotokenizer_ids, build_texts, report_of
from shardmill.schemas import TokenizerError

TEXTS = [
    *make_texts(60),
    inspect.getsource(textwrap),
    "a<|endoftext|>b </s> <|im_end|>c<mask> <|padding|>",
    " ",
    "\t\n   \x00\x04",
    # gigatoken alone gets these wrong: a letter of Unicode 17, and a mark of Unicode 14 under NFC.
    "a\u088f's",
    "e\u0301\u1ac1\u0323",
]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "special_tokens", "engine", "bos", "dtype"),
    [
        (GPT2, "text", "gigatoken", [], "uint16"),
        (PYTHIA, "text", "gigatoken", [], "uint16"),
        (PYTHIA, "parse", "gigatoken", [], "uint16"),
        (SMOLLM2, "parse", "gigatoken", [], "uint16"),
        (XLMR, "text", "tokenizers", [0], "uint32"),
    ],
)
def test_documents_have_autotokenizers_ids(tmp_path, out, name, special_tokens, engine, bos, dtype):
    manifest, documents = build_texts(tmp_path, TEXTS, tokenizer_path=name, special_tokens=special_tokens)
    for location in (name, out / "tokenizer"):
        reference = AutoTokenizer.from_pretrained(location)
        eos = reference.convert_tokens_to_ids("<|endoftext|>" if name == SMOLLM2 else reference.eos_token)
        ids = reference(TEXTS, add_special_tokens=False, split_special_tokens=special_tokens == "text")
        assert documents == [[*bos, *each, eos] for each in ids["input_ids"]]
    assert (report_of(out)["engine"]["name"], manifest.dtype) == (engine, dtype)


@pytest.mark.integration
def test_unigram_breaks_ties_as_autotokenizer_does(tmp_path):
    assert build_texts(tmp_path, ["------- end"], tokenizer_path=T5)[1] == [[3, 18, 14817, 14817, 414, 1]]


@pytest.mark.integration
def test_symbols_of_unicode_17_have_autotokenizers_ids_where_the_pattern_names_symbols(tmp_path, out, family):
    texts = [f"I saw it {chr(code)} there" for code in range(0x1F300, 0x1FB00)]
    _, documents = build_texts(tmp_path, texts, tokenizer_path=family("deepseek"), eos=False)
    assert documents == autotokenizer_ids(family("deepseek"), texts)
    assert report_of(out)["engine"]["name"] == "gigatoken"


@pytest.mark.integration
def test_the_engine_does_not_change_the_bytes(tmp_path):
    for engine in ("gigatoken", "tokenizers"):
        build_texts(tmp_path, TEXTS, engine, tokenizer_path=GPT2, engine=engine, num_shards=3)
        assert report_of(tmp_path / engine)["engine"]["name"] == engine
    assert snapshot(tmp_path / "gigatoken") == snapshot(tmp_path / "tokenizers")


def test_the_bytes_tokenizer_opens_in_transformers(stages):
    tokenizer = AutoTokenizer.from_pretrained(stages.folder / "tokenizer")
    text = "".join(map(chr, range(0x300))) + "😀"
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def save_word_tokenizer(folder, **named):
    """It adds both markers itself, and is saved with truncation and padding."""
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "?": 2, "a": 3, "b": 4}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
    return folder


@pytest.mark.integration
def test_settings_saved_for_inference_do_not_cut_pad_or_double_markers(tmp_path):
    folder = save_word_tokenizer(tmp_path / "words", bos_token="<s>", eos_token="</s>")
    texts = ["a b a b a b", "b", " "]
    _, documents = build_texts(tmp_path, texts, tokenizer_path=folder)
    assert documents == [[0, 3, 4, 3, 4, 3, 4, 1], [0, 4, 1], [0, 1]]

    manifest, documents = build_texts(tmp_path, texts, "bare", tokenizer_path=folder, bos=False, eos=False)
    assert documents == [[3, 4, 3, 4, 3, 4], [4]]
    assert manifest.counts.skipped == {"no_tokens": 1}
    assert not any(str(tmp_path).encode() in data for data in snapshot(tmp_path / "bare").values())


@pytest.mark.integration
def test_a_tokenizer_without_eos_gets_the_remedy_and_is_read_again_once_mended(tmp_path, out):
    folder = save_word_tokenizer(tmp_path / "words")
    with pytest.raises(TokenizerError, match=r"has no EOS token\. Pass --no-eos"):
        build_texts(tmp_path, TEXTS, tokenizer_path=folder)
    assert not out.exists()

    save_word_tokenizer(folder, eos_token="</s>")
    assert build_texts(tmp_path, ["a"], tokenizer_path=folder)[1] == [[3, 1]]


def test_a_folder_without_a_vocabulary_is_refused(tmp_path):
    write(tmp_path / "model/config.json", b'{"model_type": "gpt2"}')
    with pytest.raises(TokenizerError, match="tokenizer"):
        build_texts(tmp_path, TEXTS, tokenizer_path=tmp_path / "model")
