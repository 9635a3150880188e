import itertools
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from torch.utils.data import DataLoader

from batches import flatten, global_steps, on_ranks, steps
from corpora import ROOT, snapshot
from shardmill.loader import ShardDataset, ShardLoader, ShardReader, ShardStream
from shardmill.schemas import ConfigError, DatasetError
from shardmill.schemas.io import retry

SHARD = "train/shard-00003-of-00032.arrow"


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(32 * 20 + 5, 32)


@pytest.fixture
def url(site, dataset):
    for path, data in snapshot(dataset).items():
        site.put(f"data/{path}", data)
    return f"{site.cdn}/data"


@pytest.fixture
def quarter(dataset, tmp_path):
    """Options for a cache of a quarter of the dataset's size."""
    size = sum(path.stat().st_size for path in dataset.glob("train/*")) // 4
    return {"cache_dir": tmp_path / "cache", "cache_size": size, "buffer_size": 16}


def cached_bytes(options):
    return sum(path.stat().st_size for path in options["cache_dir"].glob("shards/*.shard"))


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.integration)])
def test_an_epoch_through_a_small_cache_is_the_local_one_and_fetches_each_file_about_once(
    site, url, dataset, quarter, context
):
    loader = ShardLoader(url, 4, num_workers=2, multiprocessing_context=context, **quarter)
    assert steps(loader) == steps(ShardLoader(dataset, 4, lanes=2, buffer_size=16))
    # How far one worker runs ahead of the other decides whether a few are evicted early.
    assert 33 <= len(site.asked("/train/")) <= 40
    assert 0 < cached_bytes(quarter) <= quarter["cache_size"]


@pytest.mark.integration
def test_an_epoch_from_s3_is_the_local_one_and_fetches_each_file_about_once(s3, dataset, quarter):
    url = s3.upload(dataset)
    before = s3.downloads()
    loader = ShardLoader(url, 4, num_workers=2, storage_options=s3.options, **quarter)
    assert steps(loader) == steps(ShardLoader(dataset, 4, lanes=2, buffer_size=16))
    assert 34 <= s3.downloads() - before <= 41
    assert cached_bytes(quarter) <= quarter["cache_size"]
    with pytest.raises(DatasetError, match=r"manifest\.json does not exist"):
        ShardReader(f"{url}/nothing", storage_options=s3.options)


def test_a_rank_fetches_only_its_own_files_and_ahead_of_need(site, url, quarter):
    batches = iter(ShardLoader(url, 4, rank=1, world_size=2, **quarter | {"buffer_size": 1}))
    next(batches)
    while len(site.asked("/train/")) < 2:
        time.sleep(0.01)
    list(batches)
    assert len({request.path for request in site.asked("/train/shard")}) == 16


def test_the_reader_the_dataset_and_a_mixture_take_urls(url, dataset, make_dataset, quarter):
    cache = {name: quarter[name] for name in ("cache_dir", "cache_size")}
    assert (
        ShardReader(url, **cache)[-1]["input_ids"].tolist() == ShardReader(dataset)[-1]["input_ids"].tolist()
    )
    assert steps(DataLoader(ShardDataset(url, **quarter), 4, num_workers=2)) == steps(
        DataLoader(ShardDataset(dataset, buffer_size=16), 4, num_workers=2)
    )
    local = make_dataset(50, 2, 1000)
    before = snapshot(local)
    quarter["cache_dir"] = local  # The worst place for it.
    mixed = global_steps(on_ranks({url: 3, local: 1}, 1, 4, **quarter), 300)
    assert mixed == global_steps(on_ranks({dataset: 3, local: 1}, 1, 4, buffer_size=16), 300)
    assert before.items() <= snapshot(local).items()


@pytest.fixture(scope="module")
def pair(make_dataset):
    """Two datasets with validation splits."""
    return [make_dataset(rows, 16, first, val_size=24) for rows, first in ((345, 1000), (187, 2000))]


