"""The loader and the commands, on a whole dataset, a folder of partitions and a partition."""

import json
import re
import shutil

import numpy as np
import pytest

from corpora import ROOT, read_manifest, run_cli, snapshot, write
from partitions import OPTIONS, TEMPLATE, read_partitions, write_labelled
from shardmill.loader import ShardReader, ShardStream
from shardmill.schemas import DatasetError, Manifest

LEAF = "web/news/low"
FIXTURE = ROOT / "tests/fixtures/v3"


@pytest.fixture
def dataset(stages, tmp_path, out):
    sources, _ = write_labelled(tmp_path)
    stages.run(sources, out, dedup="near", val_size=2, num_shards=3, **OPTIONS)
    return out


@pytest.fixture(params=["local", "http"])
def location(request, dataset, site):
    """From a name in the dataset to its path or URL."""
    if request.param == "local":
        return lambda name: str(dataset / name)
    urls = {path: site.put(f"a/{path}", data) for path, data in snapshot(dataset).items()}
    return lambda name: f"{urls['manifest.json'].removesuffix('manifest.json')}{name}?key=secret"


def stream_of(dataset, start, split="train"):
    chosen = (
        each
        for (name, own), each in read_partitions(dataset).items()
        if name.startswith(start) and own == split
    )
    return [id_ for documents in chosen for ids in documents.values() for id_ in ids]


def test_a_partition_loads_and_mixes_with_another_and_a_reader_takes_only_one(dataset, location, tmp_path):
    batches = ShardStream(location(LEAF), 1, shuffle=False, cache_dir=tmp_path / "cache")
    ids = [id_ for batch in batches for id_ in batch["input_ids"][batch["attention_mask"] > 0].tolist()]
    assert ids == stream_of(dataset, LEAF)
    mixture = ShardStream(
        {location(LEAF): 1, location("code/all/low"): 1}, 8, with_ids=True, cache_dir=tmp_path / "cache"
    )
    assert set(next(iter(mixture))["source_ids"].tolist()) == {0, 1}
    with pytest.raises(DatasetError, match=r"partitions; name one, such as .*web/art/high\."):
        ShardReader(location("web"))


@pytest.mark.parametrize("name", ["", "web", LEAF])
def test_the_commands_cover_all_below_the_folder(command, dataset, location, tmp_path, name):
    below = {key: each for key, each in read_partitions(dataset).items() if key[0].startswith(name)}
    assert command("verify", location(name), "--json").values["problems"] == []
    values = command("inspect", location(name), "--json").values
    assert values["counts"]["documents"] == sum(map(len, below.values()))
    assert values["counts"]["tokens"] == len(
        stream_of(dataset, name) + stream_of(dataset, name, "validation")
    )
    assert command("inspect", location(name), "--dropped", "--json").values["examples"]
    command("export", location(name), "--format=nanogpt", "--out", tmp_path / "data")
    assert np.fromfile(tmp_path / "data.bin", np.uint16).tolist() == stream_of(dataset, name)
    command("report", location(name), "--out", tmp_path / "page.html")
    assert ("<h2>Partitions" in (tmp_path / "page.html").read_text()) == (name != LEAF)


def test_the_tree_has_each_folders_sums(command, dataset):
    text = command("inspect", dataset).text
    for label, name in (("web/", "web"), ("  news/", "web/news"), ("    low", LEAF)):
        documents = [
            ids
            for (own, _), each in read_partitions(dataset).items()
            if own.startswith(name)
            for ids in each.values()
        ]
        assert re.search(rf"(?m)^    {label} +{len(documents)} +{sum(map(len, documents)):,} ", text)


def test_a_trace_leads_to_the_records_of_the_partition(command, dataset, location):
    (row,) = command("trace", location(LEAF), "--step=0", "--batch-size=1", "--json").values["rows"]
    assert {each["doc_id"] for each in row["segments"]} <= read_partitions(dataset)[LEAF, "train"].keys()


def test_verify_finds_a_shard_of_another_partition_only_where_it_is(command, dataset):
    path = "train/shard-00000-of-00003.arrow"
    shutil.copy(dataset / "code/all/low" / path, dataset / LEAF / path)
    assert command("verify", dataset / "code", "--json").values["ok"]
    assert [each["path"] for each in command("verify", dataset, "--json").values["problems"]] == [
        f"{LEAF}/{path}"
    ]
    with pytest.raises(DatasetError):
        ShardReader(dataset / LEAF)[0]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["", "web/news"])
