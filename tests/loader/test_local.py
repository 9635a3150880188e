"""What is checked of local shards, and when."""

import collections
import os
import shutil
import subprocess

import pytest

from batches import LAST, flatten, numbers, on_ranks, steps
from shardmill.loader import ShardDataset, ShardLoader, ShardReader, ShardStream, gather
from shardmill.loader.store.local import LocalFolder
from shardmill.schemas import DatasetError

FIRST = "train/shard-00000-of-00002.arrow"


def flip_a_bit_of_an_id(path):
    with open(path, "r+b") as file:
        file.seek(file.read().index("row 00003".encode("utf-16-le")) + 16)
        file.write(b"2")


@pytest.mark.parametrize(
    "open_rows",
    [
        lambda data, **options: ShardStream(data, 4, **options),
        lambda data, **options: ShardLoader(data, 4, num_workers=1, **options),
        ShardDataset,
        ShardReader,
    ],
    ids=["stream", "loader", "dataset", "reader"],
)
def test_a_flipped_bit_is_an_error_before_the_first_row(make_dataset, open_rows):
    dataset = make_dataset(40, 2)
    flip_a_bit_of_an_id(dataset / FIRST)
    with pytest.raises(DatasetError, match=f"{FIRST} does not have the manifest's checksum"):
        next(iter(open_rows(dataset)))
    assert list(open_rows(dataset, verify_checksums=False))


@pytest.mark.parametrize("verify_checksums", [True, False])
def test_another_dataset_copied_over_mapped_shards_gives_no_row(make_dataset, verify_checksums):
    dataset, other = make_dataset(40, 2, 1000), make_dataset(40, 2, 2000)
    batches = iter(ShardStream(dataset, 4, verify_checksums=verify_checksums))
    next(batches)
    subprocess.run(["cp", "-p", *other.glob("train/*"), dataset / "train"], check=True)
    with pytest.raises(DatasetError, match="was replaced while it was being read"):
        next(batches)


def test_a_bit_that_is_flipped_under_the_map_is_found_with_the_next_bundle(make_dataset, monkeypatch):
    monkeypatch.setattr("shardmill.loader.gather.BUNDLE_ROWS", 2)
    dataset = make_dataset(40, 2)
    batches = iter(ShardStream(dataset, 2, shuffle=False))
    assert numbers(next(batches)) == [0, 1]
    before = (dataset / FIRST).stat().st_ctime_ns
    while (dataset / FIRST).stat().st_ctime_ns == before:  # The file system's clock is coarse.
        os.utime(dataset / FIRST)
    flip_a_bit_of_an_id(dataset / FIRST)
    with pytest.raises(DatasetError, match="checksum"):
        next(batches)


def test_a_shard_that_is_deleted_or_touched_under_the_map_still_gives_its_rows(make_dataset, monkeypatch):
    monkeypatch.setattr("shardmill.loader.gather.BUNDLE_ROWS", 4)
    dataset = make_dataset(40, 1, 1000)
    batches = iter(ShardStream(dataset, 4, shuffle=False))
    rows = numbers(next(batches))
    (dataset / "train/shard-00000-of-00001.arrow").chmod(0o400)
    rows += numbers(next(batches))
    shutil.rmtree(dataset)
    assert rows + flatten(steps(batches)) == list(range(1000, 1040))


def test_the_ranks_between_them_look_at_each_shard_once_and_all_find_a_missing_one(make_dataset, monkeypatch):
    dataset, calls, stat = make_dataset(256, 128), collections.Counter(), os.stat

    def counted(path, **options):
        calls[os.path.basename(path)] += 1
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", counted)
    streams = on_ranks(dataset, 32, 2, kind=ShardStream)
    shards = [path.name for path in dataset.glob("train/*")]
    assert [calls[name] for name in shards] == [1] * 128
    for stream in streams:
        calls.clear()
        own = {f"shard-{row // 2:05d}-of-00128.arrow" for row in flatten(steps(stream)) if row != LAST}
        assert calls.keys() == own
        assert max(calls.values()) <= 2

    (dataset / "train/shard-00077-of-00128.arrow").unlink()
    for rank in (0, 31):
        with pytest.raises(DatasetError, match=r"shard-00077-of-00128\.arrow is missing"):
            ShardStream(dataset, 2, rank=rank, world_size=32)


def test_a_state_of_many_lanes_maps_each_shard_once_on_one_rank(make_dataset, monkeypatch):
    monkeypatch.setattr(LocalFolder, "most_open", 4)
    monkeypatch.setattr(gather, "BUNDLE_ROWS", 8)
    dataset, mapped, map_file = make_dataset(512, 32), collections.Counter(), LocalFolder.map
    monkeypatch.setattr(
        LocalFolder, "map", lambda self, file: mapped.update([file.path]) or map_file(self, file)
    )
    stream = ShardStream(dataset, 2)
    stream.load_state_dict(ShardStream(dataset, 2, rank=0, world_size=16).state_dict())
    assert len(list(stream)) == 256
    assert (len(mapped), set(mapped.values())) == (32, {1})
