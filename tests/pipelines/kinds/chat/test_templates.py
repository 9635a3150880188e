"""Every template that trl ships, against `apply_chat_template` and the masks of trl's `_training` twins."""

import datetime
import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from chats import WEATHER, assistant, call, result, system, trained_texts, user
from reference import GPT2
from shardmill.pipelines.kinds.chat.encoding.encoder import ChatEncoder
from shardmill.pipelines.kinds.chat.encoding.format import ChatFormat
from shardmill.pipelines.kinds.chat.records import TakeConversation
from shardmill.pipelines.tokenizer import reference_ids
from shardmill.schemas.columns import TRAINED
from shardmill.schemas.records import WHOLE_RECORD, Skip
from shardmill.schemas.settings import Settings

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
TEMPLATES = [name for name in SOURCES if "_training" not in name]

# What the model says has "said" in it, and what it is given has "given".
CONVERSATIONS = {
    "plain": [user("One given."), assistant("Two said.")],
    "multi-turn": [
        user("One given?"),
        assistant("Two said!"),
        user("Three\ngiven"),
        assistant("Four\n\nsaid"),
    ],
    "system": [system("Rules given."), user("One given."), assistant("Two said.")],
    "white space": [
        user(" One given\n"),
        assistant("\n\nTwo said \n"),
        user("3 given"),
        assistant("四 said"),
    ],
    "unanswered": [user("One given."), assistant("Two said."), user("Three given.")],
    "reasoning": [
        user("One given."),
        assistant("Two said.", reasoning_content="First thought said."),
        user("Three given."),
        assistant("Four said.", reasoning_content="Second thought said."),
    ],
    "inline reasoning": [
        user("One given."),
        assistant("<think>\nFirst thought said.\n</think>\n\nTwo said."),
        user("Three given."),
        assistant("<think>\nSecond thought said.\n</think>\n\nFour said."),
    ],
    "text between reasoning": [
        user("One given."),
        assistant(
            "<think>\nFirst thought said.\n</think>Two said.<think>More thought said.</think>Four said."
        ),
        user("Three given."),
        assistant("Six said."),
    ],
    "text beside a call": [user("One given."), assistant("Two said.", tool_calls=[call("Oslo said")])],
    "tool": [
        user("One given."),
        assistant("", tool_calls=[call("Oslo said")]),
        result('{"sky": "given"}'),
        assistant("Two said."),
    ],
    "null content": [user("One given."), assistant(None, tool_calls=[call("Oslo said")])],
    "tools and reasoning": [
        user("One given."),
        assistant(
            "", reasoning_content="Thought said.", tool_calls=[call("Oslo said"), call("Rome said", 2)]
        ),
        result("Rain given."),
        result("Sun given.", 2),
        assistant("Two said.", reasoning_content="More thought said."),
        user("Three given."),
        assistant("", tool_calls=[call("Bern said", 3)]),
    ],
}

# The first leaves out a header after a tool's result, and the second the end of a turn without content.
BROKEN = {("deepseekv3", "tools and reasoning"), ("lfm2_2_5_vl_v2", "null content")}
# These change that header where there are calls, but no list of tools.
BROKEN |= {(f"deepseekv4_1_flash{date}", "tools and reasoning") for date in ("", "_1017")}
# Each is explained in docs/chat.md.
ONLY_THE_TWIN_TRAINS = r"\n?(<\|eos\|>)?|<think>"
ONLY_WE_TRAIN = {
    "qwen3_": r"\n\n",
    "deepseekv4": "</think>",
    "laguna": r"<think>\n.* said.\n</think>",
    "diffusion_gemma": r"<\|turn>model\n",
}


