import copy

import pytest
from torch.utils.data import DataLoader

from batches import LAST, MASKED, flatten, steps
from shardmill.loader import ShardDataset


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(("drop_last", "rows", "masked"), [(True, 102, 0), (False, 103, 2)])
def test_ranks_get_disjoint_rows_in_equal_steps(make_dataset, num_workers, drop_last, rows, masked):
    data = make_dataset(103, 7)
    datasets = [ShardDataset(data, rank=rank, world_size=3, drop_last=drop_last) for rank in range(3)]
    delivered = [steps(DataLoader(each, 4, num_workers=num_workers)) for each in datasets]
    assert len({tuple(map(len, rank)) for rank in delivered}) == 1
    assert {len(flatten(rank)) for rank in delivered} == {len(datasets[0])}
    found = flatten(flatten(delivered))
    assert (len(set(found) - {MASKED}), found.count(MASKED), len(found)) == (rows, masked, rows + masked)


def test_each_worker_reads_its_own_files(make_dataset):
    data = make_dataset(80, 8)
    files = []
    for rank in range(2):
        batches = steps(DataLoader(ShardDataset(data, rank=rank, world_size=2), 5, num_workers=2))
        files += [{n // 10 for n in flatten(batches[worker::2]) if n != LAST} for worker in range(2)]
    assert sorted(flatten(files)) == list(range(8))


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.integration
def test_set_epoch_reaches_persistent_workers(make_dataset, context):
    dataset = copy.deepcopy(ShardDataset(make_dataset(40, 4)))
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True, multiprocessing_context=context)
    first = steps(loader)
    assert steps(loader) == first
    dataset.set_epoch(1)
    assert steps(loader) == steps(DataLoader(dataset, 4)) != first
