"""`ShardStream`, and every option of a batch against a model that walks the stored rows token by token."""

import functools
import inspect
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from corpora import jsonl, make_texts, read_rows, write
from shardmill.loader import ShardLoader, ShardStream
from shardmill.schemas import ConfigError

LENGTH = 24


@pytest.fixture(scope="module")
def packed(stages, tmp_path_factory):
    @functools.cache
    def build(packing):
        folder = tmp_path_factory.mktemp("packed")
        source = write(folder / "a.jsonl", jsonl(make_texts(20, 0, 6)))
        stages.run(source, folder / "out", max_seq_len=LENGTH, num_shards=2, packing=packing)
        return folder / "out"

    return build


def short_rows(row, seq_len):
    """Of (id, segment) pairs. Padding has no segment."""
    segments = [number for number, length in enumerate(row["doc_lengths"]) for _ in range(length)]
    tokens = list(itertools.zip_longest(row["input_ids"], segments))
    return [tokens[start : start + seq_len] for start in range(0, LENGTH, seq_len)]


def expected_row(tokens, isolate_documents, shift, ignore_index):
    row = {"input_ids": [], "labels": [], "position_ids" if isolate_documents else "attention_mask": []}
    for at, (token, segment) in enumerate(tokens):
        position = sum(other == segment for _, other in tokens[:at])
        is_trained = segment is not None and (position or not isolate_documents)
        row["input_ids"].append(token)
        row["labels"].append(token if is_trained else ignore_index)
        if isolate_documents:
            row["position_ids"].append(position)
        else:
            row["attention_mask"].append(int(segment is not None))
    if shift:
        row["targets"] = [*row.pop("labels")[1:], ignore_index]
    return {name: values[:-1] if shift is True else values for name, values in row.items()}


def expected_batch(rows, flatten, **options):
    rows = [expected_row(tokens, **options) for tokens in rows]
    batch = {name: [row[name] for row in rows] for name in rows[0]}
    if flatten:
        batch = {name: [list(itertools.chain(*values))] for name, values in batch.items()}
    if options["isolate_documents"]:
        positions = list(itertools.chain(*batch["position_ids"]))
        bounds = [*(at for at, position in enumerate(positions) if not position), len(positions)]
        batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "use_cache": False}
        batch |= {"max_length_q": max(positions) + 1, "max_length_k": max(positions) + 1}
        if flatten:
            batch["seq_idx"] = [[positions[: at + 1].count(0) - 1 for at in range(len(positions))]]
    return batch


@pytest.mark.integration
@settings(max_examples=150)
@given(
    packings=st.permutations(["concat", "best-fit", "pad"]),
    kind=st.sampled_from([ShardStream, ShardLoader]),
    seq_len=st.sampled_from([24, 12, 8, 3, 2]),
    stored_rows=st.integers(1, 5),
    options=st.fixed_dictionaries(
        {
            "isolate_documents": st.booleans(),
            "shift": st.sampled_from([False, True, "full"]),
            "ignore_index": st.sampled_from([-100, -1, 0]),
            "flatten": st.booleans(),
        }
    ),
)
def test_every_batch_is_what_its_ids_and_options_say(packed, packings, kind, seq_len, stored_rows, options):
    assume(options["isolate_documents"] or not options["flatten"])
    data, pieces = dict.fromkeys(map(packed, packings), 1), LENGTH // seq_len
    stored = list(map(read_rows, data))
    for batch in itertools.islice(
        kind(data, stored_rows * pieces, seq_len=seq_len, with_ids=True, **options), 8
    ):
        batch = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()}
        ids = list(zip(batch.pop("source_ids"), batch.pop("row_ids"), strict=True))
        assert ids == [each for each in ids[::pieces] for _ in range(pieces)]
        assert len(ids) == stored_rows * pieces
        rows = [short for source, row in ids[::pieces] for short in short_rows(stored[source][row], seq_len)]
        assert batch == expected_batch(rows, **options)


def test_the_row_that_fills_an_empty_batch_has_no_source_and_no_label(make_dataset):
    options = {"drop_last": False, "with_ids": True, "seq_len": 8, "rank": 1, "world_size": 2}
    batch = list(ShardStream(make_dataset(3, 1), 2, **options))[-1]
    assert batch["source_ids"].tolist() == batch["row_ids"].tolist() == [-1, -1]
    assert batch["labels"].tolist() == [[-100] * 8] * 2


def test_a_loaders_workers_give_the_streams_arrays(packed):
    options = {"seq_len": 8, "isolate_documents": True, "with_ids": True, "lanes": 2, "drop_last": False}
    arrays = list(ShardStream(packed("best-fit"), 6, **options))
    tensors = list(ShardLoader(packed("best-fit"), 6, num_workers=2, **options))
    assert type(arrays[0]["input_ids"]) is np.ndarray
    assert type(tensors[0]["input_ids"]) is torch.Tensor
    np.testing.assert_equal(
        [{name: np.asarray(value) for name, value in batch.items()} for batch in tensors], arrays
    )


def test_the_signatures_show_every_option_with_its_default():
    stream, loader = (inspect.signature(kind).parameters for kind in (ShardStream, ShardLoader))
    assert list(stream)[:2] == list(loader)[:2] == ["data", "batch_size"]
    assert (stream["buffer_size"].default, stream["verify_checksums"].default) == (16_384, True)
    assert {name: loader[name] for name in stream} == dict(stream)


def test_a_misspelt_option_is_refused(make_dataset):
    dataset = make_dataset(8, 1)
    with pytest.raises(
        TypeError, match=r"ShardLoader\(\) has no argument 'batchsize'; did you mean 'batch_size'"
    ):
        ShardLoader(dataset, batchsize=4)
    with pytest.raises(TypeError, match=r"ShardStream\(\): missing .* 'batch_size'"):
        ShardStream(dataset)
    with pytest.raises(TypeError, match=r"ShardStream.*'colour'"):
        ShardStream(dataset, 4, colour=1)
    with pytest.raises(ValueError, match="True or False"):
        ShardStream(dataset, 4, shuffle="false")


def test_a_stream_imports_nothing_heavy(make_dataset):
    code = """
import sys
from shardmill.loader import ShardStream
stream = ShardStream({sys.argv[1]: 1}, 4, isolate_documents=True)
next(iter(stream))
stream.load_state_dict(stream.state_dict())
print(sys.modules.keys() & {"torch", "apache_beam", "transformers", "tokenizers", "datasets", "pandas"})
"""
    assert subprocess.check_output([sys.executable, "-c", code, make_dataset(9, 1)], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seq_len": 5}, "must divide the dataset's max_seq_len, 24"),
        ({"seq_len": 48}, "must divide"),
        ({"seq_len": 0}, "seq_len must be"),
        ({"seq_len": 8}, "a multiple of 3"),
        ({"shift": "half"}, "shift must be"),
        ({"ignore_index": None}, "whole number"),
        ({"flatten": True}, "isolate_documents=True too"),
    ],
)
def test_impossible_options_are_refused(packed, options, cause):
    with pytest.raises(ConfigError, match=cause):
        ShardStream(packed("pad"), 4, **options)
