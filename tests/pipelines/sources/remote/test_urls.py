import dataclasses
import gzip
import random

import pytest

from corpora import jsonl, make_texts, read_texts, run_cli
from layouts import parquet
from shardmill.pipelines import LocalLineTextSource
from shardmill.pipelines.sources.formats import lines
from shardmill.pipelines.sources.formats.streams import zstd
from shardmill.pipelines.sources.remote.download import Address
from shardmill.pipelines.sources.remote.fetching import Fetching
from shardmill.pipelines.sources.remote.file import RemoteFile
from shardmill.schemas import SourceError
from shardmill.schemas.io import retry
from stages import shrink

TEXTS = make_texts(400)
FETCHING = Fetching(block_size=5000, prefetch_blocks=2, read_timeout=5, retries=12)
FILES = {
    "a.jsonl": jsonl(TEXTS),
    "a b.jsonl.gz": gzip.compress(jsonl(TEXTS)),
    "a.jsonl.zst": zstd.compress(jsonl(TEXTS)),
    "a.parquet": parquet({"text": TEXTS}, row_group_size=50),
}


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(retry, "_LONGEST_WAIT_SECONDS", 0.001)


def read(url, **fetching):
    return list(LocalLineTextSource(url, fetching=dataclasses.replace(FETCHING, **fetching)).iter_texts())


def in_turn(*faults):
    remaining = iter(faults)
    return lambda request: next(remaining, None)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.integration
def test_random_faults_lose_and_repeat_nothing(site, stages, out, monkeypatch, name, seed):
    shrink(monkeypatch, 30_000, 10**6, 10**6)
    monkeypatch.setattr(lines, "BUFFER_BYTES", 10)  # The last line of a piece then needs a request.
    rng = random.Random(seed)
    faults = [None, None, (429, {"Retry-After": 0}), (502, {}), "drop", "no-range", "no-range drop"]
    site.fault = lambda request: rng.choice(faults) if len(site.requests) > 1 else None
    stages.run(site.put(name, FILES[name]), out, block_size=3000, retries=30)
    assert read_texts(out) == TEXTS


@pytest.mark.parametrize("name", FILES)
def test_a_server_without_range_is_read_whole(site, name):
    site.fault = lambda request: "no-range drop" if len(site.requests) == 2 else "no-range"
    assert read(site.put(name, FILES[name])) == TEXTS


def test_a_stall_is_timed_out_and_the_read_goes_on_where_it_was(site):
    site.fault = in_turn(None, "stall")
    assert read(site.put("a.jsonl", FILES["a.jsonl"]), read_timeout=0.3) == TEXTS
    assert site.requests[-1].headers["Range"].startswith(f"bytes={len(FILES['a.jsonl']) // 2}-")


@pytest.mark.parametrize("headers", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=0'}])
def test_a_429_is_waited_out_as_told(site, headers):
    site.fault = in_turn((429, headers))
    assert read(site.put("a.jsonl", FILES["a.jsonl"])) == TEXTS
    assert site.requests[1].time - site.requests[0].time >= 1


def test_a_file_takes_one_request_however_small_the_blocks(site):
    read(site.put("a.jsonl.zst", FILES["a.jsonl.zst"]), block_size=100)
    assert [request.headers["Range"] for request in site.requests] == [
        "bytes=0-0",
        f"bytes=0-{len(FILES['a.jsonl.zst']) - 1}",
    ]


def test_only_parquets_text_column_is_fetched(site):
    noise = [random.Random(n).randbytes(10_000) for n in range(400)]
    data = parquet({"image": noise, "text": TEXTS}, row_group_size=100)
    assert read(site.put("a.parquet", data), block_size=10**7) == TEXTS
    assert site.sent["/a.parquet"] < len(data) / 10


def test_parquets_row_groups_share_a_request_where_little_lies_between(site):
    read(site.put("a.parquet", parquet({"id": range(400), "text": TEXTS}, row_group_size=10)))
    assert len(site.requests) == 3  # The size, the footer, the text.


def test_a_server_that_decompresses_on_the_fly_gives_an_error(site):
    site.fault = lambda request: FILES["a.jsonl"]
    with pytest.raises(SourceError, match=r"is not a \.gz file"):
        read(site.put("a.jsonl.gz", b""))


@pytest.mark.parametrize("served", [b"0123456789x", b"012345678"])
def test_bytes_that_differ_from_the_listed_size_give_an_error(site, served):
    site.fault = lambda request: served
    file = RemoteFile("a.txt", Address(site.put("a.txt", b""), FETCHING), 10, honours_range=True)
    with pytest.raises(SourceError, match=r"listed with 10 bytes|before the file's end"), file.open() as raw:
        raw.read(10)


def test_a_file_of_unknown_size_and_an_empty_one_are_read(site):
    assert read(site.put("empty.jsonl", b"")) == []
    site.fault = lambda request: FILES["a.jsonl"]
    assert read(site.put("a.jsonl", b"")) == TEXTS


def test_a_file_that_changes_between_requests_gives_an_error(site):
    source = LocalLineTextSource(site.put("a.txt", b"one\n"))
    site.put("a.txt", b"two\n")
    with pytest.raises(SourceError, match="changed during the build"):
        list(source.iter_texts())


def test_endless_failures_end_in_an_error(site):
    site.fault = lambda request: "no-range drop"
    with pytest.raises(SourceError, match=r"13 time\(s\) in a row"):
        read(site.put("a.jsonl", FILES["a.jsonl"]))


def test_a_urls_password_and_signature_are_written_nowhere(site, out):
    url = site.put("a.jsonl", FILES["a.jsonl"]).replace("//", "//me:secret@") + "?Signature=secret"
    done = run_cli("build", url, "--out", out, "--tokenizer", "bytes")
    failed = run_cli("build", url.replace("a.jsonl", "b.jsonl"), "--out", out)
    assert read_texts(out) == TEXTS
    assert "b.jsonl answered HTTP 404" in failed.stderr
    assert "secret" not in done.stdout + done.stderr + failed.stderr + (out / "build.json").read_text()
