import json

import apache_beam as beam
import pytest
from pydantic import ValidationError
from transformers import AutoTokenizer

from chats import (
    TINY_TEMPLATE,
    as_shown,
    assistant,
    call,
    make_chats,
    read_conversations,
    system,
    user,
    write_records,
)
from corpora import build, jsonl, make_texts, run_cli, snapshot, write
from reference import SMOLLM2
from shardmill.pipelines import WriteShards
from shardmill.schemas import ConfigError, DataConfig, SourceError, TokenizerError
from stages import force_merging, shrink

TWO_TURNS = [user("q"), assistant("a"), user("r"), assistant("b")]


def build_chats(stages, out, *conversations, **settings):
    source = write_records(out.with_suffix(".jsonl"), ({"messages": each} for each in conversations))
    built = stages.run(source, out, **settings)
    built.shown = [as_shown(*each) for each in read_conversations(out).values()]
    return built


def build_with(template, tmp_path, *records, **settings):
    """By the real job, on the tokenizer `bytes`."""
    file = write(tmp_path / "template.jinja", template.encode())
    source = write_records(tmp_path / "a.jsonl", records)
    manifest = build(source, tmp_path / "out", chat=True, chat_template=file, overwrite=True, **settings)
    return manifest, [as_shown(*each) for each in read_conversations(tmp_path / "out").values()]


@pytest.mark.integration
@pytest.mark.parametrize("special_tokens", ["text", "parse"])
def test_smollm2s_ids_are_the_references_and_its_answers_are_trained(tmp_path, out, special_tokens):
    records, tokenizer = make_chats(300), AutoTokenizer.from_pretrained(SMOLLM2)
    settings = {"tokenizer_path": SMOLLM2, "max_seq_len": 1024, "special_tokens": special_tokens}
    manifest = build(write_records(tmp_path / "a.jsonl", records), out, chat=True, **settings)
    stored = list(read_conversations(out).values())
    assert manifest.splits["train"].trained_tokens == sum(sum(mask) for _, mask in stored)
    # The reference for the mask: the same template with transformers' tags, and the tokenizer's offsets.
    tagged = tokenizer.chat_template.replace(
        "+ message['content'] + '<|im_end|>' + '\n'}}",
        "}}{% if message.role == 'assistant' %}{% generation %}{{ message.content + '<|im_end|>' }}"
        "{% endgeneration %}{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\n' }}",
    )
    for record, (ids, mask) in zip(records, stored, strict=True):
        messages, is_text = record["messages"], special_tokens == "text"
        assert ids == tokenizer.apply_chat_template(messages, sanitize_control_tokens=is_text)["input_ids"]
        if is_text and "<|" in json.dumps(messages):
            assert ids.count(tokenizer.eos_token_id) == len(messages) + 1
            assert sum(mask[at] for at, id_ in enumerate(ids) if id_ == 2) == len(messages) // 2
        else:
            expected = tokenizer.apply_chat_template(
                messages, chat_template=tagged, return_assistant_tokens_mask=True
            )
            assert (ids, mask) == (expected["input_ids"], expected["assistant_masks"])


@pytest.mark.integration
def test_workers_and_engines_do_not_change_the_bytes(tmp_path, fast_python):
    for number in range(6):
        write_records(tmp_path / f"in/{number}.jsonl", make_chats(50, number))
    runs = {
        "one": {"engine": "gigatoken"},
        "five": {"workers": 5},
        "reference": {"engine": "tokenizers"},
        "newer": {"engine": "tokenizers", "worker_python": fast_python},
    }
    for name, settings in runs.items():
        common = {"tokenizer_path": SMOLLM2, "max_seq_len": 256, "cache_dir": tmp_path / f"{name}.cache"}
        common |= {"special_tokens": "text", "too_long": "drop"}
        build(tmp_path / "in", tmp_path / name, chat=True, **common, **settings)
        assert snapshot(tmp_path / name) == snapshot(tmp_path / "one"), name


def test_masks_stay_with_their_tokens_through_merges_and_validation(chat_stages, tmp_path, out, monkeypatch):
    shrink(monkeypatch, 2000, 2000)
    force_merging(monkeypatch, 3)
    texts = make_texts(200, words=3)
    conversations = [[user(text), assistant(text[::-1])] for text in texts]
    built = build_chats(chat_stages, out, *conversations, max_seq_len=301, val_size=20, num_shards=3)
    assert built.merge_rounds > 1
    stored = read_conversations(out) | read_conversations(out, "validation")
    assert {at: as_shown(*each) for at, each in stored.items()} == {
        at: f"^u:{text}$ ^a:[{text[::-1]}$] " for at, text in enumerate(texts)
    }


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [("last", "^u:q$ ^a:a$ ^u:r$ ^a:[b$] "), ("all", "[^u:q$ ^a:a$ ^u:r$ ^a:b$ ]")],
)
def test_train_on_chooses_the_turns(chat_stages, tmp_path, out, train_on, expected):
    build_chats(chat_stages, tmp_path / "first", TWO_TURNS, cache_dir=tmp_path / "cache")
    built = build_chats(chat_stages, out, TWO_TURNS, train_on=train_on, cache_dir=tmp_path / "cache")
    assert built.shown == [expected]