def test_verify_source_notices_a_document_that_belongs_elsewhere(dataset, tmp_path, name):
    values = json.loads(run_cli("verify", dataset / name, "--source", "--json").stdout)
    assert values["ok"]
    assert values["compared_records"] >= Manifest.read(dataset / name).counts.documents
    path = tmp_path / "web/1.jsonl"
    path.write_text(path.read_text().replace('"score": 1', '"score": 5'))
    problems = run_cli("verify", dataset / name, "--source").stdout
    assert "belongs in the partition web/news/high, but is in web/news/low" in problems


def test_a_partition_is_whole_without_the_others_and_a_misspelt_one_is_named(command, dataset):
    with pytest.raises(DatasetError, match="web/news has no such partition"):
        ShardReader(dataset / "web/news/lo")
    shutil.rmtree(dataset / "code")
    assert command("verify", dataset / "web", "--json").values["ok"]


def test_no_partition_opens_without_the_manifest_at_the_top(dataset, tmp_path, site):
    (tmp_path / "link").symlink_to(dataset / LEAF)
    assert len(ShardReader(tmp_path / "link"))
    (dataset / "manifest.json").unlink()
    with pytest.raises(DatasetError, match=f"partition {LEAF} of a dataset, and needs the files at its top"):
        ShardReader(dataset / LEAF)
    url = site.put("a/manifest.json", (dataset / LEAF / "manifest.json").read_bytes())
    with pytest.raises(DatasetError, match="no folder above"):
        ShardReader(url.removesuffix("/manifest.json"))


@pytest.mark.integration
@pytest.mark.parametrize("packing", ["concat", "pad"])
def test_datasets_opens_all_the_rows_and_padded_ones_only_by_name(stages, tmp_path, out, packing):
    import datasets

    stages.run(write_labelled(tmp_path)[0], out, packing=packing, val_size=2, **OPTIONS)
    for name in ["", LEAF] + (["web"] if packing == "pad" else []):
        options = {"path": str(out / name), "cache_dir": tmp_path / "hf"}
        if packing == "pad":
            with pytest.raises(ValueError, match="not_for_training"):
                datasets.load_dataset(**options)
            options["name"] = "not_for_training"
        splits = Manifest.read(out / name).all_splits()
        rows = {
            kind: sum(each.rows for key, each in splits.items() if key.endswith(kind))
            for kind in ("train", "validation")
        }
        assert datasets.load_dataset(**options).num_rows == rows


@pytest.mark.integration
def test_the_dry_run_and_the_summary_show_the_tree(tmp_path, out):
    sources, _ = write_labelled(tmp_path, count=2000)
    words = [
        "build",
        *sources,
        "--text-column=text",
        "--text-column=content",
        "--tokenizer=bytes",
        "--out",
        out,
    ]
    planned, built = (
        run_cli(*words, "--partition-by", TEMPLATE, *more).stdout for more in (["--dry-run"], [])
    )
    trees = [re.findall(r"(?m)^ +(\w+/?) +([\d,]+) +([\d,]+) +[\d.]+%$", text) for text in (planned, built)]
    assert trees[0] == trees[1]
    assert len(trees[1]) == 12
    assert f"ShardLoader('{out}'," in built


def test_format_3_opens_and_serves_a_later_month(command, stages, tmp_path, out):
    """Never make the fixture again."""
    assert command("verify", FIXTURE / "partitions", "--json").values["ok"]
    rows = [
        bytes(row["input_ids"][: row["doc_lengths"].sum() - 1].tolist())
        for row in ShardReader(FIXTURE / "partitions/web/de")
    ]
    assert rows == [b"eins zwei drei vier f\xc3\xbcnf sechs"]
    then = read_manifest(FIXTURE / "partitions")
    assert (
        stages.run(FIXTURE / "web.jsonl", tmp_path / "again", **then["settings"]).manifest.fingerprint
        == then["fingerprint"]
    )
    source = write(tmp_path / "new.txt", b"short\nOne, two, three, four, five, six!\nnew\n")
    built = stages.run(source, out, dedup="near", dedup_against=FIXTURE / "partitions")
    assert built.manifest.counts.skipped == {"duplicate": 1, "near_duplicate": 1}
    assert "kept: partitions, document 0" in command("inspect", out, "--dropped").text