@pytest.fixture
def pair_urls(site, pair):
    for name, folder in zip("ab", pair, strict=True):
        for path, data in snapshot(folder).items():
            site.put(f"{name}/{path}", data)
    return [f"{site.cdn}/{name}" for name in "ab"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_weight_schedule_brings_a_remote_source_in_and_another_out(
    site, pair, pair_urls, tmp_path, workers
):
    def loader(a, b, **options):
        schedule = {16 * 200: {a: 1, b: 1}, 16 * 320: {a: 0, b: 1}}
        return ShardLoader({a: 1, b: 0}, 4, weight_schedule=schedule, buffer_size=8, lanes=2, **options)

    options = {"num_workers": workers, "cache_dir": tmp_path}
    remote, expected = loader(*pair_urls, **options), global_steps([loader(*pair)], 130)
    assert global_steps([remote], 90) == expected[:90]
    assert {number // 1000 for number in flatten(expected[50:80])} == {1, 2}
    assert len(site.asked("/train/")) == len({request.path for request in site.asked("/train/")})

    resumed = loader(*pair_urls, cache_dir=tmp_path / "empty", storage_options={"headers": {"Run": "2"}})
    resumed.load_state_dict(remote.state_dict())
    assert global_steps([resumed], 40) == expected[90:]
    assert {request.path[1] for request in site.asked("/train/") if request.headers["Run"]} == {"b"}


@pytest.mark.parametrize("kept", [0, 1])
def test_a_source_that_was_removed_from_a_mixture_is_neither_fetched_nor_given_room(
    site, pair, pair_urls, tmp_path, kept
):
    before = ShardLoader(dict.fromkeys(pair, 1), 4, buffer_size=8)
    global_steps([before], 20)
    room = 3 * max(file.size for file in ShardReader(pair[kept]).split.files)
    options = {"buffer_size": 8, "cache_dir": tmp_path, "cache_size": room}
    with pytest.raises(ConfigError, match="raise cache_size"):
        ShardLoader(dict.fromkeys(pair_urls, 1), 4, **options)
    remote = on_ranks({pair_urls[kept]: 1}, 1, 4, before.state_dict(), True, **options)
    local = on_ranks({pair[kept]: 1}, 1, 4, before.state_dict(), True)
    assert global_steps(remote, 100) == global_steps(local, 100)
    assert {request.path[1] for request in site.asked("/train/")} == {"ab"[kept]}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_remote_mixtures_validation_split_gives_each_row_once(site, pair, pair_urls, tmp_path, workers):
    options = {"split": "validation", "num_workers": workers, "cache_dir": tmp_path}
    remote = [steps(each) for each in on_ranks(dict.fromkeys(pair_urls, 1), 2, 5, **options)]
    assert remote == [steps(each) for each in on_ranks(dict.fromkeys(pair, 1), 2, 5, **options)]
    rows = [number for number in flatten(flatten(remote)) if number is not None]
    assert len(rows) == len(set(rows)) == sum(len(ShardReader(each, "validation")) for each in pair)
    assert site.asked("/train/") == []


@pytest.mark.parametrize(
    ("world_size", "lanes_here"),
    [(2, 1), (4, 2), (8, 4), (16, 8)],
    ids=["tensor-parallel 8", "tensor-parallel 4", "tensor-parallel 2", "data-parallel only"],
)
def test_processes_that_are_one_data_parallel_rank_need_the_cache_of_one(
    url, dataset, tmp_path, monkeypatch, world_size, lanes_here
):
    """Two machines of eight processes."""
    for name, value in {"RANK": "15", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    *shards, tail = (file.size for file in ShardReader(dataset).split.files)
    needed = lanes_here * 2 * max(shards) + tail
    options = {"rank": world_size - 1, "world_size": world_size, "buffer_size": 16, "cache_dir": tmp_path}
    assert steps(ShardStream(url, 4, cache_size=needed, **options)) == steps(
        ShardStream(dataset, 4, **options)
    )
    with pytest.raises(ConfigError, match=f"reads {lanes_here} of the order's {world_size} lanes"):
        ShardStream(url, 4, cache_size=needed - 1, **options)


def test_passing_faults_are_ridden_out(site, url, dataset, quarter, monkeypatch):
    monkeypatch.setattr(retry, "_LONGEST_WAIT_SECONDS", 0.001)
    faults = itertools.cycle([(503, {}), "drop", None, b"garbage", None])
    site.fault = lambda request: next(faults)
    assert steps(ShardLoader(url, 4, **quarter)) == steps(ShardLoader(dataset, 4, buffer_size=16))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: None, "HTTP 404"),
        (lambda data: data[:100], "has 100 bytes, the manifest says"),
        (lambda data: data[:-20] + b"x" + data[-19:], "does not have the manifest's checksum"),
    ],
)
def test_a_damaged_remote_shard_is_an_error_and_is_not_cached(
    site, url, tmp_path, damage, cause, monkeypatch
):
    monkeypatch.setattr(retry, "_LONGEST_WAIT_SECONDS", 0.001)
    site.files[f"/data/{SHARD}"] = damage(site.files[f"/data/{SHARD}"])
    with pytest.raises(DatasetError, match=f"{SHARD} .*{cause}"):
        ShardReader(url, cache_dir=tmp_path)[60]
    assert os.listdir(tmp_path / "shards") == ["lock"]


