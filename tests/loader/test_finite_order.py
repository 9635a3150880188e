"""The finite order as arithmetic, at sizes that no test could build."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.loader.order.finite import FiniteMixture
from shardmill.loader.order.row_keys import source_and_row
from shardmill.loader.order.state import Identity, State


def order_of(rows, repeats, lanes, run=1, shards=4, buffer_size=16_384):
    layouts = [(each, min(each, shards), each // min(each, shards)) for each in rows]
    state = State(
        **{"version": 3, "split": "train", "shuffle": True, "seed": 0, "epoch": 0, "position": 0},
        buffer_size=buffer_size,
        lanes=lanes,
        run=run,
        sources=[Identity(f"{at:04}", "", "", "", 16, *layout) for at, layout in enumerate(layouts)],
        weights=[(0, [round(times * each) for times, each in zip(repeats, rows, strict=True)], False)],
        offsets=[[] for _ in rows],
    )
    return FiniteMixture(state, list(range(len(rows))))


def epoch_of(order, epoch=0):
    return source_and_row(order.rows_at(epoch, np.arange(order.rows)))


SOURCES = st.lists(
    st.tuples(st.integers(1, 400), st.sampled_from([0, 0.1, 0.3, 0.5, 1, 1.5, 2, 3, 7])), max_size=7
).map(lambda others: [(37, 1.3), *others])


@settings(max_examples=60)
@given(sources=SOURCES, lanes=st.sampled_from([1, 2, 3, 8, 64, 500]), run=st.integers(1, 5), data=st.data())
def test_each_epoch_has_the_exact_counts_and_rows_stay_within_one_of_each_other(sources, lanes, run, data):
    rows, repeats = zip(*sources, strict=True)
    order, seen = order_of(rows, repeats, lanes, run, buffer_size=11), [np.zeros(each, int) for each in rows]
    for epoch in range(3):
        source, row = epoch_of(order, epoch)
        position = data.draw(st.integers(0, order.rows))
        so_far = np.bincount(source[:position], minlength=len(rows)) + [each.sum() for each in seen]
        assert order.taken(epoch, position).sum(axis=1).tolist() == so_far.tolist()
        for at, counts in enumerate(seen):
            assert np.count_nonzero(source == at) == round(repeats[at] * rows[at])
            np.add.at(counts, row[source == at], 1)
            assert np.ptp(counts) <= 1


@settings(max_examples=40)
@given(sources=SOURCES, lanes=st.sampled_from([1, 3, 64]), run=st.integers(1, 5), data=st.data())
def test_a_row_does_not_depend_on_which_others_are_asked_for(sources, lanes, run, data):
    order = order_of(*zip(*sources, strict=True), lanes, run)
    positions = np.array(data.draw(st.lists(st.integers(0, order.rows - 1), max_size=9)), np.int64)
    assert (order.rows_at(1, positions) == order.rows_at(1, np.arange(order.rows))[positions]).all()


@pytest.mark.parametrize(("lanes", "run"), [(1, 4), (64, 1), (64, 3), (4096, 1)])
def test_a_source_with_fewer_rows_than_lanes_finishes_each_pass_before_the_next(lanes, run):
    source, row = epoch_of(order_of([40, 3, 200_000], [3, 20, 1], lanes, run))
    for at, rows in ((0, 40), (1, 3)):
        assert (np.sort(row[source == at].reshape(-1, rows)) == np.arange(rows)).all()


@pytest.mark.parametrize("lanes", [8, 512])
def test_a_repeat_comes_about_a_pass_after_the_first_visit(lanes):
    source, row = epoch_of(order_of([20_000, 50_000], [3, 1], lanes))
    visits = np.flatnonzero(source == 0)[np.argsort(row[source == 0], kind="stable")].reshape(-1, 3)
    gaps = np.diff(visits) / (len(source) / 3)
    assert np.median(gaps) == pytest.approx(1, abs=0.05)
    assert np.mean(gaps < 0.1) < 0.01  # A shuffle of all the repeated rows gives 0.1.


_DRAWS = np.random.default_rng(0)
RECIPES = {
    "two to one": ([600_000, 300_000], [1, 1]),
    "equal": ([200_000] * 4, [1] * 4),
    "small": ([40, 300, 3000, 500_000], [3, 1, 2, 1.5]),
    "300": ((10 ** _DRAWS.uniform(0.5, 4, 300)).astype(int).tolist(), _DRAWS.choice([0.3, 1, 2, 3], 300)),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("ranks", "batch_size", "workers"), [(2, 1, 2), (64, 1, 1), (192, 3, 2), (4096, 1, 2)]
)
def test_global_batches_are_mixed_as_well_as_by_a_perfect_shuffle(recipe, ranks, batch_size, workers):
    order, size = order_of(*RECIPES[recipe], ranks * workers, batch_size), ranks * batch_size
    counts = np.array([round(times * rows) for rows, times in zip(*RECIPES[recipe], strict=True)])
    steps, shares = min(order.rows // size, 3000), counts / order.rows
    source, _ = source_and_row(order.rows_at(0, np.arange(steps * size)))
    found = np.stack([np.bincount(step, minlength=len(counts)) for step in source.reshape(steps, size)])
    squares = ((found - size * shares) ** 2).mean(axis=0)
    hypergeometric = size * shares * (1 - shares) * (order.rows - size) / (order.rows - 1)
    assert np.sqrt(squares.sum() / hypergeometric.sum()) <= 1.25
    # A source that comes only a few times in these steps says too little by itself.
    assert np.sqrt(squares / hypergeometric)[steps * size * shares > 100].max() <= 1.25


def test_a_lane_reads_shards_of_its_own_in_each_pass():
    lanes, run, rows = 4, 3, [640, 1280, 320]
    order = order_of(rows, [1, 0.5, 1], lanes, run, shards=8)
    for epoch in range(2):
        source, row = epoch_of(order, epoch)
        lane, shard = np.arange(order.rows) // run % lanes, row // (np.array(rows)[source] // 8)
        even = order.rows - order.rows % (lanes * run)
        readings = set(zip(*(each[:even] for each in (source, shard, lane)), strict=True))
        assert len(readings) == len({reading[:2] for reading in readings})


def test_the_arithmetic_holds_for_tens_of_billions_of_rows_in_one_lane():
    order = order_of([7 * 10**9, 4 * 10**9], [3, 1], 1)
    start = order.rows - 1000
    source, _ = source_and_row(order.rows_at(0, np.arange(start, order.rows)))
    assert (order.taken(0, start)[:, 0] + np.bincount(source)).tolist() == [21 * 10**9, 4 * 10**9]
    assert np.count_nonzero(source) == pytest.approx(160, abs=2)
