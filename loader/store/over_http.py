"""One try at copying a file over HTTP.

It uses the standard library, since installing httpx upgrades packages that a training environment has. Each
request has a connection of its own, so none is left open to cross a fork.
"""

import base64
import functools
import gzip
import http.client
import os
import ssl
import string
import urllib.request
import zlib
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit

from shardmill.schemas.errors import DatasetError
from shardmill.schemas.io.answers import (
    Answer,
    bad_request,
    cause_of,
    has_left_hub,
    raise_if_transient,
    refusal,
)
from shardmill.schemas.io.hub import hub_token_for
from shardmill.schemas.io.retry import TransientError
from shardmill.schemas.io.urls import is_url, origin_of

_TIMEOUT_SECONDS = 60
_MOST_REDIRECTS = 20
_BLOCK_BYTES = 2**20
_NETWORK_ERRORS = (OSError, http.client.HTTPException, EOFError, zlib.error)


def copy_over_http(
    url: str, headers: Mapping[str, str], location: str, target: Path, most_bytes: int
) -> None:
    """`location` stands for `url` in messages."""
    response, last_url = _follow(url, {**hub_token_for(url), **headers}, location)
    with response:
        received = {name.lower(): value for name, value in response.getheaders()}
        answer = Answer(response.status, response.reason, received, has_left_hub(url, last_url))
        raise_if_transient(answer)
        if answer.status != 200:
            raise DatasetError(refusal(answer, location))
        # A store sends a file that was uploaded with this encoding as it is, whatever was asked for.
        body = gzip.GzipFile(fileobj=response) if received.get("content-encoding") == "gzip" else response
        with target.open("wb") as file:
            while block := _read(body):
                if file.write(block) and file.tell() > most_bytes:
                    raise DatasetError(f"{location} has more than {most_bytes:,} bytes; upload it again")
        if response.length:  # http.client takes a closed connection for the end.
            raise TransientError(f"the answer ended {response.length:,} bytes early")


def _follow(url: str, headers: Mapping[str, str], location: str) -> tuple[http.client.HTTPResponse, str]:
    """The first response that is no redirect, and its URL. `headers` go to the first URL's origin alone."""
    try:
        first_url, headers = url, {**headers, **_password_header(url)}
        for _ in range(_MOST_REDIRECTS):
            response = _get(url, headers if _may_share_secrets(first_url, url) else _password_header(url))
            redirect = response.getheader("Location")
            if response.status not in (301, 302, 303, 307, 308) or not redirect:
                return response, url
            response.close()
            url = urljoin(url, quote(redirect, string.punctuation, "latin-1"))
    except (ValueError, http.client.InvalidURL) as error:
        raise DatasetError(bad_request(error, location)) from None
    except _NETWORK_ERRORS as error:
        raise TransientError(cause_of(error)) from None
    raise TransientError(f"more than {_MOST_REDIRECTS} redirects")


def _may_share_secrets(first_url: str, url: str) -> bool:
    first, now = origin_of(first_url), origin_of(url)
    return first == now or (first, now) == (("http", now[1], 80), ("https", now[1], 443))


def _password_header(url: str) -> dict[str, str]:
    parts = urlsplit(url)
    if not (parts.username or parts.password):
        return {}
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _get(url: str, headers: Mapping[str, str]) -> http.client.HTTPResponse:
    parts = urlsplit(url)
    if not is_url(url) or not parts.hostname:
        raise http.client.InvalidURL
    path, query = (quote(each, string.punctuation) for each in (parts.path, parts.query))
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, query=query).geturl()
    # With only these handlers, urllib neither follows a redirect nor raises for a status.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler(_proxies()))
    opener.add_handler(urllib.request.UnknownHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    if parts.scheme == "https" or _proxies():
        opener.add_handler(urllib.request.HTTPSHandler(context=_tls(os.getpid())))
    request = urllib.request.Request(plain, headers={"User-Agent": "shardmill", **headers})
    response: http.client.HTTPResponse = opener.open(request, timeout=_TIMEOUT_SECONDS)
    return response


def _proxies() -> dict[str, str]:
    """From the environment alone: asking macOS for its settings crashes a forked process."""
    proxies = urllib.request.getproxies_environment()
    for_all = dict.fromkeys(("http", "https"), proxies["all"]) if "all" in proxies else {}
    return for_all | proxies


@functools.cache
def _tls(pid: int) -> ssl.SSLContext:
    """One for each process, since a thread may be using it at a fork. Loading the certificates is slow."""
    return ssl.create_default_context()


def _read(body: gzip.GzipFile | http.client.HTTPResponse) -> bytes:
    """Apart from the writing, so that a full disk is not taken for a failure of the network."""
    try:
        return body.read1(_BLOCK_BYTES)
    except _NETWORK_ERRORS as error:
        raise TransientError(cause_of(error)) from None
