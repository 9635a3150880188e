"""Shards from the Hub and from plain hosts: addresses, tokens, refusals and waits."""

import base64
import gzip
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from corpora import snapshot, write
from shardmill.loader import ShardReader
from shardmill.schemas import DatasetError
from shardmill.schemas.io import retry
from stand_in import StandIn, make_certificate

HUB_URL = "hf://datasets/me/shards@v1/v"
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN")


@pytest.fixture(scope="module")
def files(make_dataset):
    return snapshot(make_dataset(8, 2))


@pytest.fixture(autouse=True)
def url(site, files, monkeypatch, tmp_path):
    """The dataset's on a plain host. It is on the Hub too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # as on the base install
    for name in (*TOKEN_VARIABLES, "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", f"{site.hub}/")
    site.repos["me/shards"] = {f"v/{path}": data for path, data in files.items()}
    site.files |= {f"/data/{path}": data for path, data in files.items()}
    return f"{site.cdn}/data"


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait between tries, which pass at once."""
    waits = []
    monkeypatch.setattr(retry, "threading", SimpleNamespace(Event=lambda: SimpleNamespace(wait=waits.append)))
    return waits


def first_row(url, **options):
    return bytes(ShardReader(url, **options)[0]["input_ids"][:9].tolist())


def sent(site, header="Authorization"):
    return {(request.host, request.headers.get(header)) for request in site.requests}


def in_turn(*faults):
    coming = iter(faults)
    return lambda request: next(coming, None)


