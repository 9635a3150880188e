import shutil
import subprocess
import tomllib

import pytest

from corpora import ROOT, write


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    modules = (path for name in ("schemas", "loader", "pipelines") for path in (ROOT / name).rglob("*.py"))
    assert set(listed) == {".".join(("shardmill", *path.relative_to(ROOT).parent.parts)) for path in modules}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ([], ["demo", "--out", "out/demo"]),
        (["DATASET=../my data/*.jsonl"], ["../my data/*.jsonl", "--out", "out/my data/_.jsonl"]),
        (["DATASET=a'$(b)`c`;\"", "OUT=o $x"], ["a'$(b)`c`;\"", "--out", "o $x"]),
        (
            ["TOKENIZER=bytes", "MAX_SEQ_LEN=64", "ARGS=--seed 1"],
            ["demo", "--out", "out/demo", "--tokenizer", "bytes", "--max-seq-len", "64", "--seed", "1"],
        ),
        (
            ["DATASET=https://me:pw@host/a.gz?sig=x"],
            ["https://me:pw@host/a.gz?sig=x", "--out", "out/host/a.gz"],
        ),
        (["ARGS=--config c.yaml"], ["--config", "c.yaml"]),
        (
            ["DATASET=c4", "OUT=gs://b/c4", "RUNNER=DataflowRunner", "PROJECT=p", "REGION=r"],
            ["c4", "--out", "gs://b/c4", "--runner", "DataflowRunner", "--", "--project=p", "--region=r"],
        ),
        (
            ["PROJECT=p", "ARGS=--seed 1 -- --num_workers=9"],
            ["demo", "--out", "out/demo", "--seed", "1", "--", "--num_workers=9", "--project=p"],
        ),
    ],
)
def test_make_hands_its_variables_over_as_text(tmp_path, variables, words):
    shutil.copy(ROOT / "Makefile", tmp_path)
    write(tmp_path / ".venv/bin/shardmill", b'#!/bin/sh\nprintf "%s\\n" "$@"\n').chmod(0o755)
    command = [
        "make",
        "--silent",
        *(f"--old-file=.venv/{name}.ready" for name in ("build", "gcp")),
        "shards",
        *variables,
    ]
    environment = {"PATH": "/usr/bin:/bin", "OUT": "from the environment"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.splitlines() == ["build", *words]
