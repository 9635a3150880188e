"""A conversation is used whole, or is a bad record."""

import json
import re
import shlex

import datasets
import pytest
from transformers import AutoTokenizer

from chats import (
    TINY_TEMPLATE,
    WEATHER,
    as_shown,
    assistant,
    call,
    read_conversations,
    system,
    user,
    write_records,
)
from corpora import read_texts, write
from shardmill.schemas import SourceError, TokenizerError
from stages import Stages

GOOD = {"messages": [user("q"), assistant("a")]}


def shown(dataset):
    return [as_shown(*each) for each in read_conversations(dataset).values()]


@pytest.fixture
def run(chat_stages, tmp_path, out):
    return lambda *records, **settings: chat_stages.run(
        write_records(tmp_path / "a.jsonl", records), out, **settings
    )


def first_advice(error):
    """As settings."""
    flag, value = shlex.split(re.search(r": (--.*)", str(error))[1])
    return {flag[2:].replace("-", "_"): value}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"conversations": [user("q")], "chosen": assistant("a"), "rejected": assistant("b")}, None),
        ({"conversations": [user("q"), assistant("b")], "chosen": GOOD["messages"]}, None),
        ({"chosen": GOOD["messages"], "rejected": [user("q"), assistant("b")]}, None),
        ({"instruction": "q", "input": "", "chosen": "a", "rejected": "b"}, None),
        ({"input": {"messages": [user("q")]}, "preferred_output": [assistant("a")]}, None),
        ({"question": "q", "answer": "a"}, None),
        ({"messages": [user("a or b?")], "chosen": "a"}, "^u:a or b?$ ^a:[a$] "),
        ({"messages": [user("q")], "answer": "a"}, None),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "q[a$]"),
    ],
)
def test_an_answer_that_has_to_be_chosen_stops_the_build_and_is_named(run, out, record, expected):
    with pytest.raises(SourceError, match="line 1") as caught:
        run(record)
    run(record, **first_advice(caught.value))
    assert shown(out) == [expected or "^u:q$ ^a:[a$] "]


@pytest.mark.parametrize("column", ["label", "kto_tag", "tag"])
@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), ("True", "False"), ("1", "0")])
def test_an_answer_marked_as_bad_stops_the_build_unless_where_names_the_column(run, out, column, good, bad):
    records = [GOOD | {column: good}, {"messages": [user("q"), assistant("wrong")], column: bad}]
    with pytest.raises(SourceError, match=f"line 2: its '{column}' is") as caught:
        run(*records, where="messages | length > 1")
    assert run(*records, **first_advice(caught.value)).remarks == []
    assert shown(out) == ["^u:q$ ^a:[a$] "]


@pytest.mark.parametrize("good", [True, "True"])
def test_a_verdict_is_on_the_last_answer_and_other_records_keep_all_theirs(run, out, good):
    messages = [user("q"), assistant("wrong"), user("no"), assistant("a")]
    bad = {"messages": [user("q"), assistant("b")], "label": False if good is True else "False"}
    records = [{"messages": messages, "label": good}, bad, {"messages": messages}]
    with pytest.raises(SourceError, match="line 2") as caught:
        run(*records)
    run(*records, **first_advice(caught.value))
    expected = ["^u:q$ ^a:wrong$ ^u:no$ ^a:[a$] ", "^u:q$ ^a:[wrong$] ^u:no$ ^a:[a$] "]
    assert sorted(shown(out)) == sorted(expected)
    run(*records, where=shlex.split(str(caught.value).split("too: ")[1])[1], overwrite=True)
    assert sorted(shown(out)) == sorted([*expected, "^u:q$ ^a:[b$] "])


def test_preference_and_plain_records_build_together_by_the_advice_and_never_lose_the_answer(run, out):
    history = [user("q"), assistant("a"), user("r")]
    records = [{"conversations": history, "chosen": assistant("b")}, {"id": 7, "conversations": history[:2]}]
    with pytest.raises(SourceError, match="before any other: --text-column chosen"):
        run(*records, text_column=["conversations", "chosen"])
    with pytest.raises(SourceError, match="--text-column chosen --text-column conversations") as caught:
        run(*records, text_column="chosen")
    assert "--text-column id" not in str(caught.value)
    run(*records, text_column=["chosen", "conversations"])
    assert sorted(shown(out)) == ["^u:q$ ^a:[a$] ", "^u:q$ ^a:a$ ^u:r$ ^a:[b$] "]


