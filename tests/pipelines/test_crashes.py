"""Real kills and a real limit on file sizes, each followed by the same command."""

import contextlib
import gzip
import json
import os
import random
import resource
import signal
import subprocess
import time

import psutil
import pytest

from corpora import SHARDMILL, jsonl, make_texts, read_texts, run_cli, snapshot, write
from partitions import OPTIONS, TEMPLATE, write_labelled
from shardmill.loader import ShardReader
from shardmill.schemas import DatasetError

pytestmark = pytest.mark.integration


def command(corpus, folder):
    return ["build", corpus, "--out", folder / "out", "--tokenizer=bytes", "--workers=2", "--num-shards=40"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("wanted", "options"),
    [(20, []), (6, ["--dedup=near", "--val-fraction=0.1"])],
    ids=["plain", "near"],
)
def test_kills_end_in_the_clean_bytes_with_no_litter(tmp_path, wanted, options):
    corpus, data = tmp_path / "corpus", jsonl(make_texts(2000, words=100))
    for number in range(6):
        write(corpus / f"{number}.jsonl", data * 2)
    write(corpus / "packed.jsonl.gz", gzip.compress(data, 1) * 8)

    def start(folder):
        """Returns as the job begins. Before that nothing is at stake, and most of the time goes by."""
        launcher = psutil.Popen(
            [SHARDMILL, *command(corpus, folder), *options], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        next((line for line in launcher.stderr if line.startswith(b"Engine")), None)
        return launcher

    with start(tmp_path / "clean") as launcher:
        began = time.monotonic()
        assert launcher.wait() == 0
    seconds, clean = time.monotonic() - began, snapshot(tmp_path / "clean")
    dataset = snapshot(tmp_path / "clean/out")

    rng, kills, folder = random.Random(0), 0, tmp_path / "0"
    while kills < wanted or folder.exists():
        with start(folder) as launcher:
            try:
                launcher.wait(seconds * rng.random() ** 0.7 if kills < wanted else None)
            except psutil.TimeoutExpired:
                # The launcher alone, as by `kill`, or with its workers, as when a machine goes.
                for process in [launcher, *launcher.children()][: rng.choice([1, 9])]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            launcher.communicate()
        if (folder / "out/manifest.json").exists():
            assert dataset.items() <= snapshot(folder / "out").items()
        if launcher.returncode == -signal.SIGKILL:
            kills += 1
        else:
            assert launcher.returncode == 0
            assert snapshot(folder) == clean  # The cache too.
            assert not (folder / "out/.shardmill-building").exists()
            folder = tmp_path / f"{int(folder.name) + 1}"


def test_a_full_disk_gives_no_dataset_and_loses_no_tokens(tmp_path):
    for number in range(3):
        write(tmp_path / f"in/{number}.jsonl", jsonl(make_texts(100, number)))
    words = ["build", tmp_path / "in", "--out", tmp_path / "out", "--tokenizer=bytes"]
    full = run_cli(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (80_000, 80_000)))
    assert (full.returncode, "Traceback" in full.stderr) == (1, False)
    assert "shard-00000-of-00001.arrow: File too large" in full.stderr
    assert not (tmp_path / "out").exists()

    assert "300 documents came from the cache" in run_cli(*words, "--remove-cache").stdout
    assert len(read_texts(tmp_path / "out")) == 300
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


# Python runs this at its start. The worker kills its launcher and itself just before it keeps a 91st shard.
KILLER = b"""
import itertools, os, signal, sys

def watch(event, args, kept=itertools.count()):
    if event == "os.rename" and str(args[1]).endswith(".arrow.meta") and next(kept) == 90:
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
"""


def test_after_a_kill_with_nine_tenths_of_the_shards_written_the_same_command_writes_a_tenth(tmp_path):
    source = write(tmp_path / "a.txt", b"".join(b"%063d\n" % number for number in range(1000)))
    words = ["build", source, "--tokenizer=bytes", "--max-seq-len=64", "--workers=1", "--num-shards=100"]
    assert run_cli(*words, "--out", tmp_path / "clean").returncode == 0
    doomed = os.environ | {"PYTHONPATH": str(write(tmp_path / "hook/sitecustomize.py", KILLER).parent)}
    assert run_cli(*words, "--out", tmp_path / "out", env=doomed).returncode == -signal.SIGKILL
    assert not (tmp_path / "out/manifest.json").exists()

    assert json.loads(run_cli(*words, "--out", tmp_path / "out", "--json").stdout)["reused_shards"] == 90
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


# Whichever process is about to give a file such a name kills the launcher and itself.
STAGE_KILLER = b"""
import os, re, signal, sys

os.environ.setdefault("LAUNCHER", str(os.getpid()))

def watch(event, args):
    if event == "os.rename" and re.search(os.environ["DOOMED"], str(args[1])):
        os.kill(int(os.environ["LAUNCHER"]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
"""
STAGE_FILES = {
    "Tokenize": r"\.partitions$",
    "Deduplicate": r"round-2-.*\.block$",
    "List dropped": r"examples\.json$",
    "Partition, and Hold out": r"held-out\.hashes$",
    "Index": r"dataset/dedup/",
    "Count": r"validation-\d+\.part$",
    "Plan": r"train\.parts$",
    "Pack": r"validation\.rows$",
    "Write": r"web/news/low/train/.*\.meta$",
    "Commit, among the shards": r"out/web/news/low/train/",
    "Commit, at the manifest": r"out/manifest\.json$",
}


@pytest.mark.timeout(900)
def test_a_partitioned_month_that_is_killed_in_each_stage_is_absent_and_then_whole(stages, tmp_path, out):
    old, records = write_labelled(tmp_path / "in-jan")
    stages.run(old, tmp_path / "jan", dedup="near", **OPTIONS)
    sources, _ = write_labelled(tmp_path / "in-feb", 1, earlier=[text for _, text in records])
    words = [
        "build",
        *sources,
        "--tokenizer=bytes",
        "--text-column=text",
        "--text-column=content",
        "--workers=1",
    ]
    words += ["--partition-by", TEMPLATE, "--dedup=near", "--dedup-against", tmp_path / "jan", "--val-size=2"]
    words += ["--packing=best-fit", "--max-seq-len=64", "--out"]
    assert run_cli(*words, tmp_path / "elsewhere/clean").returncode == 0
    hook = write(tmp_path / "hook/sitecustomize.py", STAGE_KILLER).parent
    for stage, name in STAGE_FILES.items():
        doomed = os.environ | {"PYTHONPATH": str(hook), "DOOMED": name}
        assert run_cli(*words, out, env=doomed).returncode == -signal.SIGKILL, stage
        with pytest.raises(DatasetError):
            ShardReader(out / "code/all/low")
    assert run_cli(*words, out).returncode == 0
    assert snapshot(out) == snapshot(tmp_path / "elsewhere/clean")
