"""Finite mixtures in the loaders: counts, limits and resuming, against counting the rows that arrive."""

import collections
import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from batches import MASKED, flatten, global_steps, on_ranks, small_bundles, steps
from corpora import ROOT
from shardmill.loader import ShardDataset, ShardLoader, ShardStream, plan_recipe, trace_step
from shardmill.schemas import ConfigError, StateError

ROWS = (41, 9, 120)


@pytest.fixture(scope="module")
def abc(make_dataset):
    """The rows of the three are numbered from 1000, 2000 and 3000."""
    return [
        make_dataset(rows, shards, 1000 * at)
        for at, rows, shards in zip((1, 2, 3), ROWS, (4, 1, 8), strict=True)
    ]


def ranks_of(data, ranks, batch_size, state=None, **options):
    return on_ranks(data, ranks, batch_size, state, kind=ShardStream, **options)


def one_iteration(loaders):
    by_step = zip(*map(steps, loaders), strict=True)
    return [row for step in by_step for row in flatten(step) if row is not MASKED]


def assert_even(delivered, expected):
    """Each source has so many rows, and none of its rows came twice more than another."""
    seen = collections.Counter(delivered)
    by_source = [[seen[1000 * at + row] for row in range(rows)] for at, rows in enumerate(ROWS, 1)]
    assert list(map(sum, by_source)) == list(expected)
    assert all(max(counts) - min(counts) <= 1 for counts in by_source)


def rows_for(repeats):
    return [round(times * rows) for times, rows in zip(repeats, ROWS, strict=True)]


REPEATS = st.tuples(st.sampled_from([0.3, 1, 2.5]), *[st.sampled_from([0, 0.3, 1, 3])] * 2)
HARDWARE = st.tuples(st.integers(1, 5), st.integers(1, 4))


