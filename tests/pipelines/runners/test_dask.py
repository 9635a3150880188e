"""A real scheduler, and workers with an environment of their own that meet the launcher only on S3."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from chats import make_chats, write_records
from cleaning import read_dropped, recipe_flags, write_raw_corpus
from corpora import ROOT, SHARDMILL, build, jsonl, make_texts, run_cli, snapshot, write
from partitions import TEMPLATE, write_labelled
from reference import SMOLLM2
from seaweed import free_ports
from shardmill.schemas import ConfigError
from stores import wait_for_port

# tokenizers 1.x puts these marks in another order than 0.23, which does not know the first.
RECENT = "e\u0898\u0323 and a\u0301\u1ac1\u0334 <|endoftext|>\u0338"


@pytest.fixture(scope="session")
def worker_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    for name in ("schemas", "loader", "pipelines"):
        shutil.copytree(ROOT / name, folder / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    pip = [folder / "venv/bin/pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "source"], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-compile", f"{wheel}[worker,s3,dask]"], check=True)
    listed = json.loads(subprocess.check_output([pip[0], "list", "--format=json"]))
    versions = {each["name"]: each["version"] for each in listed}
    assert versions["tokenizers"].startswith("1.")
    assert not versions.keys() & {"transformers", "datasets", "torch"}
    return folder / "venv/bin"


@pytest.fixture
def cluster(worker_environment, on_s3, tmp_path_factory):
    """The options that choose it, and its two workers."""
    (port,) = free_ports(1)
    with contextlib.ExitStack() as stack:

        def start(*words):
            home = tmp_path_factory.mktemp("machine")
            environment = os.environ | dict.fromkeys(
                ("HOME", "TMPDIR", "XDG_CACHE_HOME", "HF_HOME"), str(home)
            )
            loopback = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
            process = psutil.Popen(
                [worker_environment / "dask", *words, *loopback], cwd=home, env=environment
            )
            stack.enter_context(process)
            stack.callback(lambda: process.poll() is None and process.kill())
            return process

        wait_for_port(port, start("scheduler", f"--port={port}"))
        address = f"tcp://127.0.0.1:{port}"
        workers = [start("worker", address, "--no-nanny", f"--nthreads={threads}") for threads in (1, 2)]
        yield ["--runner=DaskRunner", "--", f"--dask_client_address={address}"], workers


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_other_workers_give_the_local_bytes_or_refuse(cluster, worker_environment, on_s3, tmp_path):
    runner, workers = cluster
    for number in range(24):
        data = jsonl([RECENT, *make_texts(200, number)])
        on_s3.put(f"in/{number}.jsonl", data)
        write(tmp_path / f"in/{number}.jsonl", data)
    options = ["--tokenizer=EleutherAI/pythia-70m", "--num-shards=5", "--val-size=20"]
    assert run_cli("build", tmp_path / "in", "--out", tmp_path / "out", *options).returncode == 0

    fast = ["--engine=tokenizers", "--worker-python", worker_environment / "python"]
    done = run_cli("build", tmp_path / "in", "--out", tmp_path / "fast", *options, *fast)
    assert "slow path" not in done.stderr
    assert '"tokenizers": "1.' in (tmp_path / "fast/build.json").read_text()
    assert snapshot(tmp_path / "fast") == snapshot(tmp_path / "out"), done.stderr

    words = ["build", f"{on_s3.url}/in", "--out", f"{on_s3.url}/out", *options]
    with subprocess.Popen([SHARDMILL, *words, *runner], stderr=subprocess.PIPE, text=True) as launcher:
        while len(on_s3.names(".shardmill-cache")) < 4:
            assert launcher.poll() is None, launcher.stderr.read()
            time.sleep(0.02)
        workers[0].kill()
        assert "manifest.json" not in on_s3.names("out")
        _, errors = launcher.communicate()
    assert launcher.returncode == 0, errors
    assert on_s3.snapshot("out") == snapshot(tmp_path / "out")

    # tokenizers 1.x alone.
    done = run_cli(*words, "--overwrite", "--engine=tokenizers", "--json", *runner)
    assert json.loads(done.stdout or "{}").get("reused_documents") == 0, done.stderr
    assert on_s3.snapshot("out") == snapshot(tmp_path / "out")

    # It differs from the reference on BERT's punctuation.
    done = run_cli(*words, "--overwrite", "--tokenizer=google-bert/bert-base-uncased", "--no-eos", *runner)
    assert "Where the workers run, do: pip install 'tokenizers<0.24' gigatoken==" in done.stderr
    assert not any(each in done.stderr for each in ("Traceback", "--worker-python", "Tokenize: running"))
    assert on_s3.snapshot("out") == snapshot(tmp_path / "out")


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_a_cleaning_recipe_gives_the_local_bytes(cluster, on_s3, tmp_path):
    write_raw_corpus(tmp_path)
    words = ["build", tmp_path / "in", "--tokenizer=bytes", *recipe_flags(tmp_path), "--out"]
    assert run_cli(*words, tmp_path / "out").returncode == 0
    done = run_cli(*words, f"{on_s3.url}/out", *cluster[0])
    assert on_s3.snapshot("out") == snapshot(tmp_path / "out"), done.stderr


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_conversations_give_the_local_bytes_on_workers_without_transformers(cluster, on_s3, tmp_path):
    for number in range(4):
        write_records(tmp_path / f"in/{number}.jsonl", make_chats(100, number))
    words = ["build", tmp_path / "in", "--chat", f"--tokenizer={SMOLLM2}", "--max-seq-len=512"]
    words += ["--special-tokens=text", "--out"]
    assert run_cli(*words, tmp_path / "out").returncode == 0
    done = run_cli(*words, f"{on_s3.url}/out", *cluster[0])
    assert on_s3.snapshot("out") == snapshot(tmp_path / "out"), done.stderr


def test_dask_without_a_cluster_is_refused(source, out):
    with pytest.raises(ConfigError, match="dask_client_address"):
        build(source, out, runner="DaskRunner")


def test_dask_with_a_worker_python_is_refused(source, out):
    with pytest.raises(ConfigError, match="leave out --worker-python"):
        build(source, out, runner="DaskRunner", worker_python=sys.executable)


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_two_partitioned_months_on_s3_give_the_local_bytes(cluster, on_s3, tmp_path):
    options = [
        "--tokenizer=bytes",
        "--text-column=text",
        "--text-column=content",
        "--dedup=near",
        "--val-size=2",
    ]
    options, earlier = [*options, "--partition-by", TEMPLATE], []
    for month in ("jan", "feb"):
        sources, records = write_labelled(tmp_path / f"in-{month}", len(earlier), earlier=earlier)
        for top, runner in ((tmp_path, []), (on_s3.url, cluster[0])):
            against = ["--dedup-against", f"{top}/jan/web"] if earlier else []
            done = run_cli("build", *sources, *options, *against, "--out", f"{top}/{month}", *runner)
            assert done.returncode == 0, done.stderr
        assert on_s3.snapshot(month) == snapshot(tmp_path / month)
        earlier = [text for _, text in records]
    assert any(row["earlier_dataset"] for row in read_dropped(tmp_path / "feb").values())
    assert run_cli("verify", f"{on_s3.url}/feb/web/news").returncode == 0
