"""Words, and --decontaminate."""

import json
import random
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleaning import overlaps, prose, read_dropped, words_of, write_records
from corpora import jsonl, read_texts, write
from layouts import parquet
from shardmill.pipelines.curation.words import split_words
from shardmill.pipelines.launch import benchmark_files
from shardmill.schemas import ConfigError, SourceError
from stages import shrink

QUESTION = "How many cakes does the old miller bake on a Sunday?"
TEXTS = ["Nothing to see.", f"Quiz:\n{QUESTION.upper().replace(' ', '  ')} Nine.", "Nor here."]


@given(
    st.lists(st.text("abAB1 ,\n'_-éÉßжЖ中文のカกี\uff0c。—“\u00a0😀\0", max_size=40), min_size=1, max_size=6)
)
def test_words_are_equal_where_the_models_are(texts):
    expected, words = list(map(words_of, texts)), split_words(texts)
    assert (words.bounds[1:] - words.bounds[:-1]).tolist() == list(map(len, expected))
    pairs = set(zip((word for each in expected for word in each), words.hashes.tolist(), strict=True))
    assert len(pairs) == len({word for word, _ in pairs}) == len({hashed for _, hashed in pairs})


def test_every_byte_of_a_long_word_counts():
    texts = ["a" * at + "b" + "a" * (39 - at) for at in range(40)]
    assert len(set(split_words(texts).hashes.tolist())) == 40


@pytest.mark.parametrize("seed", range(6))
def test_contamination_matches_a_plain_model(stages, tmp_path, out, monkeypatch, seed):
    rng = random.Random(seed)
    alphabet, space = (["ab", "Cd", "é", "9", "7"], " ") if seed % 2 else (list("中文の字ก"), "")
    scale = 1 if seed % 2 else 2
    strings = [rng.choices(alphabet, k=scale * rng.choice([3, 7, 8, 9, 12, 13, 14, 20])) for _ in range(30)]
    texts = []
    for string in rng.choices(strings, k=200):
        start, size = rng.choice([0, 0, 1, 5]), scale * rng.choice([7, 8, 11, 12, 13, 30])
        words = [*rng.choices(alphabet, k=rng.randrange(3)), *string[start : start + size]]
        texts.append(
            "".join(rng.choice([str.upper, str])(word) + rng.choice([space, ",\n"]) for word in words) + "!"
        )
    strings = [space.join(words) for words in strings]
    evals = write_records(tmp_path / "evals.jsonl", [{"id": 1, "q": {"options": [each]}} for each in strings])
    shrink(monkeypatch, task_bytes=3000, part_bytes=2000)
    manifest = stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, decontaminate=evals).manifest

    is_clean = [not any(overlaps(text, string) for string in strings) for text in texts]
    assert read_texts(out) == [text for text, keeps in zip(texts, is_clean, strict=True) if keeps]
    dropped = read_dropped(out)
    assert list(dropped) == [number for number, keeps in enumerate(is_clean) if not keeps]
    assert manifest.counts.skipped == {"contaminated": len(dropped)}
    for number, row in dropped.items():
        assert (row["reason"], row["benchmark_file"], row["kept_doc_id"]) == (
            "contaminated",
            "evals.jsonl",
            None,
        )
        assert overlaps(texts[number], strings[row["benchmark_record"] - 1])


def test_words_are_not_joined_across_strings_or_documents(stages, tmp_path, out):
    one, two = (prose(random.Random(seed), 7) for seed in (1, 2))
    evals = write_records(tmp_path / "evals.jsonl", [{"a": one, "b": two}, {"a": f"{two} {one}"}])
    stages.run(write(tmp_path / "a.jsonl", jsonl([two, one, f"{one} {two}"])), out, decontaminate=evals)
    assert len(read_texts(out)) == 3


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("test.txt", QUESTION.encode()),
        ("test.csv", f"question,answer\n{QUESTION},9\n".encode()),
        ("test.csv", f"{QUESTION},1,1,2\nAnother?,3,4,5\n".encode()),
        ("all.json", json.dumps({"train": [{"text": "short"}], "test": [{"q": QUESTION}]}).encode()),
        ("train.json", json.dumps({"name": "x", "data": [{"parts": [{"q": QUESTION}]}]}).encode()),
        ("test.json", json.dumps({"about": QUESTION, "data": [{"text": "short"}]}).encode()),
        ("test.json", json.dumps([QUESTION]).encode()),
        ("validation/0.parquet", parquet({"choices": [{"text": ["a", QUESTION]}], "label": [1]})),
    ],
    ids=range(8),
)
def test_every_string_of_every_split_and_format_is_a_benchmarks(stages, tmp_path, out, name, data):
    write(tmp_path / "evals/x" / name, data)
    write(tmp_path / "evals/train.jsonl", jsonl(["unrelated"]))
    stages.run(write(tmp_path / "a.jsonl", jsonl(TEXTS)), out, decontaminate=tmp_path / "evals")
    assert [(number, row["benchmark_file"]) for number, row in read_dropped(out).items()] == [
        (1, f"evals/x/{name}")
    ]


