"""Reading from, and caching on, a file system that refuses mmap or flock."""

import errno
import os
import time

import pytest

from corpora import jsonl, make_texts, read_rows, snapshot, write
from refusing import finish, run, start
from shardmill.loader import ShardLoader, ShardReader

_READER = """
import errno, json, os, shutil, sys
import psutil
from shardmill.loader import ShardReader

def rows(reader):
    return [{name: values.tolist() for name, values in row.items()} for row in reader]

def failure(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
"""


@pytest.fixture(scope="module")
def dataset(stages, tmp_path_factory):
    """Its shards are longer than what is read of them as a header, and its rows have several segments."""
    folder = tmp_path_factory.mktemp("documents")
    stages.run(write(folder / "in.jsonl", jsonl(make_texts(600, words=10))), folder / "out", num_shards=4)
    return folder / "out"


@pytest.fixture(scope="module")
def large(stages, tmp_path_factory):
    """Two shards of 4 MB."""
    folder = tmp_path_factory.mktemp("large")
    texts = [f"{number:07d} " * 1000 for number in range(512)]
    stages.run(write(folder / "in.jsonl", jsonl(texts)), folder / "out", num_shards=2, max_seq_len=1024)
    return folder / "out"


def serve(site, dataset):
    for path, data in snapshot(dataset).items():
        site.put(f"data/{path}", data)
    return f"{site.cdn}/data"


def test_each_refusal_gives_the_rows_but_a_lack_of_memory_is_an_error(refuse, dataset, make_dataset):
    code = """
found = []
for name in ("ENODEV", "EINVAL", "EOPNOTSUPP", "ENOSYS", "EPERM", "EACCES"):
    os.environ["REFUSE_MMAP"] = str(getattr(errno, name))
    found.append([rows(ShardReader(path)) for path in sys.argv[1:]])
os.environ["REFUSE_MMAP"] = str(errno.ENOMEM)
print(json.dumps([found, failure(lambda: ShardReader(sys.argv[1])[0])]))
"""
    tiny = make_dataset(5, 4)
    (found, no_memory), errors = run(_READER + code, refuse(dataset.parents[1]), dataset, tiny)
    assert found == [[read_rows(dataset), read_rows(tiny)]] * 6
    assert no_memory.endswith(os.strerror(errno.ENOMEM))
    assert errors == ""


def test_random_rows_cost_their_own_bytes_and_keep_no_file_open(refuse, large):
    code = """
import tracemalloc
import pyarrow as pa
reader, process = ShardReader(sys.argv[1], verify_checksums=False), psutil.Process()
before = process.io_counters().read_chars
tracemalloc.start()
held = [reader[index * 1999 % len(reader)] for index in range(100)]
print(json.dumps({
    "read": process.io_counters().read_chars - before,
    "memory": tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory(),
    "open": [each.path for each in process.open_files() + process.memory_maps() if sys.argv[1] in each.path],
    "writable": any(values.flags.writeable for values in held[0].values()),
}))
"""
    found, _ = run(_READER + code, refuse(large, mmap=errno.ENODEV), large)
    assert 100 * 2048 < found.pop("read") < 1_000_000
    assert found.pop("memory") < 1_000_000
    assert found == {"open": [], "writable": False}


def test_a_shard_that_changes_under_the_reader_gives_no_row(refuse, make_dataset):
    code = """
reader, other = ShardReader(sys.argv[1]), sys.argv[2]
paths = [f"{sys.argv[1]}/{file.path}" for file in reader.split.files]
rows(reader)
shutil.copy(f"{other}/{reader.split.files[0].path}", paths[0])
os.truncate(paths[1], os.path.getsize(paths[1]) - 30)
os.unlink(paths[2])
print(json.dumps([failure(lambda: reader[index]) for index in (0, 9, 10, 15)]))
"""
    dataset, other = make_dataset(20, 4, first=100), make_dataset(20, 4, first=200)
    (*failures, untouched), _ = run(_READER + code, refuse(dataset, mmap=errno.ENODEV), dataset, other)
    for number, (failure, how) in enumerate(zip(failures, ["replaced", "cut short", "removed"], strict=True)):
        assert failure.startswith(
            f"DatasetError: {dataset}/train/shard-0000{number}-of-00004.arrow was {how}"
        )
    assert untouched is None


