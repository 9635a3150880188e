import functools
import itertools
import json
import re
import shutil

import pytest
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from batches import MASKED, flatten, global_steps, on_ranks, small_bundles, steps
from corpora import ROOT, jsonl, write
from shardmill.loader import ShardLoader, ShardStream
from shardmill.schemas import StateError

FIXTURES = ROOT / "tests/fixtures/v1"


@pytest.fixture(scope="module")
def datasets(make_dataset):
    return functools.cache(make_dataset)


@pytest.fixture
def dataset(datasets):
    return datasets(103, 7)


def real(batches):
    return [[row for row in batch if row is not MASKED] for batch in batches]


LEGS = st.lists(
    st.fixed_dictionaries(
        {
            "ranks": st.sampled_from([1, 2, 3, 4, 6]),
            "count": st.integers(0, 12),
            "endless": st.booleans(),
            "seq_len": st.sampled_from([16, 8, 2]),
            "kind": st.sampled_from([ShardLoader, ShardStream]),
        }
    ),
    min_size=2,
    max_size=5,
)


def resumed_in_legs(data, state, legs, global_rows, **options):
    """The global batches of a run that is stopped after each leg, and goes on with other hardware."""
    found = []
    for leg in legs:
        batch_size = global_rows // leg["ranks"] * 16 // leg["seq_len"]
        own = {name: leg[name] for name in ("endless", "seq_len", "kind")}
        loaders = on_ranks(data, leg["ranks"], batch_size, state, **own, **options)
        found += global_steps(loaders, leg["count"])
        (state,) = map(json.loads, {json.dumps(loader.state_dict()) for loader in loaders})
    return found


@pytest.mark.integration
@small_bundles
@settings(max_examples=40)
@given(
    layout=st.sampled_from([(40, 1), (61, 4), (103, 7), (64, 16)]),
    lanes=st.integers(1, 3),
    drop_last=st.booleans(),
    schedule=st.none()
    | st.dictionaries(st.integers(0, 4000), st.tuples(st.integers(0, 5), st.integers(1, 5))),
    legs=LEGS,
)
def test_any_chain_of_resumes_equals_the_uninterrupted_run(
    datasets, layout, lanes, drop_last, schedule, legs
):
    data, options = datasets(*layout), {"buffer_size": 7, "drop_last": drop_last}
    if schedule is not None:
        data = {data: 3, datasets(9, 2, 1000): 1}
        options["weight_schedule"] = {at: dict(zip(data, pair, strict=True)) for at, pair in schedule.items()}
    first_ranks = legs[0]["ranks"]
    whole = on_ranks(data, first_ranks, 12 // first_ranks, lanes=lanes, **options)
    found = resumed_in_legs(data, whole[0].state_dict(), legs, 12, **options)
    assert real(found) == real(global_steps(whole, len(found)))


def stored_cases(version):
    """States that a release saved, each with the batches of 4 rows that it gave next."""
    files = sorted(FIXTURES.parent.glob(f"v{version}/*states.json"))
    return [case for file in files for case in json.loads(file.read_bytes())]


def data_of(case):
    def by_path(weights):
        return {FIXTURES / name: weight for name, weight in weights.items()}

    schedule = {tokens: by_path(weights) for tokens, weights in case.get("weight_schedule", {}).items()}
    return by_path(case["weights"]) or FIXTURES / "a", schedule


@pytest.mark.integration
@small_bundles
@settings(max_examples=40)
@given(case=st.sampled_from(stored_cases(1) + stored_cases(2)), legs=LEGS)
def test_any_chain_of_resumes_from_a_stored_state_gives_what_its_release_gave(case, legs):
    legs = [leg | {"ranks": 2 ** (leg["ranks"] % 3), "count": leg["count"] // 2} for leg in legs]
    data, schedule = data_of(case)
    found = resumed_in_legs(data, case["state"], legs, 4, weight_schedule=schedule)
    assert found[: len(case["next"])] == case["next"][: len(found)]


def test_another_global_batch_keeps_the_order_of_rows(dataset):
    whole = flatten(global_steps(on_ranks(dataset, 2, 4), 12))
    loaders = on_ranks(dataset, 2, 4)
    before = flatten(global_steps(loaders, 3))
    after = flatten(steps(on_ranks(dataset, 1, 5, loaders[0].state_dict())[0]))
    assert before + after == whole[:94]


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.integration)])
def test_the_state_counts_what_was_received_and_not_what_was_fetched_ahead(dataset, context):
    options = {"multiprocessing_context": context, "prefetch_factor": 4, "endless": True}
    first = ShardLoader(dataset, 4, num_workers=2, **options)
    before = steps(itertools.islice(first, 5))
    (second,) = on_ranks(dataset, 1, 4, first.state_dict(), num_workers=1, **options)
    assert before + steps(itertools.islice(second, 30)) == global_steps(on_ranks(dataset, 1, 4, lanes=2), 35)


def test_a_checkpoint_on_an_epochs_last_batch_replays_nothing(dataset):
    loader = ShardLoader(dataset, 4)
    states = [loader.state_dict() for _ in loader]
    after_the_loop, second_epoch = loader.state_dict(), steps(loader)
    (resumed,) = on_ranks(dataset, 1, 4, states[-1])
    resumed.set_epoch(0)
    assert steps(resumed) == []
    assert steps(resumed) == second_epoch == steps(on_ranks(dataset, 1, 4, after_the_loop)[0])


