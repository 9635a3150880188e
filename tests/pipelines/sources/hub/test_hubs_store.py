"""A build meets a 403 from the Hub, or from the host that the Hub redirects to."""

import itertools

import pytest

from corpora import jsonl
from shardmill.pipelines.runtime.pool import run_in_subprocess
from shardmill.pipelines.sources.hub.resolve import read_text
from shardmill.pipelines.sources.remote.download import Address, Download
from shardmill.pipelines.sources.remote.fetching import DEFAULT_FETCHING
from shardmill.schemas import SourceError

DATA = jsonl(["one", "two"])


@pytest.fixture
def url(site, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_ENDPOINT", site.hub)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_x")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    site.repos["me/data"] = {"a.jsonl": DATA}
    return f"{site.hub}/datasets/me/data/resolve/main/a.jsonl"


def download(url):
    return Download(Address(url, DEFAULT_FETCHING), len(DATA), "", [(0, len(DATA))]).next_block()[1]


def refuse_once(site, host):
    count = itertools.count()
    site.fault = lambda request: (403, {}) if request.host == host and not next(count) else None


def test_a_403_past_the_hub_is_tried_again_with_a_fresh_redirect(site, url, caplog):
    caplog.set_level("INFO")
    refuse_once(site, "cdn")
    assert download(url) == DATA
    sent = [(request.host, request.headers["Authorization"]) for request in site.requests]
    assert sent == [("hub", "Bearer hf_x"), ("cdn", None)] * 2
    assert "/blobs/me/data/a.jsonl" in caplog.text
    assert "cdn-secret" not in caplog.text


@pytest.mark.integration
def test_so_is_one_that_the_hubs_own_client_meets(site, url):
    refuse_once(site, "cdn")
    assert run_in_subprocess(read_text, "me/data", "a.jsonl", None, DEFAULT_FETCHING) == DATA.decode()
    assert [request.host for request in site.asked("a.jsonl")] == ["hub", "cdn"] * 2


@pytest.mark.parametrize("host", ["hub", "cdn"])
def test_a_403_from_the_hub_or_a_plain_host_is_an_error_at_once(site, url, host):
    refuse_once(site, host)
    with pytest.raises(SourceError, match="answered HTTP 403 Forbidden; check the address, and your access"):
        download(url if host == "hub" else site.put("a.jsonl", DATA))
    assert len(site.requests) == 1