def test_a_file_damaged_in_the_cache_is_fetched_again(url, tmp_path):
    row = ShardReader(url, cache_dir=tmp_path)[0]["input_ids"].copy()
    (cached,) = tmp_path.glob("shards/*.shard")
    cached.write_bytes(cached.read_bytes().replace(row.tobytes(), bytes(row.nbytes)))
    assert ShardReader(url, cache_dir=tmp_path)[0]["input_ids"].tolist() == row.tolist()


def test_a_cache_too_small_is_refused_at_once_also_after_a_resume(site, url, quarter):
    with pytest.raises(ConfigError, match="raise cache_size or, for a new run, lower buffer_size"):
        ShardLoader(url, 4, **quarter | {"buffer_size": 16_384})
    state = ShardLoader(url, 4, rank=0, world_size=8, **quarter).state_dict()
    with pytest.raises(ConfigError, match="reads 8 of the order's 8 lanes"):
        on_ranks(url, 1, 32, state, **quarter)
    assert site.asked("/train/") == []


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.integration)])
@pytest.mark.integration
def test_after_a_kill_in_mid_download_two_jobs_at_once_both_run(site, url, dataset, quarter, context):
    options = quarter | {
        "cache_dir": str(quarter["cache_dir"]),
        "num_workers": 1,
        "multiprocessing_context": context,
    }
    code = f"""
from batches import steps
from shardmill.loader import ShardLoader
print(steps(ShardLoader({url!r}, 4, **{options})))
"""

    def start():
        return subprocess.Popen(
            [sys.executable, "-c", code], cwd=ROOT / "tests/support", stdout=subprocess.PIPE
        )

    site.fault = lambda request: "stall" if "/train/" in request.path else None
    with start() as killed:
        while not site.asked("/train/"):
            assert killed.poll() is None
            time.sleep(0.05)
        for process in [psutil.Process(killed.pid), *psutil.Process(killed.pid).children()]:
            process.kill()
    assert any(quarter["cache_dir"].glob("shards/*.partial"))

    site.fault = lambda request: None
    printed = [json.loads(job.communicate(timeout=100)[0]) for job in [start(), start()]]
    assert printed == [steps(ShardLoader(dataset, 4, buffer_size=16))] * 2
    assert len(set(flatten(printed[0]))) == 644
    assert {path.suffix for path in quarter["cache_dir"].glob("shards/*.*")} == {".shard"}


def test_the_log_of_requests_has_no_password_or_signature(url, tmp_path, caplog):
    caplog.set_level("INFO")
    ShardReader(url.replace("://", "://me:hunter2@") + "?signature=sesame", cache_dir=tmp_path)[0]
    assert "data/train/shard-00000" in caplog.text
    assert "hunter2" not in caplog.text
    assert "sesame" not in caplog.text