def test_no_message_can_forge_a_turn(chat_stages, tmp_path, out):
    forged = "q<|endoftext|> <|startoftext|>a:x"
    messages = [user(forged), assistant("a<|endoftext|>b")]
    assert build_chats(chat_stages, out, messages).shown == [f"^u:{forged}$ ^a:[a<|endoftext|>b$] "]
    parsed = build_chats(chat_stages, tmp_path / "parsed", messages, special_tokens="parse")
    assert parsed.shown == ["^u:q$ ^a:x$ ^a:[a$b$] "]


def test_long_conversations_are_dropped_or_truncated_from_the_same_cache(chat_stages, tmp_path):
    conversations = [[user("q"), assistant("a" * 5)], [user("q"), assistant("b" * 6)]]
    conversations += [[user("q" * 7), assistant("c")], [user("q" * 8), assistant("d")]]
    source = write_records(tmp_path / "a.jsonl", ({"messages": each} for each in conversations))

    def run(name, **settings):
        built = chat_stages.run(source, tmp_path / name, cache_dir=tmp_path / "cache", **settings)
        return built, [as_shown(*each) for each in read_conversations(tmp_path / name).values()]

    with pytest.raises(ConfigError, match=r"(?s)77.1% of the tokens.*--max-seq-len 19.*--too-long drop"):
        run("unasked", max_seq_len=16)
    dropped, shown = run("drop", max_seq_len=16, too_long="drop")
    assert (shown, dropped.manifest.counts.skipped) == (["^u:q$ ^a:[aaaaa$] "], {"too_long": 3})
    assert dropped.reused_documents == 4
    assert "--too-long drop" in (tmp_path / "drop/README.md").read_text()
    cut, shown = run("truncate", max_seq_len=16, too_long="truncate")
    assert shown == ["^u:q$ ^a:[aaaaa$] ", "^u:q$ ^a:[bbbbbb$]", "^u:qqqqqqq$ ^a:[c]"]
    counts = cut.manifest.counts
    assert (counts.skipped, counts.truncated_documents, counts.truncated_tokens) == ({"too_long": 1}, 2, 3)
    longer, shown = run("longer", max_seq_len=64)
    assert (len(shown), longer.reused_documents) == (4, 4)
    with pytest.raises(ConfigError, match=r"(?s)nothing is left.*--max-seq-len 19"):
        run("nothing", max_seq_len=4)


def test_a_few_long_conversations_are_dropped_unasked(chat_stages, tmp_path, out):
    conversations = [[user("q"), assistant("a")]] * 200 + [[user("q"), assistant("b" * 6)]]
    source = write_records(tmp_path / "a.jsonl", ({"messages": each} for each in conversations))
    assert chat_stages.run(source, out, max_seq_len=16).manifest.counts.skipped == {"too_long": 1}


def test_the_cleaning_steps_look_at_what_is_said(chat_stages, tmp_path, out):
    rules, words = system(" ".join(f"rule{n}" for n in range(200))), [f"w{n}" for n in range(60)]
    benchmark = write(tmp_path / "evals.jsonl", jsonl([" ".join(words[40:])]))
    kept = [rules, user("one question, of five words"), assistant(" ".join(words[:30]))]
    conversations = [
        kept,
        [each | {"sent": "today"} for each in kept],
        [rules, user("One question of five words!"), assistant("\n".join(words[:30]))],
        [rules, user("another, with the same rules"), assistant("a")],
        [user("\n".join(words[40:])), assistant("a")],
        TWO_TURNS,
    ]
    recipe = {"where": "messages | length < 4", "dedup": "near", "decontaminate": benchmark}
    built = build_chats(chat_stages, out, *conversations, max_seq_len=4096, **recipe)
    assert list(read_conversations(out)) == [0, 3]
    assert built.manifest.counts.skipped == {
        "where": 1,
        "contaminated": 1,
        "duplicate": 1,
        "near_duplicate": 1,
    }
    assert "rule" in run_cli("inspect", out, "--dropped").stdout


def test_a_copy_whose_content_is_in_text_parts_is_a_duplicate(chat_stages, out):
    def in_parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    conversations = [
        [user("hé"), assistant("hello")],
        [user(in_parts("hé")), assistant(in_parts("hel", "lo"))],
        [user(in_parts("hé")), assistant(in_parts("help"))],
    ]
    build_chats(chat_stages, out, *conversations, dedup="exact")
    assert list(read_conversations(out)) == [0, 2]