@small_bundles
@settings(max_examples=15)
@given(
    repeats=REPEATS,
    first=HARDWARE,
    legs=st.lists(st.tuples(HARDWARE, st.integers(0, 25)), min_size=1, max_size=4),
)
def test_any_chain_of_resumes_is_one_run_with_exact_counts(abc, repeats, first, legs):
    options = {"repeats": dict(zip(abc, repeats, strict=True)), "drop_last": False, "buffer_size": 7}
    whole = ranks_of(abc, *first, **options)
    state, expected, found = whole[0].state_dict(), [], []
    assert len(whole[0]) == -(-sum(rows_for(repeats)) // (first[0] * first[1]))
    for hardware, count in legs:
        loaders = ranks_of(abc[::-1], *hardware, state, **options)
        found += [row for row in flatten(global_steps(loaders, count)) if row is not MASKED]
        (state,) = map(json.loads, {json.dumps(loader.state_dict()) for loader in loaders})
    assert [round(loaders[0].passes()[path] * rows) for path, rows in zip(abc, ROWS, strict=True)] == [
        sum(row // 1000 == at for row in found) for at in (1, 2, 3)
    ]
    for epochs in range(1, len(found) // sum(rows_for(repeats)) + 2):
        expected += one_iteration(whole)
        assert_even(expected, [epochs * rows for rows in rows_for(repeats)])
    assert found == expected[: len(found)]


@small_bundles
@settings(max_examples=15)
@given(epochs=st.lists(st.tuples(REPEATS, HARDWARE, st.booleans()), min_size=2, max_size=4))
def test_repeats_that_change_between_epochs_go_on_from_each_sources_next_row(abc, epochs):
    state, delivered, expected = None, [], [0, 0, 0]
    for number, (repeats, hardware, saves_in_loop) in enumerate(epochs):
        loaders = ranks_of(
            abc, *hardware, state, repeats=dict(zip(abc, repeats, strict=True)), drop_last=False
        )
        rows = flatten(global_steps(loaders, len(loaders[0])))
        delivered += [row for row in rows if row is not MASKED]
        expected = list(map(sum, zip(expected, rows_for(repeats), strict=True)))
        assert_even(delivered, expected)
        if not saves_in_loop:
            loaders[0].set_epoch(number + 1)
        state = loaders[0].state_dict()


def test_a_change_inside_an_epoch_is_refused_and_weights_take_over_at_any_step(abc, make_dataset):
    loaders = ranks_of(abc, 2, 3, repeats={abc[1]: 3})
    before, state = flatten(global_steps(loaders, 10)), loaders[0].state_dict()
    with pytest.raises(StateError, match=r"21 step\(s\) left in epoch 0.*\{path: weight"):
        ranks_of(abc, 2, 3, state, repeats={abc[1]: 2})
    new = make_dataset(20, 2, 4000)
    with pytest.raises(StateError, match="only between epochs"):
        on_ranks([*abc, new], 2, 3, state, True, repeats={abc[1]: 3})

    weighted = on_ranks({abc[0]: 1, abc[1]: 1, abc[2]: 1, new: 1}, 1, 6, state, True)
    rows = before + flatten(global_steps(weighted, 100))
    for at, count in enumerate([*ROWS, 20], 1):
        seen = collections.Counter([row for row in rows if row // 1000 == at][: count + 4])
        assert len(seen) == count  # Lanes end a pass within a few rows of each other.


def test_a_lone_dataset_is_joined_by_another_after_its_epoch_and_a_removed_one_keeps_its_place(abc):
    lone = ShardStream(abc[0], 4, drop_last=False)
    rows, state = flatten(steps(lone)), lone.state_dict()
    assert state["version"] == 1
    assert ShardStream([abc[0]], 4, repeats=1).state_dict() == ShardStream(abc[0], 4).state_dict()
    for data in ([abc[0], abc[2]], [abc[0]], [abc[2], abc[0]]):
        with pytest.raises(StateError, match="allow_source_change"):
            on_ranks(data, 1, 4, state, repeats=0.5)
        (loader,) = on_ranks(data, 1, 4, state, True, repeats=0.5, drop_last=False)
        rows, state = rows + flatten(steps(loader)), loader.state_dict()
    assert_even(rows, [41 + 3 * 20, 0, 120])
    with pytest.raises(StateError, match="the repeats changed with epoch 3"):
        loader.set_epoch(1), next(iter(loader))


@pytest.mark.parametrize("old", [[0], [0, 2]])
@pytest.mark.parametrize("lanes", [1, 10])
def test_going_on_with_only_new_data_keeps_the_count_of_tokens_and_the_old_places(abc, old, lanes):
    """The new source has fewer rows than there are lanes."""
    paths, exact = [abc[at] for at in old], {"drop_last": False}
    halves = {"repeats": 0.5} if len(old) > 1 else {}
    first = ShardStream(paths, 4, lanes=lanes, **halves, **exact)
    rows, state = flatten(steps(first)), first.state_dict()
    (second,) = on_ranks(abc[1], 1, 4, state, True, max_tokens=16 * (len(rows) + 18), **exact)
    rows, state = rows + flatten(steps(second)), second.state_dict()
    assert_even(rows, [20, 18, 60] if halves else [41, 18, 0])
    (third,) = on_ranks(paths, 1, 4, state, True, **halves, **exact)
    rows += flatten(flatten(steps(third)) for _ in range(2))  # The first is the end of the state's epoch.
    assert_even(rows, [40, 18, 120] if halves else [82, 18, 0])


def test_only_new_data_is_refused_where_the_run_so_far_would_be_forgotten(abc):
    for data, options, cause in (
        ([abc[0], abc[2]], {}, "only between epochs"),
        (abc[0], {"max_tokens": "1M"}, "only between epochs"),
        ({abc[0]: 1}, {}, "give weights"),
    ):
        first = ShardStream(data, 4)
        first.skip(3)
        with pytest.raises(StateError, match=cause):
            on_ranks(abc[1], 1, 4, first.state_dict(), True, **options)


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize(
    ("count", "limit"), [(1, {"max_tokens": "1M"}), (2, {"max_tokens": "1M"}), (2, {"endless": True})]
)
def test_a_change_to_weights_keeps_the_count_of_tokens(abc, count, limit, drop_last):
    """Each epoch leaves over most of a batch."""
    first = ShardStream(abc[:count], 13, drop_last=drop_last, **limit)
    had = sum(row is not MASKED for row in flatten(steps(itertools.islice(first, 25))))
    weights, state = dict.fromkeys(abc[:count], 1), first.state_dict()
    rest = one_iteration(ranks_of(weights, 1, 13, state, max_tokens=16 * 13 * 40))
    assert len(rest) == (13 * 40 - had) // 13 * 13
    planned = plan_recipe(weights, state, max_tokens=16 * 13 * 40).sources
    assert sum(each.tokens for each in planned) == pytest.approx(16 * 13 * 40, abs=1)


def test_a_mixture_that_gets_max_tokens_late_and_on_other_hardware_ends_there(abc):
    first = ShardStream(abc[:2], 13, endless=True)
    had = flatten(steps(itertools.islice(first, 25)))
    rest = one_iteration(ranks_of(abc[:2], 2, 1, first.state_dict(), max_tokens=16 * 500, drop_last=False))
    assert len(had) + len(rest) == 500


def test_drop_last_drops_less_than_a_step_whatever_the_workers(abc):
    loaders = on_ranks(abc, 2, 4, num_workers=2)
    rows = one_iteration(loaders)
    assert len(loaders[0]) == 170 // 8
    assert len(rows) == len(set(rows)) == 168
    assert rows == one_iteration(ranks_of(abc, 2, 4, lanes=4))


def test_a_dataset_of_rows_takes_a_list_too(abc):
    datasets = (ShardDataset(abc, rank=rank, world_size=2) for rank in range(2))
    assert_even(flatten(flatten(steps(DataLoader(each, 5, num_workers=2))) for each in datasets), ROWS)


def test_validation_has_every_row_once_and_keeps_the_source_ids(abc, make_dataset):
    held_out = make_dataset(30, 2, 5000, val_size=7)
    options = {"repeats": {held_out: 0, abc[0]: 3}, "max_tokens": "1M", "with_ids": True}
    loader = ShardStream([abc[0], held_out], 8, split="validation", **options)
    (batch,) = loader
    assert loader.source_names == [str(abc[0]), str(held_out)]
    assert (batch["source_ids"].tolist(), batch["row_ids"].tolist()) == ([1] * 7, list(range(7)))
    with pytest.raises(ConfigError, match="is read whole"):
        ShardStream(held_out, 8, split="validation", max_tokens=32)


@small_bundles
@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("kind", ["lone", "finite", "weighted"])
def test_max_tokens_cuts_the_endless_run_and_survives_a_resume(abc, kind, drop_last):
    data = {"lone": abc[0], "finite": abc, "weighted": dict.fromkeys(abc, 1)}[kind]
    options = {"drop_last": drop_last, "lanes": 2}
    endless = [row for row in flatten(global_steps(ranks_of(data, 2, 3, endless=True, **options), 90)) if row]
    options["max_tokens"] = 16 * 400 + 5
    loaders = ranks_of(data, 2, 3, **options)
    assert not loaders[0].endless
    assert len(loaders[0]) == len(steps(ranks_of(data, 2, 3, **options)[0]))
    before = [row for row in flatten(global_steps(loaders, 37)) if row]
    loaders = ranks_of(data, 3, 2, loaders[0].state_dict(), **options)
    assert before + one_iteration(loaders) == endless[: 396 if drop_last else 400]
    assert steps(loaders[0]) == []

    longer = ranks_of(data, 1, 6, loaders[0].state_dict(), **options | {"max_tokens": "1M"})
    assert flatten(global_steps(longer, 5))[:9] == endless[396 if drop_last else 400 :][:9]


@pytest.mark.parametrize("seed", range(40))
def test_max_tokens_counts_the_rows_that_came_whatever_each_epoch_dropped(abc, seed):
    rng, most, state, count = random.Random(seed), 700, None, 0
    data, repeats = rng.choice([(abc[0], None), (abc, None), (abc, 0.5)])
    for most_steps in (rng.randrange(30), rng.randrange(30), None, None, None):
        world_size, batch_size = rng.randint(1, 4), rng.randint(1, 4)
        loader = ranks_of(data, world_size, batch_size, state, repeats=repeats, max_tokens=16 * most)[0]
        fitting = (most - count) // (world_size * batch_size)
        assert (loader.steps_left(1), len(loader)) == (fitting, most // (world_size * batch_size))
        taken = sum(1 for _ in itertools.islice(loader, most_steps))
        assert taken == (fitting if most_steps is None else min(fitting, most_steps))
        state, count = json.loads(json.dumps(loader.state_dict())), count + taken * world_size * batch_size
        assert state.keys() == ShardStream(abc[0], 1).state_dict().keys()


def test_no_loop_over_epochs_hangs_after_max_tokens(abc):
    loader, count = ShardStream(abc, 10, max_tokens=16 * 50), 0
    while loader.epoch < 3:
        count += len(steps(loader))
    assert count == 5
    with pytest.raises(RuntimeError, match="reached max_tokens"):
        next(itertools.chain.from_iterable(itertools.repeat(loader)))
    with pytest.raises(ConfigError, match="max_tokens allows 9 rows"):
        ShardStream(abc, 10, max_tokens=16 * 9)


def test_max_repeats_refuses_a_run_that_would_exceed_it(abc):
    weights = dict.fromkeys(abc, 1)
    ShardStream(weights, 4, max_tokens=16 * 108, max_repeats=4)
    ShardStream(abc, 4, repeats={abc[0]: 2.5}, max_repeats=2.5)
    for data, options, cause in [
        (weights, {"max_tokens": 16 * 120}, rf"1 source: {abc[1]} \(4.44\)"),
        (weights, {"max_tokens": 16 * 108, "weight_schedule": {16 * 100: {abc[1]: 1}}}, r"\(4.59\)"),
        (weights, {}, "never ends.*max_tokens"),
        (abc, {"repeats": {abc[0]: 5}}, rf"an epoch .* {abc[0]} \(5\)"),
        (abc, {"repeats": {abc[0]: 3}, "max_tokens": 16 * 504}, r"the run, .*\(6\)"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            ShardStream(data, 4, max_repeats=4, **options)


def test_making_up_for_dropped_rows_takes_no_row_past_max_repeats(abc):
    loaders = ranks_of(abc[:2], 2, 16, max_tokens=16 * 200, max_repeats=4)
    assert max(collections.Counter(one_iteration(loaders)).values()) == 4
    assert len(loaders[0]) == 4


def test_trace_has_no_step_that_max_repeats_takes_from_the_run(abc):
    options = {"max_tokens": 16 * 200, "max_repeats": 4, "batch_size": 16, "world_size": 2}
    assert len(trace_step(abc[:2], 3, **options).rows) == 32
    with pytest.raises(ConfigError, match="after 4 in all"):
        trace_step(abc[:2], 4, **options)


def test_max_repeats_counts_what_a_resumed_run_has_had_already(abc):
    options = {"max_tokens": 16 * 100, "max_repeats": 4}
    first = ShardStream({abc[1]: 9, abc[2]: 1}, 4)
    first.skip(9)
    ranks_of({abc[1]: 0, abc[2]: 1}, 1, 4, first.state_dict(), **options)
    with pytest.raises(ConfigError, match="max_repeats is 4"):
        ranks_of({abc[1]: 1, abc[2]: 4}, 1, 4, first.state_dict(), **options)


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 16 * 301, "drop_last": False}])
def test_trace_names_the_rows_of_each_step_with_or_without_a_state(abc, limit):
    options = {"repeats": {abc[1]: 3, abc[2]: 0.3}, **limit}
    loaders = ranks_of(abc, 2, 3, with_ids=True, **options)
    count = len(loaders[0]) if limit else 40
    by_rank = (itertools.islice(itertools.chain(each, each, each), count) for each in loaders)
    delivered = [
        [
            pair
            for batch in step
            for pair in zip(batch["source_ids"], batch["row_ids"], strict=True)
            if pair[0] >= 0
        ]
        for step in zip(*by_rank, strict=True)
    ]
    for step in (0, 16, 17, count - 1):
        fresh = trace_step(abc, step, batch_size=3, world_size=2, **options)
        back = trace_step(abc, step - count, state=loaders[0].state_dict(), world_size=2, **options)
        assert [row[2:] for row in fresh.rows] == [row[2:] for row in back.rows] == delivered[step]


@pytest.mark.parametrize("case", json.loads((ROOT / "tests/fixtures/v3/states.json").read_bytes()))
def test_a_stored_state_of_version_3_goes_on_as_it_did(case):
    repeats = {ROOT / "tests/fixtures/v1" / name: times for name, times in case["repeats"].items()}
    assert case["state"]["version"] == 3
    loaders = on_ranks(list(repeats), 2, 2, case["state"], kind=ShardLoader, repeats=repeats)
    assert global_steps(loaders, len(case["next"])) == case["next"]


def test_a_stored_state_with_a_count_for_max_tokens_ends_where_it_did():
    case = json.loads((ROOT / "tests/fixtures/v3/counted_state.json").read_bytes())
    loaders = ranks_of(ROOT / "tests/fixtures/v1/a", 1, 2, case["state"], max_tokens=case["max_tokens"])
    assert one_iteration(loaders) == case["rest"]
