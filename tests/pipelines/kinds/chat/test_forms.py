"""The forms that conversations come in, and the records that are bad."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chats import as_shown, assistant, call, read_conversations, result, system, user, write_records
from corpora import write
from shardmill.schemas import SourceError

GOOD = {"messages": [user("q"), assistant("a")]}
FORMS = {
    "messages": ({"messages": [system("s"), user("q"), assistant("a")]}, "^s:s$ ^u:q$ ^a:[a$] "),
    "parts": (
        {"messages": [user([{"type": "text", "text": "q"}]), assistant([{"type": "text", "text": "a"}])]},
        "^u:q$ ^a:[a$] ",
    ),
    "weights": (
        {"messages": [user("q"), assistant("a", weight=0), user("r"), assistant("b", weight=1)]},
        "^u:q$ ^a:a$ ^u:r$ ^a:[b$] ",
    ),
    "tools": (
        {
            "messages": [
                user("q"),
                assistant(None, tool_calls=[call("O", 1, True)]),
                result("t"),
                assistant("a"),
            ],
        },
        '^u:q$ ^a:[get_weather{"city": "O"}$] ^t:t$ ^a:[a$] ',
    ),
    "sharegpt": (
        {"system": "s", "conversations": [{"from": "Human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        "^s:s$ ^u:q$ ^a:[a$] ",
    ),
    "sharegpt with a call": (
        {
            "conversations": [
                {"from": "human", "value": "q"},
                {"from": "function_call", "value": '{"name": "f", "arguments": {"n": 1}}'},
                {"from": "observation", "value": "t"},
            ]
        },
        '^u:q$ ^a:[f{"n": 1}$] ^t:t$ ',
    ),
    "alpaca": ({"instruction": "q", "input": "i", "output": "a"}, "^u:q\n\ni$ ^a:[a$] "),
    "alpaca without input": ({"instruction": "q", "input": "", "output": "a"}, "^u:q$ ^a:[a$] "),
    "pair": ({"prompt": "q ", "completion": "a"}, "q [a$]"),
    "pair of messages": (
        {"prompt": [user("q"), assistant("a"), user("r")], "completion": [assistant("b")]},
        "^u:q$ ^a:a$ ^u:r$ ^a:[b$] ",
    ),
    "pair of messages as JSON": (
        {"prompt": json.dumps([user("q")]), "completion": json.dumps([assistant("a")])},
        "^u:q$ ^a:[a$] ",
    ),
    "pair of other JSON": ({"prompt": '[{"n": 1}]', "completion": "[1", "tools": "[]"}, '[{"n": 1}][[1$]'),
    "pair of JSON with roles": (
        {"prompt": '[{"role": "developer"}]', "completion": '[{"role": "assistant"}]'},
        '[{"role": "developer"}][[{"role": "assistant"}]$]',
    ),
    "the system text as prompt": (
        {"prompt": "s", "messages": [system("s"), assistant("a")]},
        "^s:s$ ^a:[a$] ",
    ),
    "a conversation as the answer": (
        {"prompt": "q ", "completion": json.dumps([user("r")])},
        'q [[{"role": "user", "content": "r"}]$]',
    ),
    "an empty system message": (
        {"system": "s", "messages": [system(""), user("q"), assistant("a")]},
        "^s:s$ ^u:q$ ^a:[a$] ",
    ),
    "the question apart": ({"prompt": "q", "messages": [assistant("a")]}, "^u:q$ ^a:[a$] "),
    "the answer apart": ({"messages": [user("q")], "response": "a"}, "^u:q$ ^a:[a$] "),
    "the answer as a message in JSON": (
        {"prompt": [user("q")], "completion": json.dumps(assistant("a"))},
        "^u:q$ ^a:[a$] ",
    ),
    "a prompt that the completion repeats": (
        {"prompt": [system("s"), user("q")], "completion": [user("q"), assistant("a")]},
        "^s:s$ ^u:q$ ^a:[a$] ",
    ),
    "a prompt that comes after a greeting": (
        {"prompt": "q", "messages": [assistant("hi"), user("q"), assistant("a")]},
        "^a:[hi$] ^u:q$ ^a:[a$] ",
    ),
    "columns that the messages repeat": (
        {"prompt": "q", "response": "a", "system": "s", "messages": [system("s"), user("q"), assistant("a")]},
        "^s:s$ ^u:q$ ^a:[a$] ",
    ),
    "dolly": ({"instruction": "q", "context": "c", "response": "a"}, "^u:q\n\nc$ ^a:[a$] "),
    "orca": ({"system_prompt": "s", "question": "q", "response": "a"}, "^s:s$ ^u:q$ ^a:[a$] "),
    "input and output": ({"input": "q", "output": "a"}, "^u:q$ ^a:[a$] "),
    "history": (
        {"history": [["p", "b"]], "instruction": "q", "output": "a"},
        "^u:p$ ^a:[b$] ^u:q$ ^a:[a$] ",
    ),
    "parts with other keys": (
        {
            "messages": [
                user([{"type": "text", "value": "q"}]),
                assistant([{"type": "output_text", "text": "a"}]),
            ]
        },
        "^u:q$ ^a:[a$] ",
    ),
    "an empty answer among others": (
        {"messages": [user("q"), assistant(""), user("r"), assistant("a")]},
        "^u:q$ ^a:$ ^u:r$ ^a:[a$] ",
    ),
    "the assistant first": (
        {"messages": [assistant("a"), user(""), assistant("b")]},
        "^a:[a$] ^u:$ ^a:[b$] ",
    ),
}


def shown(dataset):
    return [as_shown(*each) for each in read_conversations(dataset).values()]


def save(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(records)), path)
        return path
    return (
        write_records(path, records) if path.suffix == ".jsonl" else write(path, json.dumps(records).encode())
    )


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_conversation(chat_stages, tmp_path, out, form, suffix):
    record, expected = FORMS[form]
    chat_stages.run(save(tmp_path / f"a.{suffix}", [record]), out)
    assert shown(out) == [expected]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("Our data, 2024\r\n\r\nInstruction;Input;Output\r\nq;;a\r\n;;\r\n", "^u:q$ ^a:[a$] "),
        ('prompt,completion\n"q,\n",a\n', "q,\n[a$]"),
    ],
)
def test_a_table_gives_its_conversations(chat_stages, tmp_path, out, table, expected):
    chat_stages.run(write(tmp_path / "a.csv", table.encode()), out, quoting=True)
    assert shown(out) == [expected]


def test_parquet_adds_no_null_to_a_calls_arguments(chat_stages, tmp_path, out):
    calls = [{"function": {"name": "f", "arguments": {key: "x"}}} for key in "mn"]
    records = [{"messages": [user("q"), assistant("", tool_calls=[each])]} for each in calls]
    chat_stages.run(save(tmp_path / "a.parquet", records), out)
    assert shown(out) == ['^u:q$ ^a:[f{"m": "x"}$] ', '^u:q$ ^a:[f{"n": "x"}$] ']


def test_text_column_names_the_messages(chat_stages, tmp_path, out):
    record = {"chosen": [user("q"), assistant("a")], "messages": [user("q"), assistant("b")]}
    chat_stages.run(write_records(tmp_path / "a.jsonl", [record]), out, text_column="chosen")
    assert shown(out) == ["^u:q$ ^a:[a$] "]


@pytest.mark.parametrize("form", ["messages", "sharegpt", "alpaca", "pair"])
def test_without_the_flag_the_error_names_it(stages, tmp_path, out, form):
    with pytest.raises(SourceError, match="as conversations: --chat"):
        stages.run(write_records(tmp_path / "a.jsonl", [FORMS[form][0]]), out)


BAD = {
    "role is 'narrator'": [{"role": "narrator", "content": "n"}, assistant("a")],
    "type 'image_url'": [user([{"type": "image_url", "image_url": {"url": "a.png"}}]), assistant("a")],
    "weight is 0.5": [user("q"), assistant("a", weight=0.5)],
    "no content": [{"role": "user", "text": "q"}, assistant("a")],
    "expected JSON objects": "q",
    "has no name": [user("q"), assistant("", tool_calls=[{"function": {"arguments": {}}}])],
    "leave out its 'function_calls'": [user("q"), assistant("", function_calls="f()")],
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_record_has_its_place_and_cause_and_can_be_skipped(chat_stages, tmp_path, out, cause):
    source = write_records(tmp_path / "a.jsonl", [GOOD, {"messages": BAD[cause]}])
    with pytest.raises(SourceError, match=f"a.jsonl, line 2: .*{cause}"):
        chat_stages.run(source, out)
    manifest = chat_stages.run(source, tmp_path / "skipped", on_error="skip").manifest
    assert manifest.counts.skipped == {"bad_conversation": 1}
    assert [each.record for each in manifest.bad_records] == [2]


def test_two_parts_cannot_spell_a_token_together(chat_stages, tmp_path, out):
    parts = [{"type": "text", "text": text} for text in ("<|endof", "text|>")]
    chat_stages.run(write_records(tmp_path / "a.jsonl", [{"messages": [user(parts), assistant("a")]}]), out)
    assert shown(out) == ["^u:<|endoftext|>$ ^a:[a$] "]


def test_escapes_in_a_calls_arguments_cannot_spell_a_token(chat_stages, tmp_path, out):
    escaped = {"function": {"name": "f", "arguments": r'{"a": "\u003c|endoftext|>"}'}}
    record = {"messages": [user("q"), assistant("", tool_calls=[escaped])]}
    chat_stages.run(write_records(tmp_path / "a.jsonl", [record]), out)
    assert shown(out) == ['^u:q$ ^a:[f{"a": "<|endoftext|>"}$] ']


def test_a_record_with_nothing_to_train_on_is_counted(chat_stages, tmp_path, out):
    nothing = [[user("q")], [user("q"), assistant(" ")], [user("q"), assistant("a", weight=0)], []]
    records = [GOOD, *({"messages": each} for each in nothing), {"prompt": "q", "completion": ""}]
    manifest = chat_stages.run(write_records(tmp_path / "a.jsonl", records), out).manifest
    assert manifest.counts.skipped == {"empty": 1, "nothing_to_train": 4}


def test_preference_data_keeps_its_prompt_once(chat_stages, tmp_path, out):
    records = [
        {"prompt": "q", "chosen": [assistant("a")]},
        {"prompt": "r", "chosen": [user("r"), assistant("b")]},
        {"prompt": [user("t")], "chosen": [user("t"), assistant("c")]},
        {"prompt": json.dumps([user("u")]), "chosen": json.dumps([assistant("d")])},
        {"prompt": "v", "chosen": [system("s"), assistant("e")]},
        {"conversations": [{"from": "human", "value": "w"}], "chosen": {"from": "gpt", "value": "f"}},
        {"system": "s", "chosen": [assistant("g")]},
        {"system": "s", "prompt": [system("s"), user("x\n")], "chosen": [user("x"), assistant("h")]},
        {"prompt": ["y"], "chosen": [user("y"), assistant("i")]},
    ]
    chat_stages.run(write_records(tmp_path / "a.jsonl", records), out, text_column="chosen")
    assert shown(out) == [
        "^u:q$ ^a:[a$] ",
        "^u:r$ ^a:[b$] ",
        "^u:t$ ^a:[c$] ",
        "^u:u$ ^a:[d$] ",
        "^s:s$ ^u:v$ ^a:[e$] ",
        "^u:w$ ^a:[f$] ",
        "^s:s$ ^a:[g$] ",
        "^s:s$ ^u:x$ ^a:[h$] ",
        "^u:y$ ^a:[i$] ",
    ]


@pytest.mark.parametrize(
    ("record", "column", "cause"),
    [
        ({"problem": "q", "chosen": [assistant("a")]}, "chosen", "no user message"),
        ({"data": {"prompt": "q", "chosen": [assistant("a")]}}, "data.chosen", "no user message"),
        ({"conversations": str([user("q")]), "chosen": [assistant("a")]}, "chosen", "expected JSON objects"),
        ({"prompt": [system("s")], "chosen": [system("t"), assistant("a")]}, "chosen", "another system text"),
        (GOOD | {"chosen": [assistant("b")]}, "chosen", "ends with an answer too"),
        ({"prompt": [user("r")], "chosen": GOOD["messages"]}, "chosen", "its 'prompt' has messages"),
        ({"prompt": "q", "completion": "a", "images": ["a.png"]}, "text", "only text is built"),
    ],
)
def test_an_answer_is_never_trained_without_its_question(chat_stages, tmp_path, out, record, column, cause):
    with pytest.raises(SourceError, match=cause):
        chat_stages.run(write_records(tmp_path / "a.jsonl", [record]), out, text_column=column)
