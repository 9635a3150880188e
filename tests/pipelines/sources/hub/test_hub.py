"""Hub datasets, through the real client libraries, from a stand-in on loopback."""

import collections
import json
import lzma
import os
import subprocess
import threading

import pytest

from corpora import ROOT, build, jsonl, make_texts, read_manifest, read_texts, run_cli, snapshot, write
from layouts import (
    C4_FILES,
    REDPAJAMA,
    REDPAJAMA_FILES,
    REDPAJAMA_ROOT,
    card,
    content,
    repo,
    tar,
    texts_of,
    zipped,
)
from shardmill.pipelines import HFStreamTextSource, source_fingerprint_from_config
from shardmill.schemas import DataConfig, SourceError, apply_to_config, list_presets, resolve_preset


@pytest.mark.parametrize(("name", "kept"), [("lab/exam", ["c"]), ("hf://lab/exam/maths", ["b", "c"])])
def test_a_benchmark_on_the_hub_is_read_in_every_configuration(hub, stages, tmp_path, out, name, kept):
    texts = {letter: " ".join([letter] * 9) for letter in "abc"}
    files = {
        "maths/test.jsonl": jsonl([texts["a"]], "question"),
        "law/dev.csv": f"q,n\n{texts['b']},1".encode(),
    }
    hub.repos["lab/exam"] = files | {"README.md": texts["c"].encode()}
    stages.run(write(tmp_path / "a.jsonl", jsonl(texts.values())), out, decontaminate=name)
    assert [text[0] for text in read_texts(out)] == kept


def redpajama_paths(subset):
    return [f"{subset}/{name}" for name in REDPAJAMA_FILES[subset]]


TRAINING_FILES = {
    "c4": C4_FILES,
    "pile": ["train/00.jsonl.zst", "train/01.jsonl.zst"],
    "fineweb": ["sample/10BT/000_00000.parquet"],
    "fineweb-edu": ["sample/10BT/000_00000.parquet"],
    "tinystories": ["data/train-00000-of-00004-2d5a.parquet"],
} | {f"redpajama/{subset}": redpajama_paths(subset) for subset in REDPAJAMA_FILES}


@pytest.mark.integration
@pytest.mark.parametrize("preset", list_presets(), ids=lambda preset: preset.preset_name)
def test_every_preset_builds(hub, out, preset, monkeypatch):
    if preset.dataset_config == "book":
        monkeypatch.setenv("RED_PAJAMA_DATA_DIR", f"{hub.cdn}/{REDPAJAMA_ROOT}/")
    config = DataConfig()
    apply_to_config(config, preset)
    build([], out, **config.model_dump(exclude_unset=True))
    assert read_texts(out) == texts_of(*TRAINING_FILES[preset.preset_name])