def test_an_edited_benchmark_reuses_nothing_and_a_limit_counts_what_is_left(stages, tmp_path):
    source, options = (
        write(tmp_path / "a.jsonl", jsonl(TEXTS)),
        {"cache_dir": tmp_path / "cache", "max_samples": 2},
    )
    for name, string, kept in (("one", QUESTION, TEXTS[::2]), ("two", f"Say, {QUESTION}", TEXTS[:2])):
        stages.run(
            source, tmp_path / name, decontaminate=write(tmp_path / "e.txt", string.encode()), **options
        )
        assert read_texts(tmp_path / name) == kept


def test_a_benchmark_that_is_too_large_damaged_or_empty_is_refused(stages, source, tmp_path, out):
    with (tmp_path / "large.jsonl").open("wb") as file:
        file.truncate(benchmark_files.MAX_BENCHMARK_BYTES + 1)
    with pytest.raises(ConfigError, match="the limit is 200"):
        stages.run(source, out, decontaminate=tmp_path / "large.jsonl")
    with pytest.raises(SourceError, match=r"--decontaminate: .*bad.jsonl, line 2"):
        stages.run(
            source,
            out,
            decontaminate=write(tmp_path / "bad.jsonl", jsonl([QUESTION]) + b"{"),
            on_error="skip",
        )
    with pytest.raises(ConfigError, match="no string of 8 words"):
        stages.run(source, out, decontaminate=write(tmp_path / "short.txt", b"only a few words"))


@pytest.mark.parametrize(
    "text",
    [
        "A na\u00efve r\u00e9sum\u00e9 costs ten dollars at the agency",
        "東京から大阪まで新幹線で何時間かかりますか",
    ],
)
def test_decomposed_accents_hide_no_overlap(stages, tmp_path, out, text):
    evals = write(tmp_path / "evals.txt", unicodedata.normalize("NFD", text).encode())
    stages.run(write(tmp_path / "a.jsonl", jsonl([text, "Clean."])), out, decontaminate=evals)
    assert read_texts(out) == ["Clean."]


@pytest.mark.parametrize(
    ("string", "is_enough"),
    [
        ("กรุงเทพมหานคร", False),
        ("中华人民共和国主席", False),
        ("ありがとうございました", False),
        ("[1, 2, 3, 4, 5, 6, 7, 8]", False),
        (" ".join(map(str, range(40))), False),
        (" ".join(chr(0x660 + digit) for digit in range(10)), False),
        ("Tom has 3 red and 12 blue pens", True),
        ("下列哪一个选项是中国历史上第一个统一的王朝", True),
        ("แม่น้ำสายใดยาวที่สุดในประเทศไทยและไหลผ่านกี่จังหวัด", True),
        ("Κάθε πρωτεΐνη είναι ένα μεγάλο μόριο από πολλά αμινοξέα", True),
        ("Kırmızı ışıkta İstanbul için kaç araç sırayla bekler acaba", True),  # noqa: RUF001
    ],
)
def test_a_match_needs_about_as_much_text_in_any_script_and_letter_case(
    stages, tmp_path, out, string, is_enough
):
    evals = write_records(tmp_path / "evals.jsonl", [{"question": QUESTION, "choices": [string]}])
    texts = ["Clean.", f"See: {string}!", f"See: {string.upper()}?"]
    stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, decontaminate=evals)
    assert read_texts(out) == (texts[:1] if is_enough else texts)


def test_no_letter_differs_from_its_capital():
    letters = [each for each in map(chr, range(0x20000)) if each.upper() != each and each.isalpha()]
    small, capital = (split_words([change(f"a{each}a") for each in letters]) for change in (str, str.upper))
    assert small.hashes.tolist() == capital.hashes.tolist()


def test_a_benchmark_file_of_unknown_format_stops_the_build(stages, source, tmp_path, out):
    write(tmp_path / "evals/a.jsonl", jsonl([QUESTION]))
    write(tmp_path / "evals/questions.dat", QUESTION.encode())
    with pytest.raises(SourceError, match=r"(?s)--decontaminate.*questions.dat"):
        stages.run(source, out, decontaminate=tmp_path / "evals")


def test_what_only_the_benchmark_has_is_never_stored(stages, tmp_path, out):
    evals = write(tmp_path / "evals.jsonl", jsonl([f"{QUESTION} Tell us truly, he bakes ANSWER42 of them."]))
    source = write(tmp_path / "a.jsonl", jsonl(["Clean.", f"A quiz. {QUESTION} Tell us truly!"]))

    def search(stage):
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        assert [path for path in files if b"ANSWER42" in path.read_bytes()] == [evals], stage

    stages.run(source, out, decontaminate=evals, after=search)
    search("the end")
    assert json.loads((out / "dropped/examples.json").read_text()) == [
        {
            "reason": "contaminated",
            "doc_id": 1,
            "text": f"A quiz. {QUESTION} Tell us truly!",
            "benchmark_file": "evals.jsonl",
            "benchmark_record": 1,
        }
    ]
