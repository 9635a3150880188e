"""Time whole processes, and give each contender an environment of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]

_TORCH = "torch==2.13.0"
_ENVIRONMENTS = {
    "ours": ["--editable", f"{ROOT}[build]", _TORCH],
    "worker": ["--editable", f"{ROOT}[worker]"],
    "peers": [
        _TORCH,
        "datatrove[io]",
        "spacy",
        "xxhash<4",  # datatrove's MinHash hashes strings, which version 4 refuses.
        "datasets",
        "transformers",
        "gigatoken>=0.10,<0.11",
        "litdata",
        "trl>=1.20,<1.21",
    ],
    "megatron": [_TORCH, "triton", "transformers", "gigatoken>=0.10,<0.11", "packaging", "einops"],
    "mosaic": [_TORCH, "mosaicml-streaming"],
}
_PYTHONS = {"megatron": "python3.12"}
# No contender should wait on a host that has no part in the job.
_QUIET = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "LITDATA_DISABLE_VERSION_CHECK": "1"}
# Containers often forbid bytecode files. Every process would then compile the editable install anew.
_COMPILED = {"PYTHONDONTWRITEBYTECODE": ""}


def python_of(name: str, work: Path) -> Path:
    """The environment's interpreter. It is installed on first use."""
    folder = work / "environments" / name
    if not (folder / "ready").exists():
        print(f"Installing the environment {name}", file=sys.stderr)
        subprocess.run([_PYTHONS.get(name, sys.executable), "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *_ENVIRONMENTS[name]], check=True)
        # Nothing here uses it, and it fails to import beside a build of torch other than its own.
        subprocess.run(
            [folder / "bin/pip", "uninstall", "--yes", "torchvision"], check=True, capture_output=True
        )
        (folder / "ready").touch()
    return folder / "bin/python"


@dataclass(frozen=True)
class Finished:
    seconds: float
    stdout: str
    peak_bytes: int
    """The most private memory that any one of its processes had. Mapped files do not count."""


def run(*command: object, watch_memory: bool = False) -> Finished:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        os.sync()  # So that nobody pays for the writes of the one before.
        started, peak = time.perf_counter(), 0
        environment = os.environ | _QUIET | _COMPILED
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, env=environment)
        while watch_memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memories = (each.memory_info() for each in (process, *process.children(recursive=True)))
                peak = max(peak, *(memory.rss - memory.shared for memory in memories))
            time.sleep(0.05)
        process.communicate()
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{stderr.read()[-3000:]}")
        return Finished(seconds, stdout.read(), peak)
