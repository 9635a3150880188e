"""`make gpu`, rehearsed on the CPU."""

import itertools
import os
import re
import subprocess
import sys

import pytest

from corpora import ROOT
from gpu import WARM_UP_STEPS, time_steps

# The interpreter runs this as it starts. A module that is None cannot be imported, and counts as missing.
BARE_AND_OFFLINE = """
import sys

absent = "accelerate apache_beam datasets gigatoken hypothesis isal jax lightning msgspec pip pytest_timeout"
sys.modules.update(dict.fromkeys([*absent.split(), "shardmill.pipelines"]))


def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        raise SystemExit(f"it went to the network: {arguments}")


sys.addaudithook(refuse_the_network)
"""


def make_gpu(folder, *words):
    (folder / "sitecustomize.py").write_text(BARE_AND_OFFLINE)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST"))}
    return subprocess.run(
        ["make", "--silent", "gpu", f"PYTHON={sys.executable}", *words],
        cwd=ROOT,
        env=variables | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


@pytest.mark.integration
def test_it_tests_and_measures_without_the_builder_or_the_network(tmp_path):
    done = make_gpu(tmp_path, "ARGS=--device=cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\b10 passed, 1 skipped", done.stdout)
    assert "A rehearsal on the CPU" in done.stdout
    assert "aim" not in done.stdout
    rows = re.findall(r"^(one batch|with device=|without).* (yes|no) .* \d+\.\d\d% ", done.stdout, re.M)
    assert len(set(rows)) == 6


@pytest.mark.integration
def test_without_a_gpu_it_fails_and_does_not_skip(tmp_path):
    done = make_gpu(tmp_path)
    assert done.returncode
    assert "finds no CUDA device" in done.stderr


@pytest.mark.parametrize(
    ("load_ms", "copy_ms", "reads_loss", "wait_ms"),
    [(4, 0, False, 0), (4, 0, True, 4), (25, 0, False, 15), (0, 2, False, 2)],
    ids=["hidden behind the step", "after reading the loss", "slower than the step", "a queued copy"],
)
def test_only_the_time_that_a_simulated_gpu_loses_is_counted(load_ms, copy_ms, reads_loss, wait_ms):
    clock = {"host": 0, "gpu": 0}

    def queue(milliseconds):
        clock["gpu"] = max(clock.values()) + milliseconds

    class Event:
        def record(self):
            queue(0)
            self.time = clock["gpu"]

        def synchronize(self):
            clock["host"] = max(clock["host"], self.time)

        def elapsed_time(self, later):
            assert clock["host"] >= later.time, "CUDA refuses an event that has not happened yet"
            return later.time - self.time

    def batches():
        for step in itertools.count():
            clock["host"] += load_ms + 1000 * (step == WARM_UP_STEPS // 2 and reads_loss)
            queue(copy_ms)
            yield {}

    def train(batch):
        queue(10)
        if reads_loss:
            clock["host"] = clock["gpu"]

    timing = time_steps(batches(), train, 20, Event)
    assert timing == (10 + wait_ms, pytest.approx(wait_ms / (10 + wait_ms)), wait_ms)
