"""upload, through the real huggingface_hub, to a stand-in on loopback."""

import re
import shutil

import huggingface_hub.constants
import pytest

from corpora import ROOT, read_manifest, read_rows, run_cli, snapshot, write
from hub_writes import TOKEN
from partitions import OPTIONS, write_labelled
from shardmill.loader import ShardReader, ShardStream
from shardmill.pipelines.audit import upload
from shardmill.schemas import ConfigError, DatasetError
from shardmill.schemas.errors import UploadError

NAME = "lab/shards"
THEIRS = dict.fromkeys(
    ("LICENSE", "tokenizer/train.py", "dropped/why.md", "v0/shard-0-of-1.arrow", "v0/tail.arrow"), b"theirs"
)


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
    hub.repos[NAME] |= THEIRS
    old, commits = shared(dataset), len(hub.history[NAME])
    stages.run(source, dataset, num_shards=2, overwrite=True)
    with pytest.raises(UploadError, match="--overwrite"):
        command("upload", dataset, NAME)
    assert len(hub.history[NAME]) == commits
    command("upload", dataset, NAME, "--overwrite")
    whole = [on_hub(files) for files in hub.history[NAME] if "manifest.json" in files]
    assert whole == [old, shared(dataset) | THEIRS]


def test_files_that_no_manifest_lists_are_in_nobodys_way(command, hub, dataset):
    hub.repos[NAME], hub.info[NAME] = dict(THEIRS), {"private": True}
    command("upload", dataset, NAME)
    assert hub.repos[NAME] == shared(dataset) | THEIRS


@pytest.mark.parametrize("commits", [1, 2, 4, 5])
def test_an_interrupted_overwrite_still_removes_the_old_files(command, hub, dataset, stages, source, commits):
    command("upload", dataset, NAME)
    hub.repos[NAME] |= THEIRS
    stages.run(source, dataset, num_shards=2, overwrite=True)
    last = len(hub.history[NAME]) + commits
    hub.fault = lambda request: (403, {}) if len(hub.history[NAME]) == last else None
    with pytest.raises(UploadError, match="HTTP 403"):
        command("upload", dataset, NAME, "--overwrite")
    assert "manifest.json" not in hub.repos[NAME]
    hub.fault = lambda request: None
    command("upload", dataset, NAME, "--overwrite")
    assert on_hub(hub.repos[NAME]) == shared(dataset) | THEIRS


def test_a_manifest_that_is_not_ours_is_never_replaced(command, hub, dataset):
    hub.repos[NAME], hub.info[NAME] = {"manifest.json": b'{"icons": []}'}, {"private": True}
    with pytest.raises(UploadError, match=r"(?s)not a shardmill manifest.*will not be replaced"):
        command("upload", dataset, NAME, "--overwrite")
    assert not hub.history[NAME]


def test_a_readme_that_is_no_card_stays_private(command, hub, stages, source, out):
    notes = write(out / "README.md", b"---\ntags: [shardmill]\n---\nPrivate notes on shardmill")
    stages.run(source, out)
    command("upload", out, NAME)
    assert not any(b"Private notes" in data for files in hub.history[NAME] for data in files.values())
    assert b"train/shard-*" in hub.repos[NAME]["README.md"]
    assert notes.read_bytes().endswith(b"Private notes on shardmill")


@pytest.mark.parametrize("fixture", ["v1/pad", "v2/chat"])
@pytest.mark.parametrize("last_line", [b"<!--", b"Its fingerprint"])
def test_an_edited_card_of_any_release_is_sent(command, hub, tmp_path, fixture, last_line):
    card = shutil.copytree(ROOT / "tests/fixtures" / fixture, tmp_path / "old") / "README.md"
    before, mark, after = card.read_bytes().partition(last_line)
    write(card, before + b"My words\n" + (mark + after if last_line == b"<!--" else b""))
    command("upload", card.parent, NAME)
    _, header, text = hub.repos[NAME]["README.md"].split(b"---\n", 2)
    assert text == card.read_bytes().split(b"---\n", 2)[2]
    assert re.findall(rb"config_name: (\w+)", header) == [b"not_for_training", b"sources"]


def test_an_edited_card_of_an_earlier_dataset_is_not_sent(command, hub, dataset, stages, source):
    card = write(dataset / "README.md", (dataset / "README.md").read_bytes() + b"My words")
    old = read_manifest(dataset)["fingerprint"]
    new = stages.run(source, dataset, max_samples=50, overwrite=True).manifest.fingerprint
    with pytest.raises(UploadError, match=f"describes an earlier dataset, {old}.* to {new}"):
        command("upload", dataset, NAME)
    assert not hub.requests
    card.write_text(card.read_text().replace(old, new))
    command("upload", dataset, NAME)
    assert hub.repos[NAME]["README.md"].endswith(b"My words")


def test_benchmark_text_and_a_secret_that_0_2_stored_are_not_sent_unasked(command, hub, tmp_path):
    dataset = shutil.copytree(ROOT / "tests/fixtures/leaky", tmp_path / "old")
    assert command("verify", dataset).status == 0
    assert "ANSWER42" in command("inspect", dataset, "--dropped", "--json").text
    with pytest.raises(UploadError, match=r"examples\.json quotes the benchmarks.*--allow-benchmark-text"):
        command("upload", dataset, NAME, "--overwrite", "--public")
    with pytest.raises(UploadError, match=r"README\.md has the password or query of .*exam\.jsonl") as raised:
        command("upload", dataset, NAME, "--allow-benchmark-text")
    assert "SECRET" not in str(raised.value)
    assert not hub.requests
    write(dataset / "README.md", (dataset / "README.md").read_bytes().replace(b"?token=SECRET", b""))
    command("upload", dataset, NAME, "--allow-benchmark-text")
    assert on_hub(hub.repos[NAME]) == snapshot(dataset)


def test_a_refusal_of_xets_write_token_is_named_and_not_tried_again(hub, dataset, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "false")
    monkeypatch.setenv("HF_XET_DATA_DEFAULT_CAS_ENDPOINT", hub.cdn)
    hub.fault = lambda request: (403, {}) if "xet-write-token" in request.path else None
    done = run_cli("upload", dataset, NAME)
    assert done.returncode == 1
    assert "HTTP 403; check that your token may write" in done.stderr
    assert len(hub.asked("xet-write-token")) == 1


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


def test_all_partitions_are_sent_and_load_together_or_alone(command, stages, hub, tmp_path, out):
    stages.run(write_labelled(tmp_path)[0], out, dedup="exact", **OPTIONS)
    with pytest.raises(UploadError, match="upload the whole"):
        command("upload", out / "web", NAME)
    text = command("upload", out, NAME).text
    assert on_hub(hub.history[NAME][-1]) == snapshot(out)
    url, cache_dir = text.split("'")[1], tmp_path / "shards"
    assert [batch["input_ids"].tolist() for batch in ShardStream(url, 1, cache_dir=cache_dir)] == [
        batch["input_ids"].tolist() for batch in ShardStream(out, 1)
    ]
    reader = ShardReader(f"{url}/code/all/low", cache_dir=cache_dir)
    assert [row["input_ids"].tolist() for row in reader] == [
        row["input_ids"].tolist() for row in ShardReader(out / "code/all/low")
    ]
