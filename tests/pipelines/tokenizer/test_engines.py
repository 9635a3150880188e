import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from corpora import make_texts
from shardmill.pipelines.tokenizer import engines
from shardmill.pipelines.tokenizer.checked import CheckedEncoder
from shardmill.pipelines.tokenizer.engines import GigatokenEngine
from shardmill.pipelines.tokenizer.probe import choose_engine
from shardmill.pipelines.tokenizer.unicode import recent_code_points
from shardmill.schemas import TokenizerError


@pytest.fixture
def definition(stages):
    return (stages.folder / "tokenizer/tokenizer.json").read_text()


def utf8(texts):
    return [list(text.encode()) for text in texts]


@pytest.fixture
def faulty_gigatoken(monkeypatch):
    """gigatoken with the kind of fault that has been reported of it: a wrong id on a combining mark."""
    encode = GigatokenEngine._encode

    def faulty(self, texts):
        return encode(self, [text.replace("\u0323", "\u0324") for text in texts])

    monkeypatch.setattr(GigatokenEngine, "_encode", faulty)


def test_the_engines_agree_on_every_character_that_gigatoken_is_trusted_with():
    pythia = AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")  # It normalizes to NFC.
    engine = GigatokenEngine(pythia.backend_tokenizer.to_str(), parse_special=False)
    codes = np.flatnonzero(~recent_code_points()[:0x20000])
    characters = [chr(code) for code in codes if not 0xD800 <= code < 0xE000]
    texts = [f"a{c}'s 1{c}'d e\u0301{c}\u0323" for c in characters]
    assert np.array_equal(engine.encode(texts).ids, engine.reference.encode(texts).ids)


@pytest.mark.usefixtures("faulty_gigatoken")
def test_the_probe_turns_down_an_engine_that_differs(definition):
    engine, reason = choose_engine("auto", definition, False, [], utf8)
    assert engine == "tokenizers"
    assert "gigatoken differs from AutoTokenizer" in reason
    with pytest.raises(TokenizerError, match="use --engine auto"):
        choose_engine("gigatoken", definition, False, [], utf8)


def test_a_tokenizer_that_no_engine_reproduces_is_refused(definition):
    with pytest.raises(TokenizerError, match="cannot be reproduced"):
        choose_engine("auto", definition, False, [], lambda texts: utf8(map(str.lower, texts)))


def test_the_probe_says_why_gigatoken_cannot_load_a_tokenizer(definition):
    values = json.loads(definition)
    values["model"] = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    with pytest.raises(TokenizerError, match="gigatoken cannot run this tokenizer"):
        choose_engine("gigatoken", json.dumps(values), False, [], utf8)


@pytest.mark.usefixtures("faulty_gigatoken")
@pytest.mark.parametrize("length", [10, 100_000])
def test_a_difference_in_the_running_sample_stops_the_task(stages, length):
    encoder = CheckedEncoder(stages.tokenizer, str(stages.folder))
    with pytest.raises(TokenizerError, match="--engine tokenizers"):
        encoder.encode(["plain", "a\u0323" + "b" * length, "plain"])


def test_gigatoken_is_reloaded_once_it_has_grown(definition, monkeypatch):
    monkeypatch.setattr(engines, "_MAX_GROWTH_BYTES", -(2**40))
    monkeypatch.setattr(engines, "_MIN_TOKENS_PER_LOAD", 10)
    engine, texts = GigatokenEngine(definition, parse_special=False), make_texts(20)
    first = engine._tokenizer
    for _ in range(2):
        assert [ids.tolist() for ids in engine.encode(texts).documents()] == utf8(texts)
    assert engine._tokenizer is not first


def test_gigatoken_is_reloaded_before_its_table_doubles_again(definition, monkeypatch):
    monkeypatch.setattr(engines, "_LAST_STEP_BYTES", -(2**40))
    engine, texts, instances = GigatokenEngine(definition, parse_special=False), make_texts(20), []
    for _ in range(3):
        engine.encode(texts)
        instances.append(engine._tokenizer)
    assert instances[0] is instances[1] is not instances[2]
