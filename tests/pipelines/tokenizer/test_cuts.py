import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from corpora import make_texts, real_documents
from reference import BERT, PYTHIA, T5
from shardmill.pipelines.tokenizer.cuts import Cutter, possible_cuts
from shardmill.pipelines.tokenizer.encoder import Encoder, EngineChoice


def cuts_of(backend):
    return possible_cuts(backend, json.loads(backend.to_str()))


def encoder_for(backend, parse_special=False):
    return Encoder(backend.to_str(), parse_special, EngineChoice(name="tokenizers", cuts=cuts_of(backend)))


@pytest.mark.integration
@pytest.mark.parametrize("name", [PYTHIA, T5, BERT, "deepseek", "gemma", "mistral", "mistral-legacy"])
def test_a_text_cut_at_every_place_has_the_ids_of_the_whole(family, name):
    reference = AutoTokenizer.from_pretrained(name if "/" in name else family(name))
    parts = [
        *real_documents(3, 4),
        *make_texts(20),
        *["一句话\uff0c又一句。\n再来", "------- end ", "1,2\n3", "a\r\nb\tc"] * 9,
    ]
    random.Random(0).shuffle(parts)
    text, encoder = "".join(parts), encoder_for(reference.backend_tokenizer)
    assert len(Cutter(cuts_of(reference.backend_tokenizer), encoder.general.encode).find(text, 2)) > 300
    assert (
        encoder.encode_in_pieces(text, 2).tolist() == reference(text, add_special_tokens=False)["input_ids"]
    )


@pytest.mark.integration
@pytest.mark.parametrize("name", [PYTHIA, T5])
@pytest.mark.parametrize("separator", ["\r\n", "\t", "\n\n"])
def test_a_list_of_words_is_cut_whatever_parts_them(name, separator):
    backend, text = AutoTokenizer.from_pretrained(name).backend_tokenizer, f"word{separator}" * 100
    encoder = encoder_for(backend)
    assert len(Cutter(cuts_of(backend), encoder.general.encode).find(text, 50)) >= 8
    assert encoder.encode_in_pieces(text, 50).tolist() == backend.encode(text, add_special_tokens=False).ids


def test_a_text_is_not_cut_where_an_added_token_takes_the_space(family):
    backend = AutoTokenizer.from_pretrained(family("llama3")).backend_tokenizer
    backend.add_tokens([AddedToken("MASK", rstrip=True)])
    text = "one MASK two three MASK four"
    assert encoder_for(backend).encode_in_pieces(text, 2).tolist() == backend.encode(text).ids


def test_no_cut_is_made_where_a_token_could_reach_over_it(family):
    backend = AutoTokenizer.from_pretrained(family("llama3")).backend_tokenizer
    assert cuts_of(backend) == ["space", "line", "line_end", "comma"]
    backend.add_tokens(["New York"])
    assert cuts_of(backend) == ["line", "line_end", "comma"]

    vocab = {"a": 0, "▁": 1, "a▁": 2}
    assert "space" not in cuts_of(Tokenizer(models.BPE(vocab, [("a", "▁")], byte_fallback=True)))

    unsplit = Tokenizer(models.Unigram([("?", 0.0), ("▁", -1.0), ("a", -1.0)], 0))
    unsplit.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    assert cuts_of(unsplit) == []