@pytest.mark.parametrize(
    ("variables", "token"),
    [
        ({}, "in_cache"),
        ({"HF_HOME": "home"}, "in_home"),
        ({"HF_HOME": "home", "HF_TOKEN_PATH": "elsewhere"}, "in_path"),
        ({"HF_TOKEN": "given\n", "HUGGING_FACE_HUB_TOKEN": "old"}, "given"),
        ({"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "old"}, "old"),
        ({"HF_HOME": "nowhere"}, None),
        ({"HF_TOKEN": "given", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "yes"}, None),
    ],
)
def test_the_token_is_found_and_goes_to_the_hub_alone(site, url, tmp_path, monkeypatch, variables, token):
    for path, text in {
        "huggingface/token": "in_cache",
        "home/token": "in_home",
        "elsewhere": "in_path",
    }.items():
        write(tmp_path / path, f"{text}\n".encode())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert first_row(HUB_URL) == first_row(url) == b"row 00000"
    assert sent(site) == {("hub", token and f"Bearer {token}"), ("cdn", None)}


def test_where_the_hubs_library_is_installed_an_expired_login_is_renewed(site, tmp_path):
    write(tmp_path / "huggingface/token", b"expired")
    login = b"[me]\nhf_token = expired\nrefresh_token = again\nexpires_at = 1\n"
    write(tmp_path / "huggingface/stored_tokens", login)
    code = f"from shardmill.loader import ShardReader; ShardReader({HUB_URL!r})[0]"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert {request.headers["Authorization"] for request in site.asked("/resolve/")} == {"Bearer renewed"}


@pytest.mark.parametrize(
    ("written", "asked"), [("", "main"), ("@v1", "v1"), ("@refs%2Fpr%2F1", "refs/pr/1"), ("@v9", "v9")]
)
def test_the_revision_is_asked_for(site, written, asked):
    site.fault = lambda request: (404, {})
    with pytest.raises(DatasetError):
        ShardReader(f"hf://datasets/me/shards{written}/v")
    assert [request.path for request in site.requests] == [
        f"/datasets/me/shards/resolve/{asked}/v/manifest.json"
    ]


def test_a_403_from_the_host_that_the_hub_redirects_to_gets_a_fresh_redirect(site, waits):
    site.fault = in_turn(None, (403, {}), None, None, None, (403, {}))
    assert first_row(HUB_URL) == b"row 00000"
    assert [request.host for request in site.requests] == ["hub", "cdn"] * 4


def test_such_a_403_that_lasts_is_an_error_without_the_signature(site, waits):
    site.fault = lambda request: (403, {}) if request.host == "cdn" else None
    with pytest.raises(DatasetError, match=r"403 Forbidden from the host that the Hub .* 5 time") as error:
        ShardReader(HUB_URL)
    assert "cdn-secret" not in str(error.value)


@pytest.mark.parametrize("case", ["hub", "hub, moved", "plain host", "plain host, moved"])
def test_any_other_403_is_an_error_at_once(site, url, case):
    # A dataset that was renamed redirects within the Hub. A plain host may redirect anywhere.
    moved = [(307, {"Location": f"{site.hub}/moved"})] if "moved" in case else []
    site.fault = in_turn(*moved, (403, {}))
    with pytest.raises(DatasetError, match=r"manifest\.json answered HTTP 403 Forbidden; check the address"):
        ShardReader(HUB_URL if "hub" in case else url)
    assert len(site.requests) == len(moved) + 1


@pytest.mark.parametrize(
    ("status", "headers", "least"),
    [
        (429, {"RateLimit": '"resolvers";r=0;t=40'}, 41),
        (429, {"RateLimit": '"resolvers";r=10;t=40', "Retry-After": 7}, 7),
        (503, {"RateLimit": '"resolvers";r=0;t=40', "retry-after": 7}, 7),
    ],
)
def test_a_wait_is_as_long_as_the_server_says(site, waits, status, headers, least):
    site.fault = in_turn((status, headers))
    ShardReader(HUB_URL)
    assert waits == [pytest.approx(least + 0.125, abs=0.125)]


@pytest.mark.parametrize("headers", [{}, {"Retry-After": 5}])
def test_ranks_with_one_seed_wait_unequally_and_keep_their_random_numbers(site, url, waits, headers):
    for _ in range(8):
        random.seed(0)
        site.fault = in_turn((429, headers))
        ShardReader(url)
        assert random.random() == random.Random(0).random()
    assert len(set(waits)) == 8


@pytest.mark.parametrize(("status", "requests"), [(429, 25), (500, 5)])
def test_the_manifest_is_given_up_later_for_too_many_requests(site, url, waits, status, requests):
    site.fault = lambda request: (status, {})
    with pytest.raises(DatasetError, match=f"HTTP {status} .* {requests} time"):
        ShardReader(url)
    assert len(site.requests) == requests


def test_a_manifest_that_is_cut_short_is_fetched_again(site, url, waits):
    site.fault = in_turn("drop")
    assert first_row(url) == b"row 00000"
    assert len(site.asked("manifest")) == 2


def test_files_that_are_stored_with_gzip_as_their_encoding_are_read(site, url):
    site.files = {path: gzip.compress(data) for path, data in site.files.items()}
    site.file_headers = {"Content-Encoding": "gzip"}
    assert first_row(url) == b"row 00000"


def test_a_password_and_given_headers_follow_no_redirect_to_another_host(site, url):
    site.fault = lambda request: (
        (302, {"Location": site.cdn + request.path}) if request.host == "hub" else None
    )
    address = site.hub.replace("://", "://me:p%40ss@") + "/data"
    assert first_row(address, storage_options={"headers": {"X-Key": "k"}}) == b"row 00000"
    assert sent(site) == {("hub", f"Basic {base64.b64encode(b'me:p@ss').decode()}"), ("cdn", None)}
    assert sent(site, "X-Key") == {("hub", "k"), ("cdn", None)}


def test_a_redirect_to_a_local_file_is_not_followed(site, url, files, tmp_path):
    manifest = write(tmp_path / "manifest.json", files["manifest.json"])
    site.fault = in_turn((302, {"Location": manifest.as_uri()}))
    with pytest.raises(DatasetError, match="cannot request"):
        ShardReader(url)


def test_a_header_that_cannot_be_sent_is_not_quoted(url):
    with pytest.raises(DatasetError, match="cannot request") as error:
        ShardReader(url, storage_options={"headers": {"Authorization": "sesame\nx"}})
    assert "sesame" not in str(error.value)


def test_the_proxy_of_the_environment_is_used(site, monkeypatch):
    monkeypatch.setenv("http_proxy", site.cdn)
    monkeypatch.setenv("no_proxy", "")
    assert first_row(f"{site.hub}/data") == b"row 00000"
    assert sent(site, "Host") == {("cdn", site.hub.removeprefix("http://"))}


def test_an_endless_redirect_ends(site, url, waits):
    site.fault = lambda request: (302, {"Location": "/again"})
    with pytest.raises(DatasetError, match="more than 20 redirects"):
        ShardReader(url)


def test_a_certificate_that_nobody_vouches_for_is_refused(files, tmp_path, waits):
    site = StandIn(make_certificate(tmp_path / "certificate.pem"))
    site.put("manifest.json", files["manifest.json"])
    try:
        with pytest.raises(DatasetError, match="CERTIFICATE_VERIFY_FAILED"):
            ShardReader(site.cdn)
    finally:
        site.close()
