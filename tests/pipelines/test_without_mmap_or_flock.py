"""Building on a file system that refuses mmap or flock."""

import contextlib
import errno
import itertools
import os
import signal
import subprocess

import pytest

from corpora import SHARDMILL, run_cli, snapshot, write
from refusing import run, start
from shardmill.pipelines.storage.disk import Disk
from shardmill.schemas import BuildError
from stages import run_job

pytestmark = pytest.mark.integration

_WARNING = "so a second build into it is not refused: it takes over, and the first one fails"


def test_the_newer_of_two_builds_gives_the_usual_bytes_and_they_can_be_audited(
    refuse, stages, source, tmp_path
):
    usual, mount = tmp_path / "usual", tmp_path / "mount"
    stages.run(source, usual, num_shards=3)
    environment = refuse(mount, mmap=errno.ENODEV, flock=errno.ENOLCK)
    words = ["build", source, "--out", mount / "out", "--tokenizer=bytes", "--workers=1", "--max-seq-len=64"]
    with subprocess.Popen([SHARDMILL, *words], env=environment, stderr=subprocess.PIPE, text=True) as older:
        try:
            while not any(mount.glob("out/.shardmill-building/*/dataset/tokenizer")):
                assert older.poll() is None
            older.send_signal(signal.SIGSTOP)
            newer = run_cli(*words, "--num-shards=3", env=environment)
        finally:
            older.send_signal(signal.SIGCONT)
        errors = older.communicate()[1]
    assert (newer.returncode, newer.stderr.count(_WARNING)) == (0, 1)
    assert (older.returncode, "Traceback" in errors) == (1, False)
    assert f"a newer build has taken {mount}/out over" in errors
    assert snapshot(mount / "out") == snapshot(usual)
    assert not (mount / "out/.shardmill-building").exists()

    assert "is whole" in run_cli("verify", mount / "out", env=environment).stdout
    for dataset in (usual, mount / "out"):
        run_cli("export", dataset, f"--out={dataset}", env=environment).check_returncode()
    assert (mount / "out.bin").read_bytes() == (tmp_path / "usual.bin").read_bytes()


def test_spans_are_read_alone_and_a_missing_file_is_missing(refuse, tmp_path):
    code = """
import json, sys, psutil
from shardmill.pipelines.storage.disk import Disk
before = psutil.Process().io_counters().read_chars
spans = Disk().read_spans([(sys.argv[1], *span) for span in [(3, 7), (5, 5), (999_998, 1_000_009)]])
read = psutil.Process().io_counters().read_chars - before
try:
    Disk().read_spans([(sys.argv[1] + ".gone", 0, 1)])
except FileNotFoundError:
    print(json.dumps([[bytes(span).decode() for span in spans], read]))
"""
    part = write(tmp_path / "part", b"0123456789" * 100_000)
    (spans, read), _ = run(code, refuse(tmp_path, mmap=errno.EINVAL), part)
    assert spans == ["3456", "", "89"]
    assert read < 1000


def test_a_killed_build_blocks_no_other_whatever_the_refusal(refuse, out):
    code = """
import errno, json, os, sys
from shardmill.pipelines.runtime import events
from shardmill.pipelines.output.workspace import Workspace
notes = []
events.listeners.append(lambda note: notes.append(note.text))
for name in sys.argv[2:]:
    os.environ["REFUSE_FLOCK"] = str(getattr(errno, name))
    workspace = Workspace(sys.argv[1], f"{name}{os.getpid()}")
    with workspace.locked():
        workspace.enter()
        workspace.take_over()
        print(json.dumps(notes), flush=True)
        sys.stdin.read()
"""
    with start(code, refuse(out), out, "ENOSYS") as killed:
        killed.stdout.readline()
        killed.kill()
    # As filelock's soft lock would leave it, on a machine that cannot be asked whether the process lives.
    write(out / ".shardmill-building/lock", b"1\nanother-machine\n")
    notes, errors = run(code, refuse(out), out, "ENOSYS", "ENOLCK", "EOPNOTSUPP")
    assert [_WARNING in note for note in notes] == [True] * 3
    assert errors == ""
    assert os.listdir(out) == []


@pytest.mark.parametrize("newer_has_ended", [True, False])
def test_a_build_that_stalls_before_any_rename_or_deletion_harms_no_newer_one(
    stages, tmp_path, newer_has_ended
):
    """It wakes when the newer build has ended, or has put all but the manifest in place."""
    options = {"overwrite": True, "cache_dir": tmp_path / "cache"}
    old, new = (write(tmp_path / f"{name}/a.txt", name.encode() * 100) for name in ("old", "new"))
    stages.run(new, tmp_path / "expected", num_shards=3)

    def overtake(out):
        stages.run(new, out, num_shards=3, **options)
        if not newer_has_ended:
            (out / "manifest.json").replace(tmp_path / "manifest.json")

    for step in itertools.count():
        out, calls = tmp_path / f"{step}", itertools.count()
        stages.run(new, out, num_shards=3, **options)
        context, corpus = stages.prepare(old, out, num_shards=2, **options)

        def stalling(original, out=out, calls=calls, step=step):
            def call(*paths, **options):
                changes_output = any(_is_published(out, each) for each in paths)
                if changes_output and next(calls) == step:
                    overtake(out)
                return original(*paths, **options)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(os, name, stalling(getattr(os, name)))
            try:
                run_job(context, corpus)
            except BuildError as error:
                outcome = str(error)
            else:
                break
        assert "a newer build has taken" in outcome
        with contextlib.suppress(BuildError):
            context.output.clean_up()
        if not newer_has_ended:
            (tmp_path / "manifest.json").replace(out / "manifest.json")
        published = {path: data for path, data in snapshot(out).items() if _is_published(out, out / path)}
        assert published == snapshot(tmp_path / "expected")
    assert step > 8


def _is_published(out, path):
    return str(path).startswith(f"{out}/") and ".shardmill-building" not in str(path)


def test_a_write_outlasts_another_build_that_tidies_the_cache(tmp_path, monkeypatch):
    def tidied_first(*paths):
        monkeypatch.undo()
        Disk().delete_folder(str(tmp_path / "unfinished"))
        os.replace(*paths)

    monkeypatch.setattr(os, "replace", tidied_first)
    Disk().write(str(tmp_path / "part"), iter([b"a", b"b"]), staging=str(tmp_path / "unfinished"))
    assert (tmp_path / "part").read_bytes() == b"ab"


def test_hugging_faces_cache_works_without_locks(refuse, site, tmp_path):
    code = """
import errno, json, os
from pathlib import Path
from huggingface_hub import hf_hub_download
from shardmill.pipelines.storage.library_locks import optional_locks
found = []
for name in ("ENOLCK", "ENOSYS", "EOPNOTSUPP"):
    os.environ["REFUSE_FLOCK"] = str(getattr(errno, name))
    with optional_locks():
        found.append(Path(hf_hub_download("me/notes", name, repo_type="dataset")).read_text())
print(json.dumps(found))
"""
    names = ["ENOLCK", "ENOSYS", "EOPNOTSUPP"]
    site.repos["me/notes"] = {name: name.encode() for name in names}
    found, errors = run(code, refuse(tmp_path) | {"HF_ENDPOINT": site.hub, "HF_HOME": str(tmp_path)})
    assert found == names
    assert "SoftFileLock" not in errors
