import json
import random

import pytest

from batches import flatten, global_steps, on_ranks
from shardmill.loader import ShardStream
from shardmill.schemas import ConfigError


@pytest.fixture(scope="module")
def sources(make_dataset):
    """Their rows are numbered from 1,000, 2,000 and 3,000."""
    return make_dataset(400, 8, 1000), make_dataset(300, 4, 2000), make_dataset(200, 2, 3000)


def counts(rows):
    return [sum(row // 1000 == number for row in rows) for number in (1, 2, 3)]


@pytest.mark.parametrize("seq_len", [16, 4])
def test_the_weights_change_at_the_tokens_of_all_ranks_and_no_row_repeats(sources, seq_len):
    a, b, c = sources
    schedule = {"3.2K": {a: 1, c: 3}, 1280: {b: 1}}  # After 10 and 4 steps of 20 rows of 16 tokens.
    loaders = on_ranks({a: 1, b: 0, c: 0}, 4, 5 * 16 // seq_len, weight_schedule=schedule, seq_len=seq_len)
    batches = global_steps(loaders, 15)
    assert list(map(counts, batches)) == [[20, 0, 0]] * 4 + [[0, 20, 0]] * 6 + [[5, 0, 15]] * 5
    assert len(set(flatten(batches))) == 300


def test_a_change_inside_a_step_begins_with_the_next_row(sources):
    a, b, _ = sources
    (batch,) = global_steps(on_ranks({a: 1, b: 0}, 2, 4, weight_schedule={16 * 2 + 1: {b: 1}}), 1)
    assert [row // 1000 for row in batch] == [1, 1, 1, 2, 2, 2, 2, 2]


def test_a_schedule_that_is_edited_changes_only_what_is_still_to_come(sources):
    a, b, c = sources
    data = {a: 1, b: 0, c: 0}
    first = on_ranks(data, 1, 4, weight_schedule={16 * 8: {b: 1}, 16 * 20: {a: 1}})
    before = global_steps(first, 3)
    second = on_ranks(data, 1, 4, first[0].state_dict(), weight_schedule={16 * 4: {b: 1}, 16 * 16: {c: 1}})
    batches = before + global_steps(second, 3)
    assert list(map(counts, batches)) == [[4, 0, 0]] * 2 + [[0, 4, 0]] * 2 + [[0, 0, 4]] * 2
    assert len(set(flatten(batches))) == 24


def test_a_source_that_is_removed_and_added_again_repeats_no_row(sources):
    a, b, _ = sources
    state, rows = None, []
    for data in ({a: 1, b: 1}, {a: 1}, {a: 1, b: 3}):
        loaders = on_ranks(data, 2, 4, state, allow_source_change=True)
        rows += flatten(global_steps(loaders, 10))
        state = loaders[0].state_dict()
    assert counts(rows) == [140, 100, 0]
    assert len(set(rows)) == 240


@pytest.mark.integration
def test_hundreds_of_changes_resume_exactly_although_the_state_holds_only_the_nearest(sources):
    rng = random.Random(0)
    schedule = {16 * row: {path: rng.random() for path in sources} for row in range(3, 900, 3)}
    data, state, found = dict.fromkeys(sources, 1), None, []
    for ranks in (2, 3, 1, 6, 2):
        loaders = on_ranks(data, ranks, 6 // ranks, state, weight_schedule=schedule)
        found += global_steps(loaders, 40)
        state = loaders[0].state_dict()
        assert len(state["weights"]) <= 129
    assert found == global_steps(on_ranks(data, 2, 3, weight_schedule=schedule), 200)


def state_bytes_after(changes, sources, lanes):
    rng, state, sizes = random.Random(0), None, []
    for _ in range(changes + 1):
        stream = ShardStream(
            {path: rng.random() for path in sources}, 8, rank=0, world_size=lanes // 2, lanes=lanes
        )
        if state:
            stream.load_state_dict(state)
        stream.skip(rng.randrange(1, 10_000))
        state = stream.state_dict()
        sizes.append(len(json.dumps(state)))
    return sizes


def test_the_state_stays_under_4_kb_a_source_for_20_changes_on_4096_lanes(sources):
    assert max(state_bytes_after(20, sources, 4096)) < 4000 * len(sources)


def test_the_state_stops_growing(sources):
    sizes = state_bytes_after(200, sources, 16)
    assert max(sizes) < 1.1 * sizes[70]


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ({"soon": {0: 1}}, "no number of tokens"),
        ({-1: {0: 1}}, "no number of tokens"),
        ({"1K": {0: 1}, 1000: {1: 1}}, "twice"),
        ({10: {2: 1}}, "not in data"),
        ({10: {0: 0}}, "not all 0"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(sources, schedule, cause):
    schedule = {
        at: {sources[number]: weight for number, weight in each.items()} for at, each in schedule.items()
    }
    with pytest.raises(ConfigError, match=cause):
        ShardStream(dict.fromkeys(sources[:2], 1), 4, weight_schedule=schedule)


def test_a_lone_dataset_takes_no_schedule(sources):
    with pytest.raises(ConfigError, match="is for a mixture"):
        ShardStream(sources[0], 4, weight_schedule={10: {sources[0]: 1}})
