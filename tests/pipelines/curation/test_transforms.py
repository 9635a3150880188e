"""--transform: users' own functions."""

import functools
import os
import pickle
import random
import subprocess
import sys
import threading
import uuid

import pytest

from corpora import build, jsonl, read_manifest, read_texts, run_cli, write
from shardmill.schemas import BuildError, ConfigError, SourceError

CLEAN = b"""
import os

def clean(record):
    from words import suffix

    return None if record["text"] == "b" else {"text": record["text"] + suffix.SUFFIX}
"""


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.jsonl", jsonl("abc"))


@pytest.fixture
def code(tmp_path):
    write(tmp_path / "code/words/suffix.py", b"SUFFIX = '1'")
    return write(tmp_path / "code/clean.py", CLEAN)


@pytest.mark.integration
def test_editing_a_function_or_a_module_that_it_imports_never_reuses_tokens(source, code, out):
    words = ["build", source, "--tokenizer=bytes", "--out", out, f"--transform={code}:clean"]
    assert run_cli(*words).returncode == 0
    assert (read_texts(out), read_manifest(out)["counts"]["skipped"]) == (["a1", "c1"], {"transform": 1})
    assert "building it again gave the same rows" in run_cli(*words).stdout
    assert run_cli("verify", out, "--source").returncode == 0

    write(code.parent / "words/suffix.py", b"SUFFIX = '2'")
    assert "--overwrite" in run_cli(*words).stderr
    checked = run_cli("verify", out, "--source")
    assert (checked.returncode, "code is not what it was" in checked.stderr) == (1, True)
    assert run_cli(*words, "--overwrite").returncode == 0
    assert read_texts(out) == ["a2", "c2"]


def test_a_worker_needs_none_of_the_users_files(stages, source, code, out, tmp_path):
    context, _ = stages.prepare(source, out, transform=f"{code}:clean")
    code.parent.rename(tmp_path / "gone")
    script = (
        "import pickle, sys; step = pickle.load(sys.stdin.buffer); "
        "print(step({step.columns[1]: {'text': 'a'}}))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(context.steps.transforms), capture_output=True
    )
    assert done.stdout == b"{'text': 'a1'}\n", done.stderr


def test_a_worker_that_serves_two_builds_runs_the_file_anew_for_each(stages, source, tmp_path):
    code = write(tmp_path / "count.py", b"seen = []\nf = lambda r: seen.append(r) or {'text': len(seen)}")
    steps = [
        stages.prepare(source, tmp_path / name, transform=f"{code}:f")[0].steps.transforms for name in "ab"
    ]
    script = (
        "import pickle, sys\nfor step in pickle.load(sys.stdin.buffer): print(step({step.columns[1]: {}}))"
    )
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(steps), capture_output=True)
    assert done.stdout == b"{'text': 1}\n" * 2, done.stderr


def test_one_process_sees_each_edit_of_a_module_that_is_imported_late_or_by_a_computed_name(
    stages, source, code, out, monkeypatch
):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write(
        code, CLEAN.replace(b'record["text"] +', b"PREFIX +") + b"PREFIX = __import__('pre' + 'fix').PREFIX"
    )
    for prefix, suffix in ("x1", "x2", "y2", "z2"):
        write(code.parent / "prefix.py", f"PREFIX = {prefix!r}{' ' * ord(prefix)}".encode())
        # With the same size and time, Python would use its cached bytecode.
        os.utime(write(code.parent / "words/suffix.py", f"SUFFIX = {suffix!r}".encode()), (0, 0))
        stages.run(source, out, transform=f"{code}:clean", overwrite=True, reuse_transformed=True)
        assert read_texts(out) == [prefix + suffix] * 2


def test_the_manifest_is_the_same_wherever_the_code_lies(stages, source, code, tmp_path, monkeypatch):
    first = stages.run(source, tmp_path / "first", transform=f"{code}:clean").manifest
    monkeypatch.chdir(code.parent.rename(tmp_path / "moved"))
    assert stages.run(source, tmp_path / "second", transform="clean.py:clean").manifest == first
    assert [(step.step, step.value) for step in first.recipe] == [("transform", "clean.py:clean")]


