import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardmill.loader.order.epoch import EpochOrder
from shardmill.schemas.permute import permute


def epoch_of(order, epoch=0):
    return order.rows_at(epoch, np.arange(order.rows))


@st.composite
def orders(draw, shuffle=None):
    shards, rows_per_shard = draw(st.integers(1, 12)), draw(st.integers(1, 30))
    rows = shards * rows_per_shard + draw(st.integers(0, shards - 1))
    run = draw(st.integers(1, 6))
    lanes = draw(st.integers(1, max(1, min(16, rows // run))))
    shuffle = draw(st.booleans()) if shuffle is None else shuffle
    return EpochOrder(
        rows, shards, rows_per_shard, lanes, run, shuffle, draw(st.integers(1, 50)), draw(st.integers(0, 9))
    )


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, np.uint64(key))) == list(range(size))


def test_small_permutations_are_about_equally_likely():
    keys = np.repeat(np.arange(12_000), 4)
    seen = collections.Counter(map(tuple, permute(np.tile(np.arange(4), 12_000), 4, keys).reshape(-1, 4)))
    assert len(seen) == 24
    assert 400 < min(seen.values()) <= max(seen.values()) < 600


@given(orders(), st.integers(0, 5))
def test_an_epoch_holds_every_row_once(order, epoch):
    assert sorted(epoch_of(order, epoch)) == list(range(order.rows))


@given(orders(), st.data())
def test_a_position_needs_none_of_those_before_it(order, data):
    position = data.draw(st.integers(0, order.rows - 1))
    assert order.rows_at(0, np.array([position]))[0] == epoch_of(order)[position]


@given(orders())
def test_lanes_share_only_the_shards_at_their_edges(order):
    readers = collections.defaultdict(set)
    for position, row in enumerate(epoch_of(order)[: order.even_rows]):
        if row < order.num_shards * order.rows_per_shard:
            readers[row // order.rows_per_shard].add(position // order.run % order.lanes)
    shared = sum(len(lanes) - 1 for lanes in readers.values())
    assert shared <= (order.lanes - 1 if order.num_shards % order.lanes else 0)


def test_without_shuffle_lanes_take_runs_in_turn_and_odd_ends_come_last():
    order = EpochOrder(11, 2, 5, lanes=2, run=2, shuffle=False, buffer_size=4, seed=0)
    assert epoch_of(order).tolist() == [0, 1, 5, 6, 2, 3, 7, 8, 4, 10, 9]


def test_seeds_and_epochs_share_no_order():
    seen = {
        tuple(epoch_of(EpochOrder(100, 4, 25, 2, 2, True, 16, seed), epoch))
        for seed in range(3)
        for epoch in range(3)
    }
    assert len(seen) == 9


def test_the_odd_ends_are_other_rows_each_epoch():
    order = EpochOrder(66, 1, 66, lanes=2, run=4, shuffle=True, buffer_size=32, seed=0)
    assert len({frozenset(epoch_of(order, epoch)[order.even_rows :]) for epoch in range(5)}) == 5
