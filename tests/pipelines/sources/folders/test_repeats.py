import gzip

import datasets
import pytest

from corpora import jsonl, write
from file_reading import read
from layouts import tar, zipped


def test_a_file_beside_its_compressed_copy_gets_a_warning(tmp_path, caplog):
    write(tmp_path / "a.jsonl", jsonl("a"))
    write(tmp_path / "more/a.jsonl.gz", gzip.compress(jsonl("b")))
    assert (read(tmp_path), caplog.text) == (["a", "b"], "")
    write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl("a")))
    assert read(tmp_path) == ["a", "a", "b"]
    assert f"{tmp_path}/a.jsonl and {tmp_path}/a.jsonl.gz. Both are read" in caplog.text


def test_the_caches_of_map_are_left_out_of_a_datasets_cache_folder(tmp_path, caplog):
    source, cache = write(tmp_path / "a.jsonl", jsonl("a")), tmp_path / "cache"
    datasets.Dataset.from_json(str(source), cache_dir=str(cache)).map(lambda row: {"text": "mapped"})
    [mapped] = cache.rglob("cache-*.arrow")
    assert read(cache) == ["a"]
    assert read(f"{mapped.parent}/cache-*.arrow") == ["mapped"]
    assert not caplog.text
    assert read(f"{mapped.parent}/*.arrow") == ["mapped", "a"]
    assert f"{mapped} looks like a cache" in caplog.text


@pytest.mark.parametrize("name", ["d.tgz", "d.tar.gz", "d.zip"])
def test_an_archive_beside_the_same_in_another_form_gets_a_warning(tmp_path, caplog, name):
    members = {"a.jsonl": jsonl("a")}
    twins = {"d.tar": tar(members), name: zipped(members) if name == "d.zip" else tar(members, "w:gz")}
    for each, data in twins.items():
        write(tmp_path / "in" / each, data)
    assert read(tmp_path / "in") == read(write(tmp_path / "outer.tar", tar(twins))) == ["a", "a"]
    assert f"{tmp_path}/in/d.tar and {tmp_path}/in/{name}. Both are read" in caplog.text
    assert "outer.tar holds d.tar/a.jsonl more than once" in caplog.text