def test_loaders_give_the_same_batches_and_warn_once_of_the_cache(refuse, site, dataset, tmp_path):
    code = """
import json, os, sys, torch
from torch.utils.data import DataLoader
from shardmill.loader import ShardDataset, ShardLoader

def plain(loader):
    return [{name: torch.as_tensor(each).tolist() for name, each in batch.items()} for batch in loader]

def epochs(data, **cache):
    return [
        plain(ShardLoader(data, 8, isolate_documents=True, **cache)),
        plain(ShardLoader(data, 8, num_workers=2, **cache)),
        plain(DataLoader(ShardDataset(data, **cache), 8, num_workers=2)),
    ]

found = [epochs(sys.argv[1]), epochs(sys.argv[2], cache_dir=sys.argv[3])]
del os.environ["REFUSE_FOLDER"]
print(json.dumps([*found, epochs(sys.argv[1])]))
"""
    environment = refuse(tmp_path.parent, mmap=errno.ENODEV, flock=errno.ENOLCK)
    (local, remote, mapped), errors = run(code, environment, dataset, serve(site, dataset), tmp_path)
    assert local == remote == mapped
    assert len(mapped[0]) == len(ShardLoader(dataset, 8))
    assert errors.count("cannot lock") == 1
    assert f"cannot lock files in {tmp_path}/shards (No locks available), so processes" in errors


_REMOTE = """
reader = ShardReader(sys.argv[1], cache_dir=sys.argv[2], cache_size=int(sys.argv[3]))
print(json.dumps(rows(reader)))
"""


@pytest.mark.integration
def test_without_locks_a_killed_download_blocks_nobody_and_processes_share_a_tiny_cache(
    refuse, site, dataset, tmp_path
):
    size = 2 * max(path.stat().st_size for path in dataset.glob("train/*"))
    arguments = (serve(site, dataset), tmp_path, size)
    site.fault = lambda request: "stall" if "/train/" in request.path else None
    with start(_READER + _REMOTE, refuse(tmp_path, flock=errno.ENOLCK), *arguments) as killed:
        while not site.asked("/train/"):
            assert killed.poll() is None
            time.sleep(0.05)
        killed.kill()
    assert any(tmp_path.glob("shards/*.partial"))
    for name in (f"{'0' * 32}-9.{'1' * 32}.partial", f"{'0' * 32}-9.partial", "mine.partial"):
        os.utime(write(tmp_path / "shards" / name, b"from long ago"), (0, 0))

    site.fault = lambda request: None
    refusals = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
    jobs = [start(_READER + _REMOTE, refuse(tmp_path, flock=each), *arguments) for each in refusals]
    rows = read_rows(dataset)
    assert [finish(job)[0] for job in jobs] == [rows] * 3
    assert [path.name for path in tmp_path.glob("shards/*.partial")] == ["mine.partial"]
    assert sum(path.stat().st_size for path in tmp_path.glob("shards/*.shard")) <= size
    # What they left serves a process that has locks.
    assert ShardReader(arguments[0], cache_dir=tmp_path)[-1]["input_ids"].tolist() == rows[-1]["input_ids"]


def test_an_unmapped_cached_shard_is_checked_and_outlasts_its_eviction(refuse, site, large, tmp_path):
    code = """
from pathlib import Path
ShardReader(sys.argv[1], cache_dir=sys.argv[2])[0]
(cached,) = Path(sys.argv[2]).glob("shards/*.shard")
with cached.open("r+b") as file:
    file.seek(10_000)
    file.write(bytes(10_000))
reader = ShardReader(sys.argv[1], cache_dir=sys.argv[2])
reader[0]
cached.unlink()
print(json.dumps(rows(map(reader.__getitem__, range(20)))))
"""
    environment = refuse(tmp_path, mmap=errno.ENODEV, flock=errno.ENOSYS) | {"TMPDIR": str(tmp_path)}
    found, _ = run(_READER + code, environment, serve(site, large), tmp_path)
    assert found == read_rows(large)[:20]
    assert len(site.asked("/train/")) == 2