@pytest.mark.integration
def test_make_shards_builds_redpajama_arxiv(hub, out):
    command = ["make", "--old-file=.venv/build.ready", "shards", "DATASET=redpajama/arxiv", "TOKENIZER=bytes"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    subprocess.run([*command, f"OUT={out}", "MAX_TOKENS=10B"], cwd=ROOT, env=environment, check=True)
    assert read_texts(out) == texts_of(*redpajama_paths("arxiv"))
    assert read_manifest(out)["settings"]["max_tokens"] == 10**10


@pytest.mark.parametrize(
    ("name", "path"), [("pile", "val.jsonl.zst"), ("c4", "en/c4-validation.00000-of-00008.json.gz")]
)
@pytest.mark.integration
def test_a_presets_validation_split_builds(hub, out, name, path):
    build([], out, dataset_name=name, dataset_split=resolve_preset(name).validation_split)
    assert read_texts(out) == texts_of(path)


def test_a_trial_of_c4_touches_few_of_its_files(hub, out, monkeypatch):
    path = C4_FILES[0]
    hub.repos["allenai/c4"][path] = content(path) * 5000
    monkeypatch.setattr("shardmill.pipelines.sources.tasks.piece_size", lambda file: 2**18)
    manifest = build([], out, dataset_name="c4", max_samples=5)
    assert read_texts(out) == texts_of(path, path)[:5]
    assert manifest.source.files == 1
    assert {request.path for request in hub.asked("^/blobs/")} == {f"/blobs/allenai/c4/{path}"}


@pytest.mark.integration
def test_faults_change_no_byte_and_workers_make_no_listing_calls(hub, tmp_path, monkeypatch):
    paths = ["a.jsonl", "b.jsonl.gz", "c.jsonl.zst", "d.jsonl"]
    hub.repos["me/corpus"] = repo(paths, {"default": {"train": "*.jsonl*"}})
    build([], tmp_path / "quiet", dataset_name="me/corpus", remove_cache=True)
    listing_calls = len(hub.asked("^/api/datasets"))

    faults = [(429, {"RateLimit": '"api";r=0;t=0'}), (503, {}), "drop", "stall", "no-range drop", "no-range"]
    seen, turns, lock = collections.Counter(), iter(range(10**6)), threading.Lock()

    def fault(request):
        with lock:  # Each address fails once at the Hub, and three times at the CDN.
            seen[request.path] += 1
            spoil = seen[request.path] <= (3 if request.host == "cdn" else 1)
            return faults[next(turns) % len(faults)] if spoil else None

    monkeypatch.setenv("HF_HOME", str(tmp_path / "other"))
    hub.fault = fault
    build([], tmp_path / "stormy", dataset_name="me/corpus", read_timeout=1, remove_cache=True)
    assert snapshot(tmp_path / "stormy") == snapshot(tmp_path / "quiet")
    assert next(turns) > 2 * len(faults)

    hub.fault, hub.requests = lambda request: None, []
    monkeypatch.setenv("HF_HOME", str(tmp_path / "third"))
    monkeypatch.setattr("shardmill.pipelines.sources.tasks.piece_size", lambda file: 40)
    build([], tmp_path / "many", dataset_name="me/corpus", workers=3)
    assert snapshot(tmp_path / "many") == snapshot(tmp_path / "quiet")
    assert len(hub.asked(r"^/blobs/.*a\.jsonl")) > 5
    assert len(hub.asked("^/api/datasets")) == listing_calls


def test_the_token_goes_to_the_hub_only_and_is_written_nowhere(hub, out, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    done = run_cli(
        "build", "hf://datasets/allenai/c4@v1/realnewslike/*.gz", "--out", out, "--tokenizer", "bytes"
    )
    assert read_texts(out) == texts_of("realnewslike/c4-train.00000-of-00512.json.gz")
    sent = {(request.host, request.headers.get("Authorization")) for request in hub.asked("/allenai/")}
    assert sent == {("hub", "Bearer hf_secret"), ("cdn", None)}
    assert {request.path.split("/")[5] for request in hub.asked("/resolve/")} == {hub.commit("allenai/c4")}
    written = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    assert not any(b"secret" in data for data in (*written, done.stdout.encode(), done.stderr.encode()))


def webdataset(texts):
    return tar({f"{number}.txt": text.encode() for number, text in enumerate(texts)})


TEXTS = [" ".join(text.split()) for text in make_texts(20)]
OTHER_FORMATS = {
    "webdataset": {"train/0.tar": webdataset(TEXTS[:9]), "train/1.tar": webdataset(TEXTS[9:])},
    "paragraphs": {
        "a.txt": "\n\n".join(TEXTS).encode(),
        "README.md": card({"default": {"train": "a.txt"}}, sample_by="paragraph"),
    },
    "a card with options": {
        "a.json": json.dumps({"version": 1, "rows": [{"txt": text} for text in TEXTS]}).encode(),
        "README.md": card({"default": {"train": "a.json"}}, field="rows"),
    },
}


@pytest.mark.parametrize("kind", OTHER_FORMATS)
@pytest.mark.integration
def test_other_formats_are_streamed_through_datasets(hub, out, kind):
    hub.repos["me/other"] = OTHER_FORMATS[kind]
    build([], out, dataset_name="me/other", text_column="text" if kind == "paragraphs" else "txt")
    assert read_texts(out) == TEXTS


ONLY_OURS = {
    "a tar of tars": ({"subsets/0.tar": tar({"owt/x_data.xz": lzma.compress(webdataset(TEXTS))})}, {}),
    "tgz": ({"train.tgz": tar({"a.jsonl": jsonl(TEXTS)}, "w:gz"), "test.tgz": tar({}, "w:gz")}, {}),
    "splits in a zip": ({"a.zip": zipped({"train.jsonl": jsonl(TEXTS), "test.jsonl": jsonl("x")})}, {}),
    "no suffix": ({"train/part-0": jsonl(TEXTS), "test/part-0": jsonl("x")}, {"format": "jsonl"}),
}


@pytest.mark.parametrize("kind", ONLY_OURS)
@pytest.mark.integration
def test_archives_and_unnamed_formats_are_read_as_local_ones_are(hub, kind):
    hub.repos["me/other"], options = ONLY_OURS[kind]
    assert list(HFStreamTextSource("me/other", **options).iter_texts()) == TEXTS


@pytest.mark.integration
def test_the_files_of_a_loading_script_can_be_named(hub):
    hub.repos["me/owt"] = ONLY_OURS["a tar of tars"][0] | {"owt.py": b"# A loading script."}
    assert list(HFStreamTextSource("me/owt/subsets/*.tar").iter_texts()) == TEXTS


@pytest.mark.integration
def test_files_that_are_in_no_split_are_read_as_in_a_local_copy(hub):
    hub.repos["me/news"] = repo(["news.jsonl", "train-times.jsonl"])
    assert list(HFStreamTextSource("me/news").iter_texts()) == texts_of("news.jsonl", "train-times.jsonl")


@pytest.mark.integration
def test_of_a_large_repository_only_the_configurations_folder_is_listed(hub):
    paths = ["en/a.jsonl", *(f"multilingual/{number}.jsonl" for number in range(5001))]
    hub.repos["me/large"] = repo(paths, {"en": {"train": "en/*"}, "all": {"train": "multilingual/*"}})
    assert list(HFStreamTextSource("me/large", "en").iter_texts()) == texts_of("en/a.jsonl")
    assert len(hub.asked("/tree/")) == 2


GATED = (403, {"X-Error-Code": "GatedRepo"})


@pytest.mark.parametrize(
    ("settings", "fault", "cause"),
    [
        ({"dataset_name": "me/nothing"}, None, "has no dataset me/nothing, or it is private"),
        ({"dataset_name": "c4", "revision": "v9"}, None, "no such revision"),
        (
            {"dataset_name": "tinystories", "dataset_split": "test"},
            None,
            "--split train or --split validation",
        ),
        ({"dataset_name": "fineweb", "dataset_config": "x"}, None, "--dataset-config from .*sample-10BT"),
        ({"dataset_name": "tinystories"}, ("/resolve/", GATED), "is gated; accept its terms"),
        ({"dataset_name": "tinystories"}, (".parquet", (402, {})), "allowance is spent"),
        ({"dataset_name": "redpajama/github"}, (REDPAJAMA_ROOT, (403, {})), "403.*set RED_PAJAMA_DATA_DIR"),
        ({"dataset_name": "redpajama/book"}, None, "withdrawn.*set RED_PAJAMA_DATA_DIR"),
        ({"dataset_name": "c4", "retries": 1}, ("/api/", (500, {})), "HTTP 500.*2 time"),
    ],
)
@pytest.mark.integration
def test_a_refusal_gets_its_own_message(hub, out, settings, fault, cause):
    hub.fault = lambda request: fault[1] if fault and fault[0] in request.path else None
    with pytest.raises(SourceError, match=cause):
        build([], out, **settings)
    assert not out.exists()


def test_a_local_copy_of_redpajama_needs_no_network_and_has_the_same_names(hub, tmp_path, monkeypatch):
    remote = source_fingerprint_from_config(DataConfig(dataset_name="redpajama/arxiv"))
    for path in redpajama_paths("arxiv"):
        write(tmp_path / "copy" / path, content(path))
    monkeypatch.setenv("RED_PAJAMA_DATA_DIR", str(tmp_path / "copy"))
    hub.requests.clear()
    with pytest.raises(SourceError, match=r"has 2 of the subset's 100 files.*--include '\*\*'"):
        HFStreamTextSource(REDPAJAMA, "arxiv")
    source = HFStreamTextSource(REDPAJAMA, "arxiv", include="**")
    assert list(source.iter_texts()) == texts_of(*redpajama_paths("arxiv"))
    assert [piece.name for task in source.listing().tasks for piece in task] == redpajama_paths("arxiv")
    assert hub.requests == []
    assert source.source_fingerprint() == remote


def test_redpajamas_one_large_file_is_read_in_parallel_where_range_works(hub, monkeypatch):
    hub.put(f"{REDPAJAMA_ROOT}/wikipedia/wiki.jsonl", jsonl(make_texts(3000)))
    monkeypatch.setattr("shardmill.pipelines.sources.tasks.piece_size", lambda file: 2**18)
    source = HFStreamTextSource(REDPAJAMA, "wikipedia")
    assert len(list(source.listing().tasks)) > 2
    hub.fault = lambda request: "no-range"
    assert len(list(source.listing().tasks)) == 1
