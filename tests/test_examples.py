"""The training examples, unchanged, under a real torchrun."""

import itertools
import json
import os
import re
import subprocess
import sys

import pytest

from batches import flatten, global_steps, on_ranks
from corpora import ROOT

runs = itertools.count()


def torchrun(folder, ranks, example, *words, **variables):
    """What it printed, the global batches that the model trained on, and its logs' folder."""
    logs = folder / f"logs-{next(runs)}"
    logs.mkdir()
    launch = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [
            sys.executable,
            *launch,
            ROOT / "tests/support/watched_example.py",
            logs,
            ROOT / "examples" / example,
            *words,
        ],
        capture_output=True,
        text=True,
        cwd=folder,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT / "examples")} | variables,
    )
    assert (done.returncode != 0) == ("KILL_AT_STEP" in variables), done.stderr
    by_rank = [map(json.loads, log.read_text().splitlines()) for log in sorted(logs.glob("rows-*"))]
    return done.stdout, [flatten(step) for step in zip(*by_rank, strict=False)], logs


def losses(printed):
    return [float(loss) for loss in re.findall(r"(?:\d loss |'loss': '?)([\d.]+)", printed)]


def test_the_example_learns_with_each_file_read_by_one_worker(make_dataset, tmp_path):
    dataset = make_dataset(20_000, 8)  # So that the workers do not read ahead into the next epoch.
    printed, batches, logs = torchrun(tmp_path, 2, "train_gpt2.py", dataset, "--steps=32", "--batch-size=4")
    assert losses(printed)[-1] < losses(printed)[0] / 2
    files = [set(log.read_text().split()) for log in logs.glob("files-*")]
    assert [len(each) for each in files] == [2, 2, 2, 2]
    assert len(set(flatten(files))) == 8
    assert len(flatten(batches)) == len(set(flatten(batches))) == 256


def uninterrupted(dataset, count):
    """The global batches of two ranks with two workers each, and batches of three."""
    return global_steps(on_ranks(dataset, 2, 3, lanes=4), count)


@pytest.mark.integration
def test_a_job_killed_on_two_ranks_resumes_on_three(make_dataset, tmp_path):
    dataset = make_dataset(77, 5)
    words = ["train_gpt2.py", dataset, "--steps=20", "--checkpoint=run"]
    _, before, _ = torchrun(tmp_path, 2, *words, "--batch-size=3", KILL_AT_STEP="8")
    _, after, _ = torchrun(tmp_path, 3, *words, "--batch-size=2", "--num-workers=1")
    assert len(before) >= 7
    assert before[:5] + after == uninterrupted(dataset, 20)


@pytest.mark.integration
@pytest.mark.parametrize(
    "framework", ["trainer", "accelerate", "lightning", "distributed_checkpoint", "torchdata"]
)
def test_each_framework_trains_on_each_row_once_and_resumes(make_dataset, tmp_path, framework):
    dataset = make_dataset(72, 4)
    words = [f"with_{framework}.py", dataset, "--batch-size=3", "--checkpoint=run"]
    first, before, _ = torchrun(tmp_path, 2, *words, "--steps=5")
    second, after, _ = torchrun(tmp_path, 2, *words, "--steps=15")
    assert before + after == uninterrupted(dataset, 15)
    assert losses(second)[-1] < losses(first)[0] - 1


@pytest.mark.integration
def test_the_validation_loss_is_the_same_on_one_two_and_three_ranks(make_dataset, tmp_path):
    words = [
        "train_gpt2.py",
        make_dataset(60, 2, val_size=13),
        "--steps=5",
        "--batch-size=2",
        "--checkpoint=run",
    ]
    found = [float(torchrun(tmp_path, ranks, *words)[0].split()[-1]) for ranks in (1, 2, 3)]
    assert found == pytest.approx([found[0]] * 3, rel=1e-6)
    assert 0 < found[0] < 5.5