def test_callables_run_in_order_in_other_processes_and_their_values_key_the_cache(source, out):
    def add(suffix, record):
        return {"text": record["text"] + suffix, "pid": os.getpid()}

    launcher = os.getpid()
    for suffix in "12":
        steps = [functools.partial(add, suffix), lambda record: None if record["pid"] == launcher else record]
        build(source, out, transform=steps, workers=2, overwrite=True, reuse_transformed=True)
        assert read_texts(out) == [f"{text}{suffix}" for text in "abc"]


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (lambda: 1 / 0, r"raised ZeroDivisionError: division by zero \(test_transforms.py, line \d+\)"),
        (sys.exit, "raised SystemExit"),
        (lambda: "text", "returned a str"),
    ],
)
def test_a_failure_names_the_record_and_obeys_on_error(stages, source, tmp_path, failing, message):
    def transform(record):
        return failing() if record["text"] == "b" else record

    options = {"transform": transform, "cache_dir": tmp_path / "cache"}
    done = stages.run(source, tmp_path / "skipping", on_error="skip", **options)
    assert done.manifest.counts.skipped == {"transform": 1}
    assert [(bad.record, bad.reason) for bad in done.manifest.bad_records] == [(2, "transform")]
    assert "failed on 1 record" in done.warnings[0]
    with pytest.raises(SourceError, match=f"a.jsonl, line 2: --transform .* {message}"):
        stages.run(source, tmp_path / "failing", **options)


def test_a_missing_library_is_never_taken_for_a_bad_record(stages, source, out):
    with pytest.raises(BuildError, match="No module named 'no_such_library'"):
        stages.run(source, out, transform=lambda record: __import__("no_such_library"), on_error="skip")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}", "FILE.py:NAME"),
        ("{}:absent", "no attribute 'absent'"),
        ("{}:os", "no function"),
        ("x.py:f", "cannot read"),
    ],
)
def test_a_wrong_name_is_refused(stages, source, code, out, name, message):
    with pytest.raises(ConfigError, match=message):
        stages.run(source, out, transform=name.format(code))


def test_a_function_that_cannot_travel_is_refused(stages, source, out):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent to a worker"):
        stages.run(source, out, transform=lambda record: lock and record)


@pytest.mark.parametrize("effect", ["changes the text", "drops some", "remembers what it has seen"])
def test_a_transform_whose_result_varies_stops_the_build(stages, tmp_path, texts, out, effect):
    source = write(tmp_path / "a.jsonl", jsonl(texts))
    rng, seen = random.Random(0), set()
    functions = {
        "changes the text": lambda record: {"text": record["text"] + rng.choice("ab")},
        "drops some": lambda record: record if rng.random() < 0.9 else None,
        "remembers what it has seen": lambda record: (
            None if record["text"] in seen else seen.add(record["text"]) or record
        ),
    }
    with pytest.raises(ConfigError, match=r"--transform gave .* for the same record"):
        stages.run(source, out, transform=functions[effect], dedup="exact", val_fraction=0.1, on_error="skip")


def test_a_transform_may_change_its_record_and_add_a_column_that_varies(stages, tmp_path, texts, out):
    def shout(record):
        record["text"] += "!"
        return record | {"id": uuid.uuid4()}

    stages.run(write(tmp_path / "a.jsonl", jsonl(texts)), out, transform=shout)
    assert read_texts(out) == [f"{text}!" for text in texts]


def test_hashes_are_the_same_in_every_worker_and_build(tmp_path):
    source = write(tmp_path / "a.jsonl", jsonl("abc"))
    for name in "xy":
        build(source, tmp_path / name, transform=lambda record: {"text": str(hash(record["text"]))})
    assert read_texts(tmp_path / "x") == read_texts(tmp_path / "y")