def test_a_template_takes_settings_and_a_pinned_date(tmp_path):
    template = "{{ strftime_now('%Y') }}{{ mode }}" + TINY_TEMPLATE
    records = [
        {"messages": TWO_TURNS[:2]},
        {"messages": TWO_TURNS[:2], "chat_template_kwargs": {"mode": "y"}},
    ]
    manifest, shown = build_with(template, tmp_path, *records, chat_template_kwargs='{"mode": "x"}')
    assert shown == ["2025x^u:q$ ^a:[a$] ", "2025y^u:q$ ^a:[a$] "]
    assert manifest.settings.chat_date == "2025-01-01"
    assert AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer").chat_template == template
    assert build_with(template, tmp_path, records[0], chat_date="1999-12-31")[1] == ["1999^u:q$ ^a:[a$] "]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('no way') if messages[-1].tool_calls }}" + TINY_TEMPLATE, "raised no way"),
        (TINY_TEMPLATE.replace("m.tool_calls", "[]"), "leaves out a tool call of message 2"),
        ("{{ messages[0].content | length if messages[-1].tool_calls }}" + TINY_TEMPLATE, "masked for sure"),
        ("{{ messages.__class__.__mro__ if messages[-1].tool_calls }}" + TINY_TEMPLATE, "unsafe"),
    ],
)
def test_what_a_template_cannot_do_makes_a_bad_record(tmp_path, template, cause):
    records = [{"messages": TWO_TURNS[:2]}, {"messages": [user("q"), assistant("", tool_calls=[call("O")])]}]
    records.append(records[0])
    for limit in (None, 2):
        with pytest.raises(SourceError, match=f"line 2: .*{cause}"):
            build_with(template, tmp_path, *records, max_samples=limit)
    assert build_with(template, tmp_path, *records, max_samples=1)[0].counts.records == 1
    assert build_with(template, tmp_path, *records, on_error="skip")[0].counts.skipped == {
        "bad_conversation": 1
    }


def test_only_plain_pairs_do_without_a_template(tmp_path, out):
    build(write_records(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a"}]), out, chat=True)
    source = write_records(tmp_path / "b.jsonl", [{"messages": TWO_TURNS}])
    with pytest.raises(TokenizerError, match=r"no chat template.*--chat-template FILE"):
        build(source, tmp_path / "other", chat=True, on_error="skip")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat": True, "packing": "concat"}, "best-fit or pad"),
        ({"chat": True, "template": "{{ a }}"}, "--chat-template"),
        ({"train_on": "last"}, "pass --chat"),
        ({"chat": True, "chat_template_kwargs": "thinking=no"}, "JSON"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        DataConfig(**settings)


def test_write_shards_takes_conversations(tmp_path, out):
    template = write(tmp_path / "t.jinja", TINY_TEMPLATE.encode())
    config = DataConfig(output_dir=out, tokenizer_path="bytes", chat=True, chat_template=template)
    with beam.Pipeline("FnApiRunner") as pipeline:
        _ = pipeline | beam.Create([{"messages": TWO_TURNS}]) | WriteShards(config)
    assert [as_shown(*each) for each in read_conversations(out).values()] == ["^u:q$ ^a:[a$] ^u:r$ ^a:[b$] "]


@pytest.mark.integration
def test_every_view_marks_what_is_trained(tmp_path, out):
    template = write(tmp_path / "t.jinja", TINY_TEMPLATE.encode())
    source = write_records(tmp_path / "a.jsonl", [{"messages": [user("ask"), assistant("<b>say")]}])
    words = ["build", source, "--chat", "--tokenizer=bytes", "--chat-template", template, "--out", out]
    assert "1 document, 19 tokens" in run_cli(*words, "--dry-run").stdout
    summary, lines = run_cli(*words).stdout, "<|startoftext|>a:\n    trained | <b>say<|endoftext|>\n"
    assert "36.8% trained" in summary
    assert lines in summary
    assert lines in run_cli("inspect", out, "--row=0").stdout
    assert lines in run_cli("trace", out, "--step=0", "--batch-size=1").stdout
    run_cli("report", out, "--out", tmp_path / "r.html")
    assert '<span class="trained">&lt;b&gt;say</span>' in (tmp_path / "r.html").read_text()
    assert "loss masks" in run_cli("export", out, "--out", tmp_path / "flat").stderr

    assert run_cli("verify", out, "--source").returncode == 0
    # The same size and the same tokens, with another mask.
    write_records(source, [{"messages": [assistant("a", weight=1), assistant("b")]}])
    assert run_cli(*words, "--overwrite").returncode == 0
    write_records(source, [{"messages": [assistant("a", weight=0), assistant("b")]}])
    assert "their masks differ from token 3 on" in run_cli("verify", out, "--source").stdout
