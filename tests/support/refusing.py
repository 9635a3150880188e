"""A stand-in for file systems without mmap or flock: the C library's own calls fail, below one folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def compile_library(folder):
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("refusing mmap and flock needs Linux and gcc")
    library = folder / "refusing.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, HERE / "refusing.c"], check=True)

    def environment(below, mmap=0, flock=0):
        return os.environ | {
            "LD_PRELOAD": str(library),
            "REFUSE_FOLDER": f"{Path(below).resolve()}/",
            "REFUSE_MMAP": str(mmap),
            "REFUSE_FLOCK": str(flock),
        }

    return environment


def start(code, environment, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, cwd=HERE, text=True, **pipes)


def finish(process):
    """The JSON that it printed last, and its stderr."""
    printed, errors = process.communicate()
    assert process.returncode == 0, errors
    return json.loads(printed.splitlines()[-1]), errors


def run(code, environment, *arguments):
    return finish(start(code, environment, *arguments))
