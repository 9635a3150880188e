"""Conversations, and what a built dataset holds of them."""

import itertools
import json
import random

from corpora import WORDS, write
from shardmill.loader import ShardReader

TINY_TEMPLATE = (
    "{% for m in messages %}<|startoftext|>{{ m.role[0] }}:{{ m.content }}"
    "{% for each in m.tool_calls %}{{ each.function.name }}{{ each.function.arguments | tojson }}{% endfor %}"
    "<|endoftext|> {% endfor %}{% if add_generation_prompt %}<|startoftext|>a:{% endif %}"
)
"""For the tokenizer `bytes`."""

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gives the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def call(city, number=1, as_text=False):
    arguments = json.dumps({"city": city}) if as_text else {"city": city}
    function = {"name": "get_weather", "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(content, number=1):
    return {"role": "tool", "name": "get_weather", "tool_call_id": f"call0000{number}", "content": content}


def make_chats(count, seed=0):
    """Records of one to three exchanges. Some answers start with line breaks, or spell a special token."""
    rng, words = random.Random(seed), [*WORDS * 8, "<|im_end|>", "<|endoftext|>"]

    def text():
        return rng.choice(["", "", "\n", "\n\n", " "]) + " ".join(rng.choices(words, k=rng.randrange(12)))

    return [
        {
            "messages": [
                each
                for turn in range(rng.randint(1, 3))
                for each in (user(f"{text()} {seed}.{number}"), assistant(f"{text()}{turn}{text()}"))
            ]
        }
        for number in range(count)
    ]


def write_records(path, records):
    return write(path, "".join(json.dumps(each) + "\n" for each in records).encode())


def read_conversations(dataset, split="train"):
    """By its record's number from 0, each one's ids and mask."""
    found = {}
    for row in ShardReader(dataset, split):
        edges = [0, *itertools.accumulate(row["doc_lengths"].tolist())]
        for doc_id, (start, stop) in zip(row["doc_ids"].tolist(), itertools.pairwise(edges), strict=True):
            assert doc_id not in found
            found[doc_id] = row["input_ids"][start:stop].tolist(), row["loss_mask"][start:stop].tolist()
        assert not row["loss_mask"][edges[-1] :].any()
    return dict(sorted(found.items()))


def as_shown(ids, mask):
    """Tokens of `bytes` as text: BOS is ^, EOS is $, and what is trained stands in brackets."""
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    texts = [
        (is_trained, bytes({256: 36, 257: 94}.get(id_, id_) for id_, _ in run)) for is_trained, run in runs
    ]
    return b"".join(b"[%b]" % text if is_trained else text for is_trained, text in texts).decode()


def trained_texts(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
    return [tokenizer.decode([id_ for id_, _ in run]) for is_trained, run in runs if is_trained]
