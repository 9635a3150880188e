import json
import pickle
import shutil
import subprocess
import sys

import psutil
import pytest

from corpora import read_manifest, read_rows
from shardmill.loader import ShardReader
from shardmill.loader.store.local import LocalFolder
from shardmill.schemas import DatasetError

FIRST, SECOND = "train/shard-00000-of-00004.arrow", "train/shard-00001-of-00004.arrow"


@pytest.fixture
def dataset(make_dataset):
    return make_dataset(23, 4)


def test_rows_are_those_of_the_files(dataset):
    rows = ShardReader(dataset)
    assert len(rows) == 23
    assert [{name: value.tolist() for name, value in row.items()} for row in rows] == read_rows(dataset)
    assert bytes(rows[-1]["input_ids"][:4].tolist()) == b"last"
    with pytest.raises(IndexError):
        rows[23]


def test_reading_imports_nothing_heavy(dataset):
    code = f"""
import sys
from shardmill.loader import ShardReader
ShardReader({str(dataset)!r})[0]
print(sys.modules.keys() & {{"torch", "apache_beam", "transformers", "tokenizers", "datasets", "pandas"}})
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_maps_stay_few_and_a_row_outlives_its_map(make_dataset, monkeypatch):
    monkeypatch.setattr(LocalFolder, "most_open", 4)
    dataset = make_dataset(60, 60)
    rows, process = ShardReader(dataset), psutil.Process()
    held = rows[0]
    for index in range(60):
        rows[index]
    assert sum(str(dataset) in each.path for each in process.memory_maps()) == 5
    assert not any(str(dataset) in each.path for each in process.open_files())
    assert bytes(held["input_ids"][:9].tolist()) == b"row 00000"


def test_pickling_copies_no_shard(dataset):
    rows = ShardReader(dataset)
    before = len(pickle.dumps(rows))
    rows[0]
    assert len(pickle.dumps(rows)) == before


def edit_manifest(dataset, edit):
    manifest = read_manifest(dataset)
    edit(manifest)
    (dataset / "manifest.json").write_text(json.dumps(manifest))


DAMAGE = {
    "does not exist": lambda d: (d / "manifest.json").unlink(),
    "not a shardmill manifest": lambda d: (d / "manifest.json").write_text("{"),
    "is missing": lambda d: (d / SECOND).unlink(),
    "has 3 bytes, the manifest says": lambda d: (d / SECOND).write_bytes(b"abc"),
    "upgrade shardmill": lambda d: edit_manifest(d, lambda m: m.update(format_version=4)),
    "do not add up": lambda d: edit_manifest(d, lambda m: m["splits"]["train"].update(rows=24)),
    "stay inside": lambda d: edit_manifest(d, lambda m: m["splits"]["train"]["files"][0].update(path="../x")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_dataset_does_not_open(dataset, cause):
    DAMAGE[cause](dataset)
    with pytest.raises(DatasetError, match=cause):
        ShardReader(dataset)


def test_a_wrong_shard_of_the_right_size_gives_no_row(dataset, make_dataset):
    shutil.copy(dataset / SECOND, dataset / FIRST)
    with pytest.raises(DatasetError, match="was written as"):
        ShardReader(dataset)[0]
    shutil.copy(make_dataset(23, 4, seed=1) / FIRST, dataset / FIRST)
    with pytest.raises(DatasetError, match="belongs to another dataset"):
        ShardReader(dataset)[0]
    (dataset / FIRST).write_bytes(bytes((dataset / FIRST).stat().st_size))
    with pytest.raises(DatasetError, match="is damaged"):
        ShardReader(dataset)[0]


def test_an_unknown_split_lists_the_others(dataset):
    with pytest.raises(DatasetError, match="it has train"):
        ShardReader(dataset, split="validation")
