import collections
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batches import flatten, global_steps, on_ranks, small_bundles, steps
from corpora import jsonl, write
from shardmill.loader import ShardLoader, ShardStream, trace_step
from shardmill.loader.order.schedule import Schedule
from shardmill.schemas import ConfigError, DatasetError, StateError


@pytest.fixture(scope="module")
def abc(make_dataset):
    """Three sources, whose rows are numbered from 1,000, 2,000 and 3,000."""
    return make_dataset(160, 8, 1000), make_dataset(83, 4, 2000), make_dataset(3, 1, 3000)


def of_source(rows, number):
    return [row for row in rows if row // 1000 == number]


@given(st.lists(st.floats(0, 100), min_size=1, max_size=20).filter(any), st.integers(0, 10**10))
def test_the_schedule_gives_each_row_one_source_and_stays_near_the_weights(weights, start):
    rows = np.arange(start, start + 300)
    counts = Schedule(weights).counts(rows)
    assert (counts.sum(axis=0) == rows).all()
    assert (np.diff(counts) >= 0).all()
    assert abs(counts - np.outer(np.array(weights) / sum(weights), rows)).max() < 1.7


def test_weights_hold_over_any_stretch_and_each_pass_is_whole_and_new(abc):
    loaders = on_ranks(dict(zip(abc, (0.6, 0.3, 0.1), strict=True)), 2, 5, lanes=4)
    batches = global_steps(loaders, 120)
    for number, weight in ((1, 0.6), (2, 0.3), (3, 0.1)):
        error = np.cumsum([0, *(len(of_source(batch, number)) - 10 * weight for batch in batches)])
        assert error.max() - error.min() <= 2 * 4
    rows = flatten(batches)
    assert set(collections.Counter(of_source(rows, 1)).values()) == {4, 5}
    assert set(collections.Counter(of_source(rows, 2)).values()) == {4, 5}
    assert of_source(rows, 1)[:100] != of_source(rows, 1)[160:260]
    assert loaders[0].passes() == pytest.approx({abc[0]: 720 / 160, abc[1]: 360 / 83, abc[2]: 40})


@pytest.mark.integration
@small_bundles
def test_each_step_of_256_ranks_has_its_share_of_a_small_source(abc):
    for batch in global_steps(on_ranks({abc[0]: 95, abc[1]: 5}, 256, 1, kind=ShardStream), 40):
        assert len(of_source(batch, 2)) in (12, 13)


@pytest.mark.integration
@small_bundles
@settings(max_examples=40)
@given(
    weights=st.lists(st.floats(0.01, 100), min_size=3, max_size=3),
    ranks=st.integers(1, 12),
    workers=st.integers(1, 4),
    batch_size=st.integers(1, 9),
    skipped=st.sampled_from([0, 10**7]),
)
def test_every_global_batch_is_within_4_rows_of_each_share(abc, weights, ranks, workers, batch_size, skipped):
    data = dict(zip(abc, weights, strict=True))
    loaders = on_ranks(data, ranks, batch_size, lanes=ranks * workers, kind=ShardStream)
    for loader in loaders:
        loader.skip(skipped)
    for batch in global_steps(loaders, 12):
        for number, weight in enumerate(weights, 1):
            assert abs(len(of_source(batch, number)) - len(batch) * weight / sum(weights)) <= 4


def test_a_validation_mixture_gives_every_row_of_each_source_once(make_dataset):
    data = {make_dataset(40, 2, 1000, val_size=11): 9, make_dataset(30, 1, 2000, val_size=6): 1}
    expected = sorted(flatten(flatten(steps(ShardLoader(path, 4, split="validation"))) for path in data))
    loaders = on_ranks(data, 3, 2, split="validation", num_workers=2)
    assert [len(loader) for loader in loaders] == [3, 3, 3]
    for _ in range(2):
        assert sorted(filter(None, flatten(flatten(map(steps, loaders))))) == expected
    assert len(expected) == 17


def test_each_rank_reads_its_own_files_and_the_dicts_order_does_not_matter(abc):
    files = [
        {row % 1000 // 20 for row in of_source(flatten(steps(itertools.islice(loader, 20))), 1)}
        for loader in on_ranks({abc[0]: 1, abc[1]: 1}, 4, 4)
    ]
    assert sorted(flatten(files)) == list(range(8))
    one, other = (dict.fromkeys(paths, 1) for paths in (abc, abc[::-1]))
    assert global_steps(on_ranks(one, 1, 4), 9) == global_steps(on_ranks(other, 1, 4), 9)


@small_bundles
@settings(max_examples=40)
@given(
    starts_alone=st.booleans(),
    legs=st.lists(
        st.tuples(
            st.integers(1, 3), st.integers(1, 5), st.integers(0, 6), st.integers(0, 3), st.integers(1, 3)
        ),
        max_size=4,
    ),
)
def test_after_any_change_of_weights_each_lane_goes_on_from_each_sources_next_row(abc, starts_alone, legs):
    a, b, _ = abc
    loaders = on_ranks(b if starts_alone else {a: 1, b: 1}, 2, 3, lanes=4, drop_last=False)
    rows = flatten(global_steps(loaders, 5))
    for ranks, batch_size, count, *weights in legs:
        loaders = on_ranks(
            dict(zip((a, b), weights, strict=True)), ranks, batch_size, loaders[0].state_dict(), True
        )
        rows += flatten(global_steps(loaders, count))
    assert len(json.dumps(loaders[0].state_dict())) < 2000

    def lanes_of(rows):
        return [[row for at, row in enumerate(rows) if at // 3 % 4 == lane] for lane in range(4)]

    for number, path in ((1, a), (2, b)):
        alone = lanes_of(flatten(global_steps(on_ranks({path: 1}, 1, 3, lanes=4), 160)))
        for mixed, expected in zip(lanes_of(rows), alone, strict=True):
            assert of_source(mixed, number) == expected[: len(of_source(mixed, number))]


@pytest.mark.parametrize("count", [27, 28, 35, 83])
def test_a_lone_dataset_joins_a_mixture_in_any_epoch_without_a_repeat(abc, count):
    loaders = on_ranks(abc[1], 1, 3, lanes=4, drop_last=False)
    rows = flatten(global_steps(loaders, count))
    rows += flatten(global_steps(on_ranks({abc[1]: 1}, 1, 4, loaders[0].state_dict()), 30))
    seen = collections.Counter(rows)
    assert len(seen) == 83
    assert max(seen.values()) - min(seen.values()) <= 1


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.integration)])
def test_new_weights_and_an_added_source_repeat_no_row(abc, context):
    options = {"num_workers": 2, "multiprocessing_context": context}
    first = on_ranks({abc[0]: 1, abc[1]: 1}, 1, 4, **options)
    before, state = flatten(global_steps(first, 7)), first[0].state_dict()
    data = dict(zip(abc, (2, 1, 1), strict=True))
    with pytest.raises(StateError, match=r"is not in it.*allow_source_change=True"):
        on_ranks(data, 1, 4, state)
    after = flatten(global_steps(on_ranks(data, 1, 8, state, True, **options), 10))
    assert len(of_source(after, 1)) == pytest.approx(40, abs=4)
    old_sources = [row for row in before + after if row < 3000]
    assert len(old_sources) == len(set(old_sources))


def test_removing_or_swapping_a_source_must_be_meant(abc):
    state = ShardLoader({abc[0]: 1, abc[1]: 1}, 4).state_dict()
    for data, cause in (({abc[0]: 1}, "of 83 rows is missing"), ({abc[0]: 1, abc[2]: 1}, "another corpus")):
        with pytest.raises(StateError, match=cause):
            on_ranks(data, 1, 4, state)
        assert global_steps(on_ranks(data, 1, 4, state, True), 1)
    with pytest.raises(StateError, match=r"\{path: 1\}"):
        on_ranks(abc[0], 1, 4, state, True)


def test_a_mixture_has_no_len_and_refuses_what_cannot_be_mixed(abc, stages, tmp_path, out):
    with pytest.raises(TypeError, match="has no len"):
        len(ShardLoader({abc[0]: 1}, 4))
    stages.run(write(tmp_path / "a.jsonl", jsonl(["a"])), out)
    for data, cause in [
        ({abc[0]: 1, out: 1}, "max_seq_len differs"),
        ({abc[0]: 1, f"{abc[0]}/": 1}, "the same dataset"),
        *(({abc[0]: weight}, "weights must be") for weight in (0, -1, float("nan"), "1")),
        ({}, "data must be"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            ShardLoader(data, 4)


def test_a_validation_mixture_passes_over_a_source_that_holds_nothing_out(abc, make_dataset):
    held_out = make_dataset(30, 2, 5000, val_size=7)
    data = {abc[0]: 5, held_out: 1, abc[1]: 1}
    (batch,) = ShardLoader(data, 8, split="validation", with_ids=True)
    (alone,) = ShardLoader(held_out, 8, split="validation")
    assert (batch["input_ids"].tolist(), batch["source_ids"].tolist()) == (
        alone["input_ids"].tolist(),
        [1] * 7,
    )
    assert {row.source_id for row in trace_step(data, 0, batch_size=8, split="validation").rows} == {1}
    with pytest.raises(DatasetError, match="has no split 'validation'"):
        ShardLoader({abc[0]: 1, abc[1]: 1}, 8, split="validation")
