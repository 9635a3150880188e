"""Building again: "nothing to do" only when that is certain, and no stale tokens from users' code."""

import json
import os

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from corpora import jsonl, read_manifest, read_texts, run_cli, snapshot, write
from shardmill.pipelines import SOURCE_REGISTRY, BuildShards, build_shards
from shardmill.pipelines.launch.already_built import is_built, with_existing
from shardmill.pipelines.output.workspace import Workspace
from shardmill.pipelines.stages.commit import publish
from shardmill.schemas import BuildError, DataConfig, SourceError
from stages import replace_in_job, run_job, shrink

FILTER = """
from pathlib import Path

BLOCKED = Path(__file__).with_name("blocked").read_text()

def clean(record):
    return None if record["text"] in BLOCKED else record
"""


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


def kill_after_tokenizing(stage):
    if stage == "Tokenize":
        raise Killed


class Blocking:
    def __init__(self, config):
        self.blocked = config.source_options["blocked"]

    def iter_texts(self):
        return (text for text in "abc" if text not in self.blocked.read_text())

    def source_fingerprint(self):
        return "constant"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.jsonl", jsonl("abc"))


@pytest.fixture
def blocked(tmp_path):
    return write(tmp_path / "blocked", b"a")


@pytest.fixture
def code(tmp_path, blocked):
    return write(tmp_path / "clean.py", FILTER.encode())


@pytest.fixture(params=["transform", "plug-in"])
def own(request, code, blocked, monkeypatch):
    """The settings for code of the user's that drops the texts in the file `blocked`."""
    monkeypatch.setitem(SOURCE_REGISTRY, "blocking", Blocking)
    if request.param == "transform":
        return {"transform": f"{code}:clean"}
    return {"data_source": "blocking", "source_options": {"blocked": blocked}}


@pytest.fixture
def launch(stages, source, tmp_path):
    """Does what the launcher does, in this process. Gives the texts reused, or how it found them built."""

    def run(out, after=lambda stage: None, source=source, **settings):
        context, corpus = stages.prepare(source, out, cache_dir=tmp_path / "cache", **settings)
        try:
            context = with_existing(context, context.output.manifest())
            if is_built(context, corpus.listing):
                return "nothing to do"
            run_job(context, corpus, after)
        finally:
            context.output.clean_up()
        return "compared" if context.only_compares else context.output.build_info()["reused_documents"]

    return run


def test_what_the_code_reads_decides_every_later_build(launch, own, blocked, out, tmp_path):
    launch(out, **own)
    blocked.write_text("b")
    assert launch(tmp_path / "other", **own) == 0
    assert read_texts(tmp_path / "other") == ["a", "c"]
    assert read_manifest(tmp_path / "other")["fingerprint"] != read_manifest(out)["fingerprint"]
    for text, left in (("b", ["a", "c"]), ("c", ["a", "b"])):
        blocked.write_text(text)
        launch(out, overwrite=True, **own)
        assert read_texts(out) == left
    assert snapshot(tmp_path / "cache") == {}
    assert not (out / ".shardmill-building").exists()


def test_the_same_command_compares_and_changes_nothing_either_way(launch, own, blocked, out):
    launch(out, **own)
    before = snapshot(out), (out / "build.json").read_bytes()
    assert launch(out, **own) == "compared"
    blocked.write_text("b")
    with pytest.raises(BuildError, match=r"gave other rows.*--overwrite"):
        launch(out, **own)
    assert snapshot(out) == before[0]
    blocked.write_text("a")
    assert launch(out, **own) == "compared"
    assert (snapshot(out), (out / "build.json").read_bytes()) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_unfinished_build_is_resumed_but_not_by_another(launch, own, out, tmp_path, overwrite):
    for folder in (out, tmp_path / "second"):
        with pytest.raises(Killed):
            launch(folder, kill_after_tokenizing, overwrite=overwrite, **own)
    assert launch(tmp_path / "third", overwrite=overwrite, **own) == 0
    assert launch(tmp_path / "second", overwrite=not overwrite, **own) == 0
    assert launch(out, overwrite=overwrite, **own) == 2
    assert snapshot(out) == snapshot(tmp_path / "second") == snapshot(tmp_path / "third")


def test_an_edit_of_the_code_ends_an_unfinished_build(launch, code, out):
    with pytest.raises(Killed):
        launch(out, kill_after_tokenizing, transform=f"{code}:clean")
    code.write_text(FILTER.replace(" in ", " not in "))
    assert launch(out, transform=f"{code}:clean") == 0
    assert read_texts(out) == ["a"]


def test_a_build_that_is_killed_just_after_publishing_is_not_resumed(launch, own, blocked, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "remove_single_use_tokens", kill)
        with pytest.raises(Killed):
            launch(out, overwrite=True, **own)
    blocked.write_text("b")
    launch(out, overwrite=True, **own)
    assert read_texts(out) == ["a", "c"]
    assert not (out / ".shardmill-building").exists()


def test_a_list_that_blocked_everything_can_be_mended(launch, own, blocked, out):
    blocked.write_text("abc")
    with pytest.raises(SourceError, match=r"nothing is left|no document"):
        launch(out, **own)
    blocked.write_text("c")
    launch(out, **own)
    assert read_texts(out) == ["a", "b"]


