"""upload, through the real huggingface_hub, to a stand-in on loopback."""

import shutil

import huggingface_hub.constants
import pytest

from corpora import ROOT, read_rows, run_cli, snapshot, write
from hub_writes import TOKEN
from shardmill.loader import ShardReader
from shardmill.pipelines.audit import upload
from shardmill.schemas import ConfigError, DatasetError
from shardmill.schemas.errors import UploadError

NAME = "lab/shards"


@pytest.fixture(autouse=True)
def _logged_in(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.hub)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(upload, "FILES_PER_COMMIT", 4)


@pytest.fixture
def dataset(stages, source, out):
    stages.run(source, out, num_shards=9, val_size=5, cache_dir=out / ".cache")
    write(out / "notes.txt", b"not for anybody else")
    return out


def shared(dataset):
    files = snapshot(dataset).items()
    return {path: data for path, data in files if not path.startswith((".cache", "notes"))}


def on_hub(files):
    return {path: data for path, data in files.items() if path != ".gitattributes"}


def test_an_upload_is_private_and_whole_and_loads(hub, dataset, tmp_path):
    done = run_cli("upload", dataset, NAME)
    assert done.returncode == 0, done.stderr
    assert hub.info[NAME]["private"]
    *_, before, last = hub.history[NAME]
    assert on_hub(last) == shared(dataset)
    assert last.keys() - before.keys() == {"manifest.json"}
    assert not any(str(tmp_path).encode() in data for data in last.values())
    reader = ShardReader(done.stdout.split("'")[1], cache_dir=tmp_path / "shards")
    assert [row["input_ids"].tolist() for row in reader] == [row["input_ids"] for row in read_rows(dataset)]


def test_a_broken_upload_has_no_manifest_and_goes_on_from_there(command, hub, dataset):
    hub.fault = lambda request: (403, {}) if len(hub.large_files) >= 4 and request.method == "PUT" else None
    with pytest.raises(UploadError, match="HTTP 403") as raised:
        command("upload", dataset, NAME)
    assert "cdn-secret" not in str(raised.value)
    assert "manifest.json" not in hub.repos[NAME]

    stored, hub.fault, hub.requests = set(hub.large_files), lambda request: None, []
    command("upload", dataset, NAME)
    assert on_hub(hub.repos[NAME]) == shared(dataset)
    assert {
        request.path.removeprefix("/lfs/") for request in hub.asked("^/lfs/")
    } == hub.large_files.keys() - stored
    commits = len(hub.history[NAME])
    assert command("upload", dataset, NAME, "--json").values["uploaded_files"] == 0
    assert len(hub.history[NAME]) == commits


@pytest.mark.parametrize("fault", [(429, {}), (503, {}), "drop"])
def test_a_commit_that_fails_once_is_tried_again(command, hub, dataset, fault):
    hub.fault = lambda request: (
        fault if "/commit/" in request.path and len(hub.asked("/commit/")) == 2 else None
    )
    command("upload", dataset, NAME)
    assert on_hub(hub.repos[NAME]) == shared(dataset)


def test_another_dataset_is_replaced_only_if_asked_and_never_mixed(command, hub, dataset, stages, source):
    command("upload", dataset, NAME)
    hub.repos[NAME]["LICENSE"], old, commits = b"theirs", shared(dataset), len(hub.history[NAME])
    stages.run(source, dataset, num_shards=2, overwrite=True)
    with pytest.raises(UploadError, match="--overwrite"):
        command("upload", dataset, NAME)
    assert len(hub.history[NAME]) == commits
    command("upload", dataset, NAME, "--overwrite")
    whole = [on_hub(files) for files in hub.history[NAME] if "manifest.json" in files]
    assert whole == [old, shared(dataset) | {"LICENSE": b"theirs"}]


def test_a_card_that_was_edited_on_the_hub_is_not_lost_unasked(command, hub, dataset):
    command("upload", dataset, NAME)
    hub.repos[NAME]["README.md"], commits = b"edited", len(hub.history[NAME])
    with pytest.raises(UploadError, match=r"README\.md"):
        command("upload", dataset, NAME, "--public")
    assert hub.info[NAME]["private"]
    command("upload", dataset, NAME, "--overwrite")
    assert list(map(on_hub, hub.history[NAME][commits:])) == [shared(dataset)]


def test_nothing_becomes_public_unasked(command, hub, dataset):
    hub.repos["lab/open"], hub.info["lab/open"] = {".gitattributes": b""}, {"private": False}
    with pytest.raises(UploadError, match="is public; pass --public"):
        command("upload", dataset, "lab/open")
    assert not hub.large_files
    command("upload", dataset, NAME)
    command("upload", dataset, NAME, "--public")
    assert not hub.info[NAME]["private"]


def test_a_bad_name_too_many_files_or_damage_is_refused_before_any_request(
    command, hub, dataset, monkeypatch
):
    with pytest.raises(ConfigError, match="OWNER/NAME"):
        command("upload", dataset, "shards")
    with monkeypatch.context() as patch:
        patch.setattr(upload, "MAX_FILES_PER_FOLDER", 8)
        with pytest.raises(UploadError, match=r"train/ has \d+ files.*--num-shards"):
            command("upload", dataset, NAME)
    shard = dataset / "train/shard-00008-of-00009.arrow"
    write(shard, shard.read_bytes().replace(b"m\0i\0", b"M\0I\0"))
    with pytest.raises(DatasetError, match="checksum"):
        command("upload", dataset, NAME)
    assert not hub.requests


def test_a_wrong_token_gets_the_remedy(command, dataset, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_reads_only")
    with pytest.raises(UploadError, match="hf auth login") as raised:
        command("upload", dataset, NAME)
    assert "hf_reads_only" not in str(raised.value)


def test_files_that_the_repository_ignores_keep_the_manifest_out(command, hub, dataset):
    hub.repos[NAME], hub.info[NAME] = {".gitignore": b"validation/*"}, {"private": True}
    with pytest.raises(UploadError, match="gitignore"):
        command("upload", dataset, NAME)
    assert "manifest.json" not in hub.repos[NAME]


def test_a_dataset_of_the_first_release_gets_a_card_if_it_has_none(command, hub, tmp_path):
    dataset = shutil.copytree(ROOT / "tests/fixtures/v1/a", tmp_path / "old", ignore=lambda *_: ["README.md"])
    command("upload", dataset, NAME)
    assert b"train/shard-*" in hub.repos[NAME]["README.md"]
