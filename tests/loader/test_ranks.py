"""Which rank a loader takes itself for, under launchers and real process groups."""

import json
import os
import subprocess
import sys

import pytest

from batches import steps
from corpora import write
from shardmill.loader import ShardLoader, ShardStream
from shardmill.schemas import ConfigError

_TWO_TASKS = """
import json, os, sys
import torch.distributed as dist, torch.multiprocessing as mp
from torch.utils.data import DataLoader
from shardmill.loader import ShardDataset, ShardLoader, ShardStream
from shardmill.schemas import ConfigError

def rows(loader):
    return [batch["input_ids"].tolist() for batch in loader]

def error_of(call):
    try:
        call()
    except ConfigError as error:
        return str(error)

def train(rank, data, folder, passed):
    os.environ |= {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"}
    early = {"loader": ShardLoader(data, 4, num_workers=2), "stream": ShardStream(data, 4), "passed": passed}
    dataset, given = ShardDataset(data), ShardLoader(data, 4, rank=0, world_size=1)
    used, resumed = ShardLoader(data, 4), ShardLoader(data, 4)
    resumed.load_state_dict(ShardLoader(data, 4, rank=0, world_size=2).state_dict())
    del os.environ["SLURM_PROCID"]  # With it, using a loader before the group is refused at once.
    running = iter(used)
    next(running)
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    peeked = DataLoader(ShardDataset(data), 4, **workers)
    next(iter(peeked))
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    found = {name: rows(loader) for name, loader in (early | {"given": given, "resumed": resumed}).items()}
    found["dataset"] = rows(DataLoader(dataset, 4))
    found["errors"] = [error_of(call) for call in (running.__next__, used.__iter__, used.state_dict)]
    found["peeked"] = error_of(lambda: peeked.dataset.set_epoch(1))
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(found, file)
    dist.destroy_process_group()

if __name__ == "__main__":
    mp.spawn(train, (*sys.argv[1:], ShardLoader(sys.argv[1], 4, num_workers=1)), nprocs=2)
"""


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(64, 4)


@pytest.fixture(scope="module")
def tasks(dataset, tmp_path_factory):
    """What each of two spawned tasks got from the loaders that were made before their process group."""
    folder = tmp_path_factory.mktemp("tasks")
    script = write(folder / "train.py", _TWO_TASKS.encode())
    subprocess.run(
        [sys.executable, script, dataset, folder], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    return [json.loads((folder / f"{rank}.json").read_bytes()) for rank in range(2)]


def rows(loader):
    return [batch["input_ids"].tolist() for batch in loader]


@pytest.mark.integration
def test_a_loader_made_before_the_process_group_gets_its_ranks(dataset, tasks):
    for rank, found in enumerate(tasks):
        assert found["stream"] == found["resumed"] == rows(ShardLoader(dataset, 4, rank=rank, world_size=2))
        assert found["loader"] == rows(ShardLoader(dataset, 4, rank=rank, world_size=2, lanes=4))
        assert found["given"] == rows(ShardLoader(dataset, 4))
    delivered = [tuple(row) for found in tasks for batch in found["dataset"] for row in batch]
    assert len(delivered) == len(set(delivered)) == 64


def test_a_loader_can_be_passed_to_spawn(dataset, tasks):
    assert [found["passed"] for found in tasks] == [
        rows(ShardLoader(dataset, 4, rank=rank, world_size=2)) for rank in range(2)
    ]


def test_a_datasets_workers_that_are_older_than_the_group_are_an_error(tasks):
    assert ["workers started before the process group" in task["peeked"] for task in tasks] == [True, True]


def test_a_group_that_contradicts_what_was_used_is_an_error(tasks):
    for rank, found in enumerate(tasks):
        cause = f"already used as rank 0 of 1, but the process group makes this rank {rank} of 2"
        assert [cause in error for error in found["errors"]] == [True] * 3


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "3", "SLURM_STEP_NUM_TASKS": "3"}, "srun"),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}, "mpirun"),
        ({"PMI_RANK": "1", "PMI_SIZE": "3"}, "mpirun"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "3"}, None),  # A batch script, which is one process.
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "3", "RANK": "0", "WORLD_SIZE": "1"}, None),
    ],
)
def test_several_tasks_without_a_group_are_refused(dataset, monkeypatch, variables, launcher):
    alone = steps(ShardStream(dataset, 4))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert steps(ShardStream(dataset, 4, rank=0, world_size=1)) == alone
    stream = ShardStream(dataset, 4)
    if launcher:
        with pytest.raises(ConfigError, match=f"{launcher} started 3 tasks.*rank=1 and world_size=3"):
            steps(stream)
    else:
        assert steps(stream) == alone
