"""The sbatch examples, unchanged, and the loader's ranks, on a real Slurm of one node."""

import contextlib
import json
import re
import shlex
import socket
import ssl
import sys
import time
from pathlib import Path

import psutil
import pytest

from batches import flatten, global_steps, on_ranks
from corpora import ROOT, jsonl, make_texts, run_cli, snapshot, write
from slurm import running

pytestmark = pytest.mark.integration

BUILD, TRAIN = ROOT / "examples/slurm/build.sbatch", ROOT / "examples/slurm/train.sbatch"
OPTIONS = ["--tokenizer=bytes", "--max-seq-len=64", "--num-shards=5", "--val-size=20"]

# torch's rendezvous would listen on every address. It shares a server that the process has on that port.
ON_LOOPBACK = """
import os, runpy, socket, sys
import torch.distributed as dist

if os.environ["RANK"] == "0":
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    listener = socket.create_server(address).detach()
    store = dist.TCPStore(*address, is_master=True, multi_tenant=True, master_listen_fd=listener)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

READ_ROWS = """
import json, os, pathlib, sys
import torch.distributed as dist
from batches import flatten, steps
from shardmill.loader import ShardLoader

_, dataset, name = sys.argv
task = int(os.environ["SLURM_PROCID"])
loader = ShardLoader(dataset, 2)
if name == "group":
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=task, world_size=2)
pathlib.Path(f"{name}-{task}.json").write_text(json.dumps(flatten(steps(loader))))
if name == "group":
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def daemons():
    with running() as slurm:
        yield slurm


@pytest.fixture
def slurm(daemons):
    yield daemons
    daemons.cancel_all()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm") / "my corpus"
    for number in range(40):
        write(folder / f"{number}.jsonl", jsonl(make_texts(30, number)))
    return folder


@pytest.fixture(scope="module")
def local_bytes(corpus):
    done = run_cli("build", corpus, "--out", corpus.parent / "out", "--workers=1", *OPTIONS)
    assert done.returncode == 0, done.stderr
    return snapshot(corpus.parent / "out")


def wait_until(slurm, job, condition):
    while not (found := condition()):
        assert not slurm.result(job), slurm.log(job)
        time.sleep(0.05)
    return found


def scheduler_port(slurm, job):
    return int(wait_until(slurm, job, lambda: re.search(r"is at tls://.*:(\d+)\n", slurm.log(job)))[1])


def listening_addresses(slurm, job):
    """Those of Slurm and all its jobs, from now until this one ends."""
    found = set()
    while not slurm.result(job):
        pids = {process.pid for process in slurm.processes()}
        found |= {
            each.laddr for each in psutil.net_connections() if each.pid in pids and each.status == "LISTEN"
        }
        time.sleep(0.5)
    return found


def with_dask(folder, slurm, **commands):
    """A PATH on which these subcommands of `dask` run shell commands instead."""
    cases = "".join(f"{name}) {command};; " for name, command in commands.items())
    real = shlex.quote(str(Path(sys.executable).with_name("dask")))
    write(folder / "bin/dask", f'#!/bin/sh\ncase $1 in {cases}*) exec {real} "$@";; esac\n'.encode()).chmod(
        0o755
    )
    return f"{folder}/bin:{slurm.environment()['PATH']}"


@pytest.fixture
def waiting_job(slurm, corpus, tmp_path):
    """A build with a real scheduler, which no worker ever joins."""
    path = with_dask(tmp_path, slurm, worker="exec sleep infinity")
    return slurm.submit("--ntasks=1", BUILD, corpus, "--out", tmp_path / "waiting/out", *OPTIONS, PATH=path)


def test_a_build_beside_another_gives_the_local_bytes(slurm, waiting_job, corpus, local_bytes, tmp_path):
    scheduler_port(slurm, waiting_job)
    job = slurm.submit("--ntasks=2", BUILD, corpus, "--out", tmp_path / "my $out", *OPTIONS)
    addresses = listening_addresses(slurm, job)
    assert slurm.result(job)[:2] == ("COMPLETED", 0), slurm.log(job)
    assert snapshot(tmp_path / "my $out") == local_bytes
    assert not slurm.result(waiting_job)
    assert scheduler_port(slurm, job) in {each.port for each in addresses}
    assert {each.ip for each in addresses} == {"127.0.0.1"}
    assert not [each for each in slurm.processes() if each.info["environ"].get("SLURM_JOB_ID") == job]


def test_the_scheduler_refuses_a_client_without_the_key(slurm, waiting_job):
    address = "127.0.0.1", scheduler_port(slurm, waiting_job)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    greeting = b""  # Dask speaks first to those whom it admits.
    with (
        context.wrap_socket(socket.create_connection(address)) as client,
        contextlib.suppress(ssl.SSLError, ConnectionResetError),
    ):
        greeting = client.recv(1)
    assert greeting == b""
    assert not slurm.result(waiting_job)


