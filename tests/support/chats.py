"""Conversations, and what a built dataset holds of them."""

import itertools
import json

from corpora import write
from shardmill.loader import ShardReader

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


def trained_texts(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
    return [tokenizer.decode([id_ for id_, _ in run]) for is_trained, run in runs if is_trained]