def test_reuse_transformed_trusts_the_code_until_it_is_edited(launch, code, out, tmp_path):
    settings = {"transform": f"{code}:clean", "reuse_transformed": True}
    launch(out, **settings)
    assert launch(out, **settings) == "nothing to do"
    assert launch(tmp_path / "longer", max_seq_len=128, **settings) == 2
    assert launch(tmp_path / "without", transform=f"{code}:clean") == 0
    assert snapshot(tmp_path / "without") == snapshot(out)
    code.write_text(f"{FILTER}# A comment.")
    assert launch(out, **settings) == "compared"
    code.write_text(FILTER.replace(" in ", " not in "))
    launch(out, overwrite=True, **settings)
    assert read_texts(out) == ["a"]


def test_reuse_transformed_does_not_vouch_for_a_dataset_that_was_built_without_it(launch, code, out):
    launch(out, transform=f"{code}:clean")
    assert launch(out, transform=f"{code}:clean", reuse_transformed=True) == "compared"


def test_a_url_with_no_validator_is_read_every_time(launch, site, out, tmp_path, monkeypatch):
    monkeypatch.setattr("stand_in.etag", lambda data: "")
    url = site.put("a.txt", b"old")
    launch(out, source=url, reuse_transformed=True)
    assert launch(out, source=url, reuse_transformed=True) == "compared"
    with pytest.raises(Killed):
        launch(out, kill_after_tokenizing, source=url)
    site.put("a.txt", b"new")
    with pytest.raises(BuildError, match="gave other rows"):
        launch(out, source=url)
    assert read_texts(out) == ["old"]
    assert snapshot(tmp_path / "cache") == {}


def test_a_touched_file_or_a_lost_report_is_compared(launch, source, out):
    launch(out)
    assert launch(out) == "nothing to do"
    os.utime(source, (1, 1))
    assert launch(out) == "compared"
    (out / "build.json").unlink()
    assert launch(out) == "compared"


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"seed": 1}, "other settings"), ({"where": "text"}, "cleaning"), ({"text_column": "b"}, "another way")],
)
def test_what_the_manifest_contradicts_is_refused_before_the_job(launch, out, change, cause):
    launch(out)
    with pytest.raises(BuildError, match=f"{cause}.*--overwrite"):
        launch(out, kill, **change)


@pytest.mark.integration
@pytest.mark.parametrize("store", ["on_gcs", "on_s3"])
def test_in_an_object_store_a_killed_or_refused_comparison_harms_nothing(
    launch, code, blocked, request, monkeypatch, store
):
    shrink(monkeypatch)
    folder = request.getfixturevalue(store)
    out, settings = f"{folder.url}/out", {"transform": f"{code}:clean"}
    launch(out, **settings)
    before = folder.snapshot("out")
    with monkeypatch.context() as patch:
        replace_in_job(patch, publish.commit, kill)
        with pytest.raises(Killed):
            launch(out, **settings)
    assert before.items() < folder.snapshot("out").items()
    assert launch(out, **settings) == "compared"
    assert folder.snapshot("out") == before

    blocked.write_text("b")
    with pytest.raises(BuildError, match="gave other rows"):
        launch(out, **settings)
    assert folder.snapshot("out") == before
    assert launch(out, overwrite=True, **settings) == 0
    assert folder.snapshot("out").keys() == before.keys()
    assert folder.snapshot("out") != before


@pytest.mark.integration
def test_the_command_follows_the_environment_and_a_library_without_a_version(source, out, tmp_path):
    library = write(tmp_path / "site-packages/suffixes.py", b"SUFFIX = '1'")
    code = write(
        tmp_path / "clean.py",
        b"import os, suffixes\nf = lambda r: {'text': os.environ['PREFIX'] + suffixes.SUFFIX}",
    )
    path = os.pathsep.join([str(library.parent), os.environ.get("PYTHONPATH", "")])

    def run(prefix, *flags):
        words = ["build", source, "--out", out, "--tokenizer=bytes", f"--transform={code}:f", *flags]
        return run_cli(*words, env=os.environ | {"PREFIX": prefix, "PYTHONPATH": path})

    run("x").check_returncode()
    assert json.loads(run("x", "--json").stdout)["compared"]
    refused = run("y")
    assert (refused.returncode, "--overwrite" in refused.stderr, read_texts(out)) == (1, True, ["x1"] * 3)
    run("y", "--overwrite", "--reuse-transformed").check_returncode()
    assert read_texts(out) == ["y1"] * 3
    library.write_text("SUFFIX = '22'")
    run("y", "--overwrite", "--reuse-transformed").check_returncode()
    assert read_texts(out) == ["y22"] * 3


@pytest.mark.integration
def test_a_pipeline_whose_bundles_run_twice_compares_too(source, code, blocked, out):
    config = DataConfig(data_files=source, output_dir=out, tokenizer_path="bytes", transform=f"{code}:clean")

    def run():
        with beam.Pipeline(FnApiRunner(), PipelineOptions(["--direct_runner_bundle_repeat=1"])) as pipeline:
            pipeline | BuildShards(config)

    build_shards(config)
    before = snapshot(out)
    run()
    assert snapshot(out) == before
    blocked.write_text("b")
    with pytest.raises(BuildError, match="gave other rows"):
        run()
    assert snapshot(out) == before
