"""What happens to a running build when its processes are signalled."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from corpora import SHARDMILL, build, jsonl, make_texts, read_texts, write
from shardmill.schemas import BuildError

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def slow_corpus(tmp_path_factory):
    """Far more work than a test waits for, from one small file under many names."""
    folder = tmp_path_factory.mktemp("slow")
    first = write(folder / "0.jsonl", jsonl(make_texts(300)))
    for number in range(1, 250):
        os.link(first, folder / f"{number}.jsonl")
    return folder


@pytest.fixture
def running(slow_corpus, out):
    """The launcher and its two workers, once the first part is stored."""
    words = [
        "build",
        slow_corpus,
        "--out",
        out,
        "--tokenizer",
        "bytes",
        "--engine",
        "tokenizers",
        "--workers",
        "2",
    ]
    launcher = psutil.Popen(
        [SHARDMILL, *words],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with launcher:
        while not any(out.parent.glob(".shardmill-cache/parts/*.part")):
            assert launcher.poll() is None, launcher.stderr.read()
            time.sleep(0.05)
        workers = launcher.children()
        assert len(workers) == 2
        yield launcher, workers
        if launcher.poll() is None:
            launcher.kill()


def alive(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_a_killed_worker_fails_the_build_with_the_likely_cause(running, out):
    launcher, workers = running
    workers[0].kill()
    _, errors = launcher.communicate(timeout=30)
    assert launcher.returncode == 1
    assert "ran out of memory" in errors
    assert "Traceback" not in errors
    assert not alive(workers)
    assert not out.exists()


def test_a_build_opens_no_port_keeps_others_out_and_stops_on_ctrl_c(running, source, out):
    launcher, workers = running
    sockets = [each for process in (launcher, *workers) for each in process.net_connections("inet")]
    assert sockets == []
    with pytest.raises(BuildError, match="another build is writing"):
        build(source, out)

    os.killpg(launcher.pid, signal.SIGINT)
    _, errors = launcher.communicate(timeout=30)
    assert (launcher.returncode, errors.splitlines()[-1]) == (130, "Stopped.")
    assert "Traceback" not in errors
    assert not alive(workers)
    assert not out.exists()


def test_a_killed_launcher_leaves_no_worker_and_nothing_in_the_way(running, source, texts, out):
    launcher, workers = running
    launcher.kill()
    launcher.communicate(timeout=30)  # The workers share its stderr, so this waits for them too.
    build(source, out)
    assert not alive(workers)
    assert read_texts(out) == texts
    assert not (out / ".shardmill-building").exists()


def test_a_script_needs_no_main_guard_and_keeps_its_logging(source, texts, tmp_path, out):
    script = f"""
import logging
from shardmill.pipelines import build_shards
from shardmill.schemas import DataConfig
print("started")
build_shards(DataConfig(data_files={str(source)!r}, output_dir={str(out)!r}, tokenizer_type="bytes"))
print(logging.getLogger().handlers)
"""
    script = write(tmp_path / "script.py", script.encode())
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\n[]\n", "")
    assert read_texts(out) == texts


def test_ctrl_c_ends_a_launcher_that_waits_on_a_host(site, out):
    site.fault = lambda request: (429, {"Retry-After": 600})
    command = [SHARDMILL, "build", site.put("a.txt", b"a"), "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            assert "trying again in 600 s" in launcher.stderr.readline()
            launcher.terminate()
            assert launcher.wait(30) == 130
        finally:
            launcher.kill()


def test_a_build_finishes_when_nobody_reads_its_progress(source, texts, out):
    command = [SHARDMILL, "build", source, "--out", out, "--tokenizer", "bytes"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            assert any(line.startswith("Engine") for line in launcher.stderr)
            launcher.stderr.close()
            assert launcher.wait(60) == 0
        finally:
            launcher.kill()
    assert read_texts(out) == texts


def test_a_second_signal_ends_a_cleaning_up_that_hangs(source, out):
    script = (
        "import time; from shardmill.pipelines import build, cli;"
        "build._clean_up = lambda output: time.sleep(600); cli.main()"
    )
    command = [sys.executable, "-c", script, "build", source, "--out", out, "--tokenizer", "bytes"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            assert any(line.startswith("Engine") for line in launcher.stderr)
            while launcher.poll() is None:
                launcher.terminate()
                time.sleep(0.5)
            assert launcher.returncode == 130
        finally:
            launcher.kill()