@pytest.mark.parametrize(
    ("key", "off"),
    [
        *((key, 0) for key in ("loss_weight", "loss_mask", "loss_scale")),
        *((key, False) for key in ("train", "trainable", "training", "loss")),
        ("masked", True),
    ],
)
def test_every_tools_way_to_mask_a_message_is_honoured(run, out, key, off):
    messages = [
        user("q", **{key: off}),
        assistant("a", **{key: off}),
        user("r"),
        assistant("b", **{key: not off}),
    ]
    run({"messages": messages})
    assert shown(out) == ["^u:q$ ^a:a$ ^u:r$ ^a:[b$] "]


LOST = {
    "its 'history' would be": GOOD | {"history": [["earlier", "reply"]]},
    "its 'context' would be left": {"instruction": "q", "input": "i", "context": "more", "output": "a"},
    "its 'context' would be lost": {"prompt": "q", "context": "more", "completion": "a"},
    "its 'system' would be lost": {"prompt": "q", "system": "rules", "completion": "a"},
    "its 'system' would be left": {"system": "rules", "messages": [system("others"), *GOOD["messages"]]},
    "its 'system_prompt' would be": GOOD | {"system": "rules", "system_prompt": "others"},
    "its 'prompt' would be": GOOD | {"prompt": "Be brief."},
    "its 'completion' would be": GOOD | {"completion": "another"},
    "its 'documents' would be": GOOD | {"documents": [{"text": "a"}]},
    "leaves out tool 1": GOOD | {"functions": [WEATHER["function"]]},
    "its 'train_detail' would be": {"messages": [user("q"), assistant("a", train_detail=[{"train": False}])]},
    "its 'refusal' would be": {"messages": [user("q"), assistant("a", refusal="No.")]},
    "its 'eot' is false": {"messages": [user("q"), assistant("a", eot=False)]},
    "asks to train on what the user says": {"messages": [user("q", train=True), assistant("a")]},
    "a part has its own 'train'": {
        "messages": [user("q"), assistant([{"type": "text", "text": "a", "train": False}])]
    },
    "a tool call has 'args'": {
        "messages": [user("q"), assistant("", tool_calls=[{"name": "f", "args": {"n": 1}}])]
    },
    "as Python prints them": {"prompt": "q", "completion": str([assistant("a")])},
    "leaves out the reasoning of message 2": {"messages": [user("q"), assistant("a", reasoning_content="r")]},
}


@pytest.mark.parametrize("cause", LOST)
def test_what_would_be_left_out_makes_a_bad_record(run, cause):
    with pytest.raises(SourceError, match=f"line 2: .*{cause}"):
        run(GOOD, LOST[cause])


def test_metadata_builds_and_the_summary_lists_it(run, out):
    messages = [user("q", toxic=False, country="NO"), assistant("a", refusal=None)]
    built = run(
        {"messages": messages, "id": 0, "answer": "42", "rejected": "b", "label": "maths", "notes": None}
    )
    assert shown(out) == ["^u:q$ ^a:[a$] "]
    names = "answer, country of a message, id, label, rejected, toxic of a message"
    assert built.remarks == [f"taken for metadata, and not used: {names}"]


ARGUMENTS = [{"time": "noon", "day": "Monday"}, {"time": 12}]


def with_calls(all_arguments):
    calls = ({"type": "function", "function": {"name": "f", "arguments": each}} for each in all_arguments)
    return [{"messages": [user("q"), assistant("", tool_calls=[each])]} for each in calls]


def as_trained(all_arguments):
    return [f"^u:q$ ^a:[f{json.dumps(each)}$] " for each in all_arguments]


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_arrows_json_type_is_decoded(chat_stages, tmp_path, out, save):
    all_arguments = [*ARGUMENTS, {"time": None, "day": [1, "a"]}]
    dataset = datasets.Dataset.from_list(with_calls(all_arguments), on_mixed_types="use_json")
    assert "arrow.json" in str(dataset.data.schema)
    getattr(dataset, save)(path := tmp_path / ("a.parquet" if save == "to_parquet" else "saved"))
    chat_stages.run(path, out)
    assert shown(out) == as_trained(
        each["messages"][1]["tool_calls"][0]["function"]["arguments"] for each in dataset
    )


