import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from corpora import make_texts, real_documents
from reference import GPT2, SMOLLM2
from shardmill.pipelines.tokenizer import CheckedEncoder, choose, gigatoken_engine
from shardmill.pipelines.tokenizer.boundaries import split_otherwise
from shardmill.pipelines.tokenizer.choose import choose_engine
from shardmill.pipelines.tokenizer.encoded import Encoded
from shardmill.pipelines.tokenizer.encoder import Encoder, EngineChoice
from shardmill.pipelines.tokenizer.gigatoken_engine import GigatokenEngine
from shardmill.pipelines.tokenizer.probe_texts import character_groups, real_texts
from shardmill.schemas import TokenizerError


@pytest.fixture
def definition(stages):
    return (stages.folder / "tokenizer/tokenizer.json").read_text()


def utf8(texts):
    return Encoded.join([np.array(list(text.encode()), np.uint32) for text in texts])


@pytest.fixture
def few_characters(monkeypatch):
    """A quicker probe."""
    monkeypatch.setattr(choose, "character_groups", lambda: ["\u0323", "\u20bf", "\u20ac"])


@pytest.fixture
def confuse(monkeypatch):
    """Makes gigatoken take one text for another."""
    encode = GigatokenEngine.encode

    def patch(old, new):
        faulty = lambda self, texts: encode(self, [text.replace(old, new) for text in texts])  # noqa: E731
        monkeypatch.setattr(GigatokenEngine, "encode", faulty)

    return patch


def test_the_probe_has_real_text_and_every_code_point_of_the_planes_in_use():
    assert sum(map(len, real_texts())) > 200_000
    covered = set(map(ord, "".join(character_groups())))
    assert covered >= {
        *range(0xD800),
        *range(0xE000, 0x40000),
        *range(0xE0000, 0xE01F0),
        *range(0xF0000, 0x110000),
    }


@pytest.mark.usefixtures("few_characters")
@pytest.mark.parametrize("wrong", ["\u0323", "\u20ac", "=" * 7, "ArgumentParser"])
def test_the_probe_turns_down_an_engine_that_differs(definition, confuse, wrong):
    confuse(wrong, "?")
    choice, _ = choose_engine("auto", definition, False, [], utf8)
    assert choice.name == "tokenizers"
    assert "gigatoken differs from AutoTokenizer" in choice.reason


@pytest.mark.usefixtures("few_characters")
def test_a_recent_symbol_that_gigatoken_gets_wrong_is_avoided(definition, confuse):
    confuse("\u20bf", "?")
    choice, _ = choose_engine("gigatoken", definition, False, [], utf8)
    assert choice.avoided == (0x20BF,)
    assert Encoder(definition, False, choice).encode(["1 \u20bf"]).ids.tolist() == list("1 \u20bf".encode())


def test_other_word_boundaries_are_found_where_the_vocabulary_hides_them(family):
    values = json.loads((family("deepseek") / "tokenizer.json").read_bytes())
    values["model"]["merges"] = [pair for pair in values["model"]["merges"] if "".join(pair).isascii()][:1]
    found = split_otherwise(values)
    assert sum("\U0001f300" <= character <= "\U0001faff" for character in found) == 24
    assert "\U0001faea" in found
    assert found.isdisjoint("\u20bf\U0001f970")


@pytest.mark.usefixtures("few_characters")
def test_a_tokenizer_that_no_engine_reproduces_is_refused(definition):
    with pytest.raises(TokenizerError, match="cannot be reproduced"):
        choose_engine("auto", definition, False, [], lambda texts: utf8(map(str.lower, texts)))


@pytest.mark.usefixtures("few_characters")
def test_the_probe_says_why_gigatoken_cannot_load_a_tokenizer(definition):
    values = json.loads(definition)
    values["model"] = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    with pytest.raises(TokenizerError, match=r"gigatoken cannot run this tokenizer.*use --engine auto"):
        choose_engine("gigatoken", json.dumps(values), False, [], utf8)


@pytest.mark.parametrize("length", [10, 100_000])
def test_a_difference_in_the_running_sample_stops_the_task(stages, confuse, length):
    confuse("\u0323", "\u0324")
    encoder = CheckedEncoder(stages.tokenizer, str(stages.folder))
    with pytest.raises(TokenizerError, match="--engine tokenizers"):
        encoder.encode(["plain", "a\u0323" + "b" * length, "plain"])


@pytest.mark.parametrize(
    ("name", "character", "most"), [(GPT2, "\u20bf", 0), (GPT2, "\u088f", 2100), (SMOLLM2, "\x04", 2100)]
)
def test_only_the_stretch_around_a_doubtful_character_takes_the_slow_engine(
    monkeypatch, name, character, most
):
    reference, half = AutoTokenizer.from_pretrained(name), "".join(real_documents(0, 60))
    choice = EngineChoice(name="gigatoken", cuts=("space", "line", "comma"))
    encoder, text = (
        Encoder(reference.backend_tokenizer.to_str(), False, choice),
        f"{half}a{character}'s{half}",
    )
    seen, encode = [], type(encoder.general).encode
    monkeypatch.setattr(
        encoder.general, "encode", lambda texts: seen.extend(texts) or encode(encoder.general, texts)
    )
    assert encoder.encode([text]).ids.tolist() == reference(text)["input_ids"]
    assert sum(map(len, seen)) <= most


def test_gigatoken_is_reloaded_once_it_has_grown(definition, monkeypatch):
    monkeypatch.setattr(gigatoken_engine, "_MAX_GROWTH_BYTES", -(2**40))
    monkeypatch.setattr(gigatoken_engine, "_MIN_TOKENS_PER_LOAD", 10)
    engine, texts = GigatokenEngine(definition, parse_special=False), make_texts(20)
    first = engine._tokenizer
    for _ in range(2):
        assert [bytes(ids.tolist()).decode() for ids in engine.encode(texts).documents()] == texts
    assert engine._tokenizer is not first


def test_gigatoken_is_reloaded_before_its_table_doubles_again(definition, monkeypatch):
    monkeypatch.setattr(gigatoken_engine, "_LAST_STEP_BYTES", -(2**40))
    engine, texts, instances = GigatokenEngine(definition, parse_special=False), make_texts(20), []
    for _ in range(3):
        engine.encode(texts)
        instances.append(engine._tokenizer)
    assert instances[0] is instances[1] is not instances[2]
