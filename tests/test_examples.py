import os
import subprocess
import sys

from corpora import ROOT


def test_the_example_learns_under_torchrun_with_each_file_read_by_one_worker(make_dataset, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    watch = [ROOT / "tests/support/watched_example.py", tmp_path]
    example = [ROOT / "examples/train_gpt2.py", make_dataset(160, 8), "--steps=20", "--batch-size=4"]
    done = subprocess.run(
        [*torchrun, "--standalone", "--local-addr=127.0.0.1", *watch, *example],
        capture_output=True,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 0, done.stderr

    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2
    files = [log.read_text().split() for log in tmp_path.glob("files-*")]
    assert [len(each) for each in files] == [2, 2, 2, 2]
    assert len({file for each in files for file in each}) == 8
    rows = [row for log in tmp_path.glob("rows-*") for row in log.read_text().split()]
    assert len(rows) == len(set(rows)) == 160
