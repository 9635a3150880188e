"""Special tokens that the corpus spells: what is stored, and where the build stops."""

import re
import shlex

import pytest

from chats import write_records
from corpora import BOS, EOS, build, jsonl, make_texts, read_documents, read_texts, run_cli, write
from reference import T5, autotokenizer_ids, build_texts, report_of
from shardmill.pipelines.parts import part_file
from shardmill.pipelines.stages.tokenize import reading
from shardmill.schemas import SourceError
from stages import Stages

START, END = "<|startoftext|>", "<|endoftext|>"


@pytest.fixture(scope="module")
def parsing(tmp_path_factory):
    return Stages(tmp_path_factory.mktemp("parsing"), tokenizer_path="bytes", special_tokens="parse")


def corpus(tmp_path, forms, count=60):
    """A file whose texts take these forms in turn."""
    texts = [forms[number % len(forms)].format(f"text {number}") for number in range(count)]
    return write(tmp_path / "a.jsonl", jsonl(texts)), texts


@pytest.mark.integration
@pytest.mark.parametrize(
    ("forms", "given", "start"),
    [
        (["{}" + END], [], []),
        (["{}" + END], ["--special-tokens=parse"], []),
        ([START + "{}" + END], ["--bos"], [BOS]),
        (["{}" + END + "\n", "{}", "{}"], [], []),
        ([START + "{}" + END, "{}" + END], ["--bos", "--special-tokens=parse"], [BOS]),
    ],
)
def test_texts_with_their_own_markers_stop_and_the_named_flags_give_each_once(
    tmp_path, out, forms, given, start
):
    words = ["build", corpus(tmp_path, forms)[0], "--tokenizer=bytes", "--workers=1", "--out", out, *given]
    done = run_cli(*words)
    assert (done.returncode, out.exists()) == (1, False)
    flags = re.search(r"pass (--.*?)(?: if every|; if text|$)", done.stderr, re.M)[1]
    assert run_cli(*words, *shlex.split(flags)).returncode == 0
    assert read_documents(out) == {n: [*start, *f"text {n}".encode(), EOS] for n in range(60)}


@pytest.mark.parametrize(
    ("forms", "count", "cause"),
    [
        (["{}" + END], 1, "1 of 1 sampled .* --special-tokens parse --no-eos if every"),
        (["{}" + " long" * 2000 + END], 3, "3 of 3 sampled .* --no-eos"),
        (["{}"] * 5 + [END], 60, "10 of 60 sampled .* --special-tokens parse --template"),
        (["{} " + END + " answer"], 60, "60 of 60 sampled .* pass --special-tokens parse; if text"),
        ([START + "{}"], 60, r"such as <\|startoftext\|>.* pass --special-tokens parse; if text"),
    ],
)
def test_special_tokens_that_look_like_markup_need_a_choice(stages, tmp_path, out, forms, count, cause):
    source, texts = corpus(tmp_path, forms, count)
    with pytest.raises(SourceError, match=f"in a.jsonl, .*{cause}"):
        stages.run(source, out)
    with pytest.raises(SourceError, match=cause):  # from the cache
        stages.run(source, out)
    stages.run(source, out, special_tokens="text")
    assert read_texts(out) == texts
    assert "--special-tokens text" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "column"), [("a.jsonl", "content"), ("a.jsonl", "The Text"), ("a.txt", "text")]
)
def test_the_template_to_paste_names_the_texts_column(parsing, tmp_path, out, name, column):
    texts = [f"text {number}" for number in range(40)]
    marked = [text + END for text in texts[:20]] + texts[20:]
    source = write(tmp_path / name, "\n".join(marked).encode() if name == "a.txt" else jsonl(marked, column))
    with pytest.raises(SourceError, match="20 of 40 sampled documents already end with") as caught:
        parsing.run(source, out, text_column=column)
    parsing.run(source, out, text_column=column, template=shlex.split(str(caught.value))[-1])
    assert read_texts(out) == texts