@pytest.fixture(scope="module")
def tokenizer():
    """GPT-2's, with a token for each tag of any template."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2, bos_token="<|bos|>", eos_token="<|eos|>")
    tags = re.findall(r"<[\w|/\u2581\uff5c]+>|\[/?[A-Z_]{4,}\]", " ".join(SOURCES.values()))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(sorted({*tags} - {"<think>", "</think>"}), special_tokens=True)
    tokenizer.definition = tokenizer.backend_tokenizer.to_str()
    return tokenizer


def encoder_for(tokenizer, name, **settings):
    """A function from messages to their ids and mask, or to a `Skip`."""
    chat = ChatFormat(
        templates={"default": SOURCES[name]},
        named_tokens=tokenizer.special_tokens_map,
        pair_bos=[],
        pair_eos=[],
        settings=Settings(chat=True, chat_date=datetime.date.today(), **settings),
    )
    encoder = ChatEncoder(chat, tokenizer.definition, lambda texts: reference_ids(tokenizer, True, texts))

    def encode(messages, tools):
        record = {"messages": messages, "tools": tools}
        document = TakeConversation("text", chat.words)({WHOLE_RECORD: record})["text"]
        (ids,) = encoder.encode_each([document])
        return ids if isinstance(ids, Skip) else ((ids % TRAINED).tolist(), (ids >= TRAINED).tolist())

    return encode


def has_calls(messages):
    return any("tool_calls" in each for each in messages)


def is_cut(text, messages, tools):
    """Whether the reference's text lacks anything but the reasoning of an earlier turn."""
    wanted = re.findall(
        r"(?:\w+ )+(?:said|given)", json.dumps(messages, ensure_ascii=False).replace("\\n", ".")
    )
    last = json.dumps(messages[-1])
    wanted = [each for each in wanted if "thought" not in each.lower() or each in last]
    return not all(each in text for each in [*wanted, *["in a city"] * bool(tools)])


def other_forms(messages):
    """As given, with no null, with arguments as JSON text, and with content in parts."""
    yield messages
    yield (messages := [each | {"content": each["content"] or ""} for each in messages])
    yield [
        each | {"tool_calls": [call(c["function"]["arguments"]["city"], c["id"][-1], True) for c in calls]}
        if (calls := each.get("tool_calls"))
        else each
        for each in messages
    ]
    yield [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


def reference(tokenizer, name, messages, tools, **options):
    """For the first form of which the template shows the first message, and any call."""
    for form in other_forms(messages):
        arguments = {"chat_template": SOURCES[name], "tools": tools}
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, **arguments)
        except Exception:
            continue
        if "One given" in text and (not has_calls(messages) or "Oslo" in text):
            return tokenizer.apply_chat_template(form, **arguments, **options)
    return None


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.integration
def test_a_template_gives_the_references_ids_and_trains_only_what_is_said(tokenizer, name):
    encode = encoder_for(tokenizer, name)
    cases = [(kind, each, None) for kind, each in CONVERSATIONS.items()]
    for kind, messages, tools in cases + [(*case[:2], [WEATHER]) for case in cases if has_calls(case[1])]:
        ours, theirs = encode(messages, tools), reference(tokenizer, name, messages, tools)
        is_whole = theirs and not is_cut(tokenizer.decode(theirs["input_ids"]), messages, tools)
        if isinstance(ours, Skip):
            assert ours.is_error, kind
            assert kind not in ("plain", "multi-turn"), (kind, ours.cause)
            if not ((name, kind) in BROKEN and "masked for sure" in ours.cause):
                assert re.search("template (raised|leaves out)", ours.cause), (kind, ours.cause)
                assert not is_whole, (kind, ours.cause)
            continue
        assert is_whole, (kind, tools)
        ids, mask = ours
        assert ids == theirs["input_ids"], kind
        trained = trained_texts(tokenizer, ids, mask)
        untrained = trained_texts(tokenizer, ids, [not each for each in mask])
        assert not any("given" in text for text in trained), (kind, trained)
        assert not any("said" in text for text in untrained), (kind, untrained)
        assert len(trained) == sum(each["role"] == "assistant" for each in messages), (kind, trained)
        if f"{name}_training" in SOURCES:
            twin = reference(
                tokenizer, f"{name}_training", messages, tools, return_assistant_tokens_mask=True
            )
            if twin and twin["input_ids"] == ids:
                compare_with_twin(tokenizer, name, ids, mask, twin["assistant_masks"])


def compare_with_twin(tokenizer, name, ids, ours, theirs):
    only_ours = next((text for start, text in ONLY_WE_TRAIN.items() if name.startswith(start)), "(?!)")
    for masks, run in itertools.groupby(zip(ids, ours, theirs, strict=True), lambda each: each[1:]):
        if masks[0] != masks[1]:
            text = tokenizer.decode([each[0] for each in run])
            assert re.fullmatch(only_ours if masks[0] else ONLY_THE_TWIN_TRAINS, text), (masks, text)
