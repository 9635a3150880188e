"""Publishing, with other builds, twins and failures in the way, on a disk and in an object store."""

import itertools
from types import SimpleNamespace

import pytest

from corpora import snapshot, write
from shardmill.pipelines.stages.commit import publish
from shardmill.pipelines.storage.disk import Disk
from shardmill.pipelines.storage.objects import ObjectStore
from shardmill.schemas import BuildError
from stages import replace_in_job, run_job

# A test builds several times for each step of a publication.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.integration)])
def place(request, tmp_path):
    """`url(name)` of a folder, and its `files(name)`."""
    if request.param == "disk":
        return SimpleNamespace(
            url=lambda name: tmp_path / name, files=lambda name: snapshot(tmp_path / name), kind=Disk
        )
    folder = request.getfixturevalue("on_s3")
    return SimpleNamespace(url=lambda name: f"{folder.url}/{name}", files=folder.snapshot, kind=ObjectStore)


@pytest.fixture
def corpora(stages, tmp_path):
    """Two corpora whose datasets have the same names and sizes, and those datasets."""
    found = {}
    for name in ("old", "new"):
        source = write(tmp_path / f"{name}/a.txt", name.encode() * 100)
        stages.run(source, tmp_path / f"{name}/dataset", num_shards=2)
        found[name] = SimpleNamespace(source=source, files=snapshot(tmp_path / f"{name}/dataset"))
    return SimpleNamespace(**found)


def before_change(patch, kind, number, action):
    """Call `action` once, just before this many changes to storage have been made, one file at a time."""
    counter = itertools.count()

    def watch(name, original):
        def watched(self, first, *args, **options):
            for each in [first] if name == "write" else [[item] for item in first]:
                if next(counter) == number:
                    action()
                original(self, each, *args, **options)

        patch.setattr(kind, name, watched)

    for name in ("write", "transfer", "delete"):
        watch(name, getattr(kind, name))


def published(files):
    return {path: data for path, data in files.items() if not path.startswith(".shardmill-building/")}


class Killed(BaseException):
    pass


def test_after_a_kill_at_any_step_a_manifest_names_the_right_files(stages, place, corpora, tmp_path):
    def kill():
        raise Killed

    options = {"num_shards": 2, "overwrite": True, "cache_dir": tmp_path / "cache"}
    seen = []
    for step in itertools.count():
        out = place.url(f"{step}")
        stages.run(corpora.old.source, out, **options)
        context, corpus = stages.prepare(corpora.new.source, out, **options)
        with pytest.MonkeyPatch.context() as patch:
            before_change(patch, place.kind, step, kill)
            try:
                run_job(context, corpus)
                break
            except Killed:
                files = published(place.files(f"{step}"))
        seen.append([corpora.old.files, corpora.new.files].index(files) if "manifest.json" in files else None)
        stages.run(corpora.new.source, out, **options)
        assert place.files(f"{step}") == corpora.new.files
    assert [state for state, _ in itertools.groupby(seen)] == [0, None, 1]


def test_a_build_that_is_overtaken_at_any_step_spoils_nothing(stages, place, corpora, tmp_path):
    options = {"num_shards": 2, "overwrite": True, "cache_dir": tmp_path / "cache"}
    for step in itertools.count():
        out, newer = place.url(f"{step}"), []
        context, corpus = stages.prepare(corpora.old.source, out, **options)
        with pytest.MonkeyPatch.context() as patch:
            before_change(
                patch,
                place.kind,
                step,
                lambda out=out, newer=newer: newer.append(stages.run(corpora.new.source, out, **options)),
            )
            try:
                run_job(context, corpus)
            except BuildError as error:
                newer.append(str(error))
                context.output.clean_up()
        if not newer:
            break
        assert place.files(f"{step}") == corpora.new.files
        assert all("a newer build has taken" in message for message in newer[1:])
    assert step > 8


@pytest.mark.integration
def test_a_twin_of_the_commit_at_any_step_gives_no_wrong_dataset(stages, on_s3, corpora, tmp_path):
    options = {"num_shards": 2, "overwrite": True, "cache_dir": tmp_path / "cache"}

    ran, original = [], publish.begin_commit

    def whole_commit(context, built):
        draft = original(context, built)
        for moves in publish.list_copies(context, draft):
            publish.copy_files(context, moves)
        return publish.commit(context, draft)

    def with_a_twin(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            before_change(patch, ObjectStore, step, lambda: ran.append(whole_commit(*arguments)))
            whole_commit(*arguments)
        return original(*arguments)

    failures = []
    for step in itertools.count():
        stages.run(corpora.old.source, f"{on_s3.url}/{step}", **options)
        ran.clear()
        try:
            with pytest.MonkeyPatch.context() as patch:
                replace_in_job(patch, original, with_a_twin)
                stages.run(corpora.new.source, f"{on_s3.url}/{step}", **options)
        except BuildError:  # The twin ran between a look at the old manifest and its deletion.
            failures.append(step)
            assert "manifest.json" not in on_s3.names(f"{step}")
            stages.run(corpora.new.source, f"{on_s3.url}/{step}", **options)
        assert on_s3.snapshot(f"{step}") == corpora.new.files
        if not ran:
            break
    assert len(failures) <= 1
    assert step > 8


def test_a_dataset_that_appears_meanwhile_is_not_replaced_unasked(stages, place, corpora, monkeypatch):
    late = stages.prepare(corpora.new.source, place.url("out"), num_shards=2)
    with monkeypatch.context() as patch:  # The first build had taken over before the second one came.
        patch.setattr("shardmill.pipelines.output.workspace.Workspace.take_over", lambda self: None)
        stages.run(corpora.old.source, place.url("out"), num_shards=2)
    with pytest.raises(BuildError, match="--overwrite"):
        run_job(*late)
    assert published(place.files("out")) == corpora.old.files


def test_a_shard_that_arrives_short_is_not_published(stages, place, corpora, monkeypatch):
    original = place.kind.write

    def lossy(self, location, chunks, *args, **options):
        original(self, location, chunks[:-1] if "shard-00001" in location else chunks, *args, **options)

    stages.run(corpora.old.source, place.url("out"), num_shards=2)
    monkeypatch.setattr(place.kind, "write", lossy)
    with pytest.raises(BuildError, match=r"shard-00001-of-00002.arrow has .* bytes"):
        stages.run(corpora.new.source, place.url("out"), num_shards=2, overwrite=True)
    assert published(place.files("out")) == corpora.old.files
