"""A training environment of old packages, into which the base install then goes."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata

from filelock import FileLock
from packaging.requirements import Requirement

from corpora import ROOT

TRAINING = ["transformers==4.57.*", "huggingface-hub==0.34.0", "accelerate==1.10.*", "torch==2.13.0"]
# These are large, so they are linked from the tests' own environment.
BORROWED = ("torch", "sympy", "mpmath", "networkx")


def requirements():
    """The versions of each package that the base install accepts on this Python."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    required = (each for each in map(Requirement, listed) if not each.marker or each.marker.evaluate())
    return {each.name: each.specifier for each in required}


def floors():
    return {
        name: next(bound.version for bound in bounds if bound.operator == ">=")
        for name, bounds in requirements().items()
    }


def shared_environment(basetemp):
    """Made once for all of pytest's processes. Its versions.json has the packages before and after ours."""
    folder = (basetemp.parent if "PYTEST_XDIST_WORKER" in os.environ else basetemp) / "old-environment"
    with FileLock(f"{folder}.lock"):
        if not (folder / "versions.json").exists():
            _make(folder)
    return folder


def _make(folder):
    venv.create(folder, clear=True, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    _borrow(folder / "borrowed")
    (packages / "borrowed.pth").write_text(str(folder / "borrowed"))

    def pip(*words):
        command = [sys.executable, "-m", "pip", "--python", folder / "bin/python", *words]
        return subprocess.check_output(command, cwd=folder)

    def versions():
        return {each["name"].lower(): each["version"] for each in json.loads(pip("list", "--format=json"))}

    # Some of the floors have no wheels for later Pythons.
    oldest = [f"{name}=={version}" for name, version in floors().items() if sys.version_info < (3, 12)]
    pip("install", "--no-compile", *TRAINING, *oldest)
    before = versions()
    pip("install", "--no-compile", _wheel(folder))
    (folder / "versions.json").write_text(json.dumps({"before": before, "after": versions()}))


def _borrow(folder):
    folder.mkdir()
    for package in map(metadata.distribution, BORROWED):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (folder / name).symlink_to(package.locate_file(name))


def _wheel(folder):
    """From a copy, since setuptools writes into the tree that it builds."""
    source = folder / "source"
    for name in ("schemas", "loader", "pipelines"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", folder]
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, source], check=True)
    return next(folder.glob("shardmill-*.whl"))