@pytest.mark.parametrize("count", [0, 3, 23, 24, 48, 49, 100])
def test_skipping_steps_is_like_taking_them(dataset, count):
    skipped, taken = on_ranks(dataset, 1, 4) + on_ranks(dataset, 1, 4)
    global_steps([skipped, taken], 2)
    skipped.skip(count)
    assert global_steps([skipped], 30) == global_steps([taken], count + 30)[count:]


def test_skipping_inside_the_loop_and_far_ahead_works(dataset):
    loader, expected = ShardLoader(dataset, 4, endless=True), global_steps(on_ranks(dataset, 1, 4), 31)
    batches = iter(loader)
    next(batches)
    loader.skip(29)
    assert steps([next(batches)]) == expected[30:]
    loader.skip(25 * 10**9)
    next(batches)
    assert loader.epoch == 10**9 + 1


def test_a_skip_past_the_epochs_end_ends_the_loop_and_repeats_nothing(dataset):
    loader, expected, found = ShardLoader(dataset, 4), global_steps(on_ranks(dataset, 1, 4), 50), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in loader:
            found += steps([batch])
            if len(found) == 23:
                loader.skip(4)
    assert found == expected[:23] + expected[27:]


def test_other_splits_start_over_and_deliver_every_row(make_dataset):
    loader = ShardLoader(make_dataset(40, 2, first=1, val_size=11), 4, split="validation")
    first = next(iter(loader))
    assert steps(loader) == steps(loader)
    assert steps([first]) == steps(loader)[:1]
    loader.load_state_dict(loader.state_dict())
    assert len(set(flatten(steps(loader)))) == 11


def test_the_same_dataset_elsewhere_is_fine_and_other_data_says_what_differs(
    dataset, datasets, stages, tmp_path
):
    state = ShardLoader(dataset, 4).state_dict()
    assert len(json.dumps(state)) < 2000
    on_ranks(shutil.copytree(dataset, tmp_path / "moved"), 1, 4, state)

    stages.run(write(tmp_path / "a.jsonl", jsonl(["x" * 500])), tmp_path / "longer")
    other_tokenizer = json.loads(json.dumps(state))
    other_tokenizer["sources"][0][2:4] = ["0", "gpt2"]
    for data, saved, cause in [
        (datasets(61, 4), state, "is another corpus, with 61 rows"),
        (datasets(103, 4), state, "a build with other settings"),
        (tmp_path / "longer", state, "max_seq_len differs: 16 and 64"),
        (dataset, other_tokenizer, "the tokenizers differ: gpt2 and bytes"),
        (dataset, state | {"version": 4}, "upgrade"),
        (dataset, state | {"position": 104}, "past the 103 rows"),
        (dataset, {"epoch": 1}, "not a state"),
    ]:
        with pytest.raises(StateError, match=cause):
            on_ranks(data, 1, 4, saved)


def test_the_order_is_pinned(datasets):
    """Stored checkpoints depend on these very numbers."""
    single = on_ranks(datasets(23, 4), 2, 2, buffer_size=5, seed=7)
    mixed = on_ranks({FIXTURES / "a": 2, FIXTURES / "b": 1}, 2, 3)
    assert " ".join(map(str, flatten(global_steps(single, 7)))) == (
        "6 5 0 2 15 9 3 4 7 8 10 1 16 -1 12 21 18 19 13 14 1 0 15 10 3 5 16 17"
    )
    assert " ".join(map(str, flatten(global_steps(mixed, 3)))) == (
        "1000 2006 1003 1024 2002 1002 1005 2001 1022 1004 2003 1007 1006 2005 1020 1021 2004 1018"
    )


@pytest.mark.parametrize("version", [1, 2])
def test_stored_states_go_on_where_they_were(version):
    assert {case["state"]["version"] for case in stored_cases(version)} == {version}
    for case in stored_cases(version):
        data, schedule = data_of(case)
        loaders = on_ranks(data, 1, 4, case["state"], weight_schedule=schedule)
        assert global_steps(loaders, len(case["next"])) == case["next"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_with_a_version_1_state_loads(tmp_path):
    """It asks the checkpoint for each key of the new loader's state."""
    for number, case in enumerate(stored_cases(1)):
        dcp.save({"loader": case["state"]}, checkpoint_id=tmp_path / str(number))
        loader = ShardLoader(data_of(case)[0], 4)
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / str(number))
        assert global_steps([loader], len(case["next"])) == case["next"]


def test_a_rebuilt_dataset_is_said_to_start_over_and_a_mixture_is_advised(dataset, datasets, caplog):
    state, advice = ShardLoader(dataset, 4).state_dict(), "starts over.*trained on again.*mix the two"
    with pytest.raises(StateError, match=advice):
        on_ranks(datasets(61, 4), 1, 4, state)
    on_ranks(datasets(61, 4), 1, 4, state, allow_source_change=True)
    assert re.search(advice, caplog.text)


@pytest.mark.parametrize(("packing", "kept"), [("best-fit", 77), ("pad", 54)])
def test_stored_version_1_packings_give_all_their_tokens(packing, kept):
    batches = ShardLoader(FIXTURES / packing, 2, drop_last=False)
    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == kept
