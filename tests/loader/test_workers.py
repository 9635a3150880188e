"""Faults that other loaders have had, each through real worker processes, forked and spawned.

Those of mixtures, remote shards, accelerate and prefetching are beside their features' other tests.
"""

import itertools
import random
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from batches import LAST, MASKED, flatten, global_steps, numbers, on_ranks, steps
from corpora import write
from shardmill.loader import ShardLoader
from shardmill.loader.store import ahead
from shardmill.schemas import DatasetError, StateError


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.integration)])
def workers(request):
    return lambda count: {"num_workers": count, "multiprocessing_context": request.param}


@pytest.mark.parametrize(
    ("rows", "shards", "ranks", "each"), [(103, 7, 3, 2), (200, 100, 2, 1), (70, 1, 8, 2)]
)
def test_all_are_fed_in_equal_steps_and_every_row_comes_once(
    make_dataset, workers, rows, shards, ranks, each
):
    loaders = on_ranks(make_dataset(rows, shards), ranks, 2, drop_last=False, **workers(each))
    delivered = [steps(loader) for loader in loaders]
    assert {len(each) for each in (*delivered, *loaders)} == {-(-rows // (2 * ranks))}
    assert sorted(row for row in flatten(flatten(delivered)) if row is not MASKED) == [LAST, *range(rows - 1)]


def test_model_parallel_peers_agree_whatever_they_seed(make_dataset, workers):
    dataset, found = make_dataset(40, 4), []
    for seed in (1, 2):
        for seed_globally in (random.seed, np.random.seed, torch.manual_seed):
            seed_globally(seed)
        found.append(steps(ShardLoader(dataset, 2, rank=1, world_size=2, **workers(1))))
    assert found[0] == found[1]


@pytest.mark.integration
def test_four_then_two_then_three_ranks_give_the_same_global_batches(make_dataset, workers):
    dataset, state, found = make_dataset(103, 7), None, []
    for ranks, each, count in ((4, 1, 8), (2, 2, 3), (3, 1, 7)):  # The first leg ends at the epoch's edge.
        loaders = on_ranks(dataset, ranks, 12 // ranks, state, endless=True, **workers(each))
        found += global_steps(loaders, count)
        state = loaders[0].state_dict()
    assert found == global_steps(on_ranks(dataset, 4, 3), 18)
    with pytest.raises(StateError, match="another corpus"):
        on_ranks(make_dataset(61, 7), 1, 12, state, **workers(1))


def test_workers_that_hold_a_copy_get_a_new_order_each_epoch_and_seed(make_dataset, workers):
    dataset = make_dataset(40, 4)
    loaders = [ShardLoader(dataset, 4, seed=seed, persistent_workers=True, **workers(1)) for seed in (0, 1)]
    assert len({str(steps(loader)) for loader in loaders for _ in range(3)}) == 6


@pytest.mark.parametrize("options", [{}, {"isolate_documents": True}])
def test_workers_change_no_label_mask_or_position(make_dataset, workers, options):
    dataset = make_dataset(9, 2)
    alone, helped = (ShardLoader(dataset, 4, drop_last=False, **options, **more) for more in ({}, workers(1)))
    torch.testing.assert_close(list(helped), list(alone))


def test_a_thousand_shards_keep_few_maps_and_batches_stay_valid(make_dataset, workers, monkeypatch):
    monkeypatch.setattr(ahead, "MAX_MAPS", 256)
    dataset = make_dataset(1000, 1000)
    batches = iter(ShardLoader(dataset, 10, **workers(1)))
    held = list(itertools.islice(batches, 99))
    maps = [
        sum(str(dataset) in each.path for each in child.memory_maps())
        for child in psutil.Process().children()
    ]
    assert 0 < max(maps) <= 257
    assert len(set(flatten(map(numbers, [*held, *batches])))) == 1000


def test_a_bundle_over_a_thousand_shards_keeps_few_maps_too(make_dataset, monkeypatch):
    monkeypatch.setattr(ahead, "MAX_MAPS", 256)
    dataset = make_dataset(1000, 1000)
    batches = iter(ShardLoader(dataset, 10))
    next(batches)
    assert 0 < sum(str(dataset) in each.path for each in psutil.Process().memory_maps()) <= 257


_KILLING = """
import multiprocessing, sys, threading, time
from shardmill.loader import ShardLoader

def train():
    for step, batch in enumerate(ShardLoader(sys.argv[1], 8, num_workers=2, endless=True)):
        if not step:
            time.sleep(1)  # The workers read ahead as far as they can.
            for worker in multiprocessing.active_children():
                worker.kill()
                worker.join()

# Only the main thread gets torch's error from a signal.
thread = threading.Thread(target=train)
thread.start()
thread.join()
"""


def test_killed_workers_are_an_error_and_no_hang(stages, tmp_path, out):
    stages.run(write(tmp_path / "a.txt", b"x" * 2**21), out, max_seq_len=2048)
    done = subprocess.run([sys.executable, "-c", _KILLING, out], capture_output=True, text=True, timeout=60)
    assert "exited unexpectedly" in done.stderr


def test_a_shard_damaged_after_opening_is_an_error_and_no_batch(make_dataset, workers, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.loader.gather.BUNDLE_ROWS", 8)
    dataset = shutil.copytree(make_dataset(40, 2), tmp_path / "copy")
    loader = ShardLoader(dataset, 4, shuffle=False, **workers(1))
    (dataset / "train/shard-00001-of-00002.arrow").write_bytes(b"short")
    batches = iter(loader)
    assert flatten(steps(itertools.islice(batches, 4))) == list(range(16))
    with pytest.raises(DatasetError, match="has 5 bytes"):
        next(batches)  # Its bundle reaches into the damaged shard.
    assert loader.state_dict()["position"] == 16


@pytest.mark.parametrize("rows", [13, 18, 19, 22, 45])
def test_bundles_change_no_batch_wherever_the_epoch_ends(make_dataset, monkeypatch, rows):
    options = {"drop_last": False, "lanes": 3, "isolate_documents": True, "rank": 1, "world_size": 2}
    dataset = make_dataset(rows, 3)
    monkeypatch.setattr("shardmill.loader.gather.BUNDLE_ROWS", 1)
    singly = list(ShardLoader(dataset, 1, **options))
    monkeypatch.setattr("shardmill.loader.gather.BUNDLE_ROWS", 3)
    for more in ({}, {"num_workers": 3}):
        torch.testing.assert_close(list(ShardLoader(dataset, 1, **options, **more)), singly)