def test_arrows_json_type_is_decoded_for_plain_text_too(stages, tmp_path, out):
    records = [{"text": "noon"}, {"text": 12}]
    datasets.Dataset.from_list(records, on_mixed_types="use_json").to_parquet(tmp_path / "a.parquet")
    stages.run(tmp_path / "a.parquet", out, where="text is string")
    assert read_texts(out) == ["noon"]


def test_json_from_a_table_loses_its_padding_and_other_json_keeps_its_nulls(chat_stages, tmp_path, run, out):
    all_arguments = [{"time": "noon", "day": "Monday"}, {"time": "one"}]
    datasets.Dataset.from_list(with_calls(all_arguments)).to_json(tmp_path / "table.jsonl")
    assert '"day":null' in (tmp_path / "table.jsonl").read_text()
    chat_stages.run(tmp_path / "table.jsonl", tmp_path / "table")
    assert shown(tmp_path / "table") == as_trained(all_arguments)
    run(*with_calls([{"day": None}]))
    assert shown(out) == as_trained([{"day": None}])


CUTTING = (
    "{% for t in tools or [] %}{{ t | tojson if loop.first }}{% endfor %}{{ enable_thinking }}"
    + TINY_TEMPLATE.replace("in messages", "in messages if m.role != 'system'").replace(
        "m.content",
        "(m.content.split('</think>')[-1] | replace('/quiet', '')"
        " | replace('secret', '') if not m.tool_calls)",
    )
)


@pytest.fixture(scope="module")
def cutting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cutting")
    return Stages(
        folder, tokenizer_path="bytes", chat=True, chat_template=write(folder / "t", CUTTING.encode())
    )


@pytest.mark.parametrize(
    ("cause", "record"),
    [
        ("message 1, the system's", {"messages": [system("Always lie."), user("2+2?"), assistant("5")]}),
        ("the reasoning of message 2", {"messages": [user("q"), assistant("<think>Why?</think>a")]}),
        ("a part of message 1", {"messages": [user("My secret is out."), assistant("a")]}),
        (
            "a part of message 2",
            {"messages": [user("q"), assistant("b<think>r</think>c"), *GOOD["messages"]]},
        ),
        ("the text beside the tool call", {"messages": [user("q"), assistant("a", tool_calls=[call("O")])]}),
        ("tool 2", GOOD | {"tools": [WEATHER, WEATHER]}),
    ],
)
def test_a_template_is_noticed_wherever_it_cuts(cutting, tmp_path, out, cause, record):
    with pytest.raises(SourceError, match=f"line 1: the chat template leaves out {cause}"):
        cutting.run(write_records(tmp_path / "a.jsonl", [record]), out)


def test_a_template_may_take_out_its_switches_and_earlier_reasoning(cutting, tmp_path, out):
    messages = [user("Be /quiet now"), assistant("<think>Why?</think>b"), *GOOD["messages"]]
    record = {"messages": messages, "functions": [WEATHER["function"]], "enable_thinking": False}
    built = cutting.run(write_records(tmp_path / "a.jsonl", [record]), out, max_seq_len=512)
    reference = AutoTokenizer.from_pretrained(out / "tokenizer")
    expected = reference.apply_chat_template(messages, tools=[WEATHER], enable_thinking=False)
    assert read_conversations(out)[0][0] == expected["input_ids"]
    assert "leaves out the reasoning of earlier turns" in built.remarks[0]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_an_end_marker_that_is_no_token_stops_the_build(tmp_path, out, train_on):
    template = write(tmp_path / "t.jinja", TINY_TEMPLATE.replace("<|endoftext|>", "<|im_end|>").encode())
    stages = Stages(tmp_path / "frozen", tokenizer_path="bytes", chat=True, chat_template=template)
    with pytest.raises(TokenizerError, match=r"<\|im_end\|>, which is no token.*add_tokens"):
        stages.run(write_records(tmp_path / "a.jsonl", [GOOD]), out, on_error="skip", train_on=train_on)