def test_no_template_is_offered_in_place_of_the_users_own(parsing, tmp_path, out):
    with pytest.raises(SourceError, match=r"--no-eos if every .* or else --template with \.rstrip"):
        parsing.run(corpus(tmp_path, ["{}" + END])[0], out, template="Story: {{ text }}")


@pytest.mark.parametrize(
    ("forms", "count", "spelling"),
    [(["{}", "{} " + END + " is a token", "{}"], 60, 20), (["{}"] * 9 + ["{}" + END], 200, 20)],
)
def test_a_few_special_tokens_are_text_and_the_summary_says_so(stages, tmp_path, out, forms, count, spelling):
    source, texts = corpus(tmp_path, forms, count)
    built = stages.run(source, out)
    assert (read_texts(out), built.warnings) == (texts, [])
    assert built.remarks == [
        f"{spelling} of {count} sampled documents spell a special token, which is stored as ordinary text"
    ]


def test_a_rare_second_eos_is_kept_and_the_summary_says_so(parsing, tmp_path, out):
    built = parsing.run(corpus(tmp_path, ["{}" + END] + ["{}"] * 59)[0], out)
    assert read_documents(out)[0] == [*b"text 0", EOS, EOS]
    assert built.remarks == [f"1 of 60 sampled documents end with their own {END}, and so have two"]


def test_the_first_part_stops_the_build_and_stays_in_the_cache(parsing, tmp_path, out, monkeypatch):
    monkeypatch.setattr(reading, "BATCH_CHARACTERS", 20_000)
    monkeypatch.setattr(part_file, "PART_BYTES", 1)
    source, _ = corpus(tmp_path, ["{}" + END], 5000)
    with pytest.raises(SourceError, match=r"already end with <\|endoftext\|>.* pass --no-eos"):
        parsing.run(source, out)
    assert 0 < parsing.run(source, out, eos=False).reused_documents < 500


def test_markup_in_a_file_beyond_the_limit_stops_nothing(stages, tmp_path, out):
    write(tmp_path / "in/a.jsonl", jsonl(make_texts(2000)))
    write(tmp_path / "in/b.jsonl", jsonl(text + END for text in make_texts(2000, 1)))
    stages.run(tmp_path / "in", out, cores=4, max_samples=50)
    assert read_texts(out) == make_texts(50)


def test_a_dry_run_stops_too(tmp_path, out):
    with pytest.raises(SourceError, match="--special-tokens parse --no-eos"):
        build(corpus(tmp_path, ["{}" + END])[0], out, dry_run=True)


def test_answers_that_all_spell_a_special_token_need_a_choice(chat_stages, tmp_path, out):
    records = [
        {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}.{END}"}]}
        for n in range(20)
    ]
    write_records(tmp_path / "a.jsonl", records)
    with pytest.raises(SourceError, match=r"20 of 20 sampled .* --special-tokens text"):
        chat_stages.run(tmp_path / "a.jsonl", out, max_seq_len=128)
    built = chat_stages.run(tmp_path / "a.jsonl", out, max_seq_len=128, special_tokens="text")
    assert built.manifest.counts.documents == 20


def test_a_special_token_that_the_model_makes_from_text_is_counted_and_never_doubled(tmp_path, out):
    texts = ["Was <s>ten</s> coins", "Was ten coins", "An <unk> or a \u2603", "<extra_id_3></s>"]
    manifest, documents = build_texts(tmp_path, texts, tokenizer_path=T5, max_seq_len=3)
    assert documents[0] == [2751, 3, 2, 7, 3155, 324, 1, 10579, 1]
    assert documents == [[*ids, 1] for ids in autotokenizer_ids(T5, texts)]
    assert (manifest.counts.with_special_tokens, report_of(out)["warnings"]) == (2, [])
    with pytest.raises(SourceError, match="already end with </s>"):
        build_texts(tmp_path, ["One</s>"], "doubled", tokenizer_path=T5, special_tokens="text")