def test_a_stopped_build_goes_on_when_it_is_submitted_again(slurm, corpus, local_bytes, out, tmp_path):
    words = ["--ntasks=1", BUILD, corpus, "--out", out, f"--cache-dir={tmp_path}/cache", "--json", *OPTIONS]
    job = slurm.submit(*words)
    wait_until(slurm, job, lambda: len(list(tmp_path.glob("cache/**/*.*"))) >= 10)
    slurm.call("scancel", job)  # The same signals as at a time limit, which cannot be under a minute.
    assert slurm.wait(job).state == "CANCELLED"
    assert not (out / "manifest.json").exists()

    # This time with an option for Beam, and at the address of the host name.
    done = slurm.run(*words, "--", "--dask_npartitions=3", NETWORK_INTERFACE="")
    assert done.status == 0, done.log
    assert int(re.search(r'"reused_documents": (\d+)', done.log)[1]) > 0
    assert snapshot(out) == local_bytes


def test_a_failing_build_fails_the_job_with_its_status(slurm, corpus, out):
    words = [corpus, "--out", out, "--no-such-flag"]
    status = run_cli("build", *words).returncode
    assert status > 1  # 1 is also the script's own.
    done = slurm.run("--ntasks=1", BUILD, *words)
    assert done[:2] == ("FAILED", status), done.log
    assert "--no-such-flag" in done.log


@pytest.mark.parametrize(
    ("broken", "message"),
    [("scheduler", "scheduler did not start"), ("worker", "all Dask workers have ended")],
)
def test_the_job_fails_if_dask_cannot_start(slurm, corpus, out, tmp_path, broken, message):
    path = with_dask(tmp_path, slurm, **{broken: "exit 3"})
    done = slurm.run("--ntasks=2", BUILD, corpus, "--out", out, *OPTIONS, PATH=path)
    assert done[:2] == ("FAILED", 1), done.log
    assert message in done.log


def train(slurm, folder, tasks, *words):
    """The global batches that the model trained on."""
    logs = folder / f"logs-{tasks}"
    logs.mkdir()
    watched = ["-c", ON_LOOPBACK, ROOT / "tests/support/watched_example.py", logs]
    job = slurm.submit(
        *(f"--ntasks={tasks}", TRAIN, *watched, ROOT / "examples/train_gpt2.py", *words),
        cwd=folder,
        PYTHONPATH=f"{ROOT}/examples:{ROOT}/tests/support",
        CUDA_VISIBLE_DEVICES="",
    )
    assert {each.ip for each in listening_addresses(slurm, job)} == {"127.0.0.1"}
    assert slurm.result(job).status == 0, slurm.log(job)
    by_rank = [map(json.loads, log.read_text().splitlines()) for log in sorted(logs.glob("rows-*"))]
    assert len(by_rank) == tasks
    return [flatten(step) for step in zip(*by_rank, strict=True)]


def test_training_reads_each_row_once_and_resumes_on_fewer_tasks(slurm, make_dataset, tmp_path):
    dataset = make_dataset(72, 4)
    words = [dataset, "--checkpoint=my run", "--num-workers=1"]
    before = train(slurm, tmp_path, 2, *words, "--batch-size=3", "--steps=5")
    after = train(slurm, tmp_path, 1, *words, "--batch-size=6", "--steps=12")
    assert (tmp_path / "my run/checkpoint.pt").exists()
    assert len(set(flatten(before + after))) == 72
    assert before + after == global_steps(on_ranks(dataset, 2, 3, lanes=2), 12)


def test_a_failing_rank_ends_the_others(slurm):
    code = "import os, signal, sys; sys.exit(3) if os.environ['RANK'] == '1' else signal.pause()"
    assert slurm.run("--ntasks=2", TRAIN, "-c", code).state == "FAILED"


def test_each_rank_gets_the_variables_of_torchrun(slurm):
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    done = slurm.run("--ntasks=3", TRAIN, "-c", f"import os; print(*map(os.environ.get, {names}))")
    assert sorted(done.log.splitlines()) == ["0 3 0 3", "1 3 1 3", "2 3 2 3"]


def read_rows(slurm, dataset, folder, name, *launcher, fails=False):
    """The job's log, and the rows of each process."""
    command = shlex.join([*launcher, "python", "-c", READ_ROWS, str(dataset), name])
    done = slurm.run("--ntasks=2", f"--wrap={command}", cwd=folder, PYTHONPATH=str(ROOT / "tests/support"))
    assert bool(done.status) == fails, done.log
    return done.log, [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-*.json"))]


def test_a_loader_made_before_the_group_gives_tasks_different_rows(slurm, make_dataset, tmp_path):
    log, (first, second) = read_rows(slurm, make_dataset(24, 2, 1), tmp_path, "group", "srun")
    assert sorted(first + second) == list(range(1, 25))
    assert len(first) == len(second)
    assert "no process group" not in log


def test_tasks_without_a_group_are_refused(slurm, make_dataset, tmp_path):
    log, rows = read_rows(slurm, make_dataset(24, 2, 1), tmp_path, "sweep", "srun", fails=True)
    assert rows == []
    assert "ConfigError: srun started 2 tasks, but there is no process group" in log


def test_the_batch_script_gets_all_rows(slurm, make_dataset, tmp_path):
    log, (rows,) = read_rows(slurm, make_dataset(24, 2, 1), tmp_path, "script")
    assert sorted(rows) == list(range(1, 25))
    assert "no process group" not in log
