"""Copy one whole file from a URL, with retries."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import httpx2
from huggingface_hub import hf_hub_url

from shardmill.schemas.errors import ConfigError, DatasetError, SourceError
from shardmill.schemas.io.retry import Retry, TransientError, hub_token_for, raise_if_transient, refusal
from shardmill.schemas.io.urls import below, without_secrets

_TIMEOUT_SECONDS = 60
_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


@functools.cache
def _client(pid: int) -> httpx2.Client:
    """One for each process, since connections must not cross a fork."""
    return httpx2.Client()


class Store:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options = url.rstrip("/"), options
        self.location = without_secrets(self._url).rstrip("/")

    def copy(self, path: str, target: Path, most_bytes: int, retries: int, check: Callable[[], None]) -> None:
        """`check` may raise `TransientError` about what arrived."""
        location = f"{self.location}/{path}"
        is_http = self._url.startswith(("http://", "https://", "hf://"))

        def attempt() -> None:
            if is_http:
                self._copy_http(self._http_url(path), location, target, most_bytes)
            else:
                self._copy_fsspec(path, location, target)
            check()

        try:
            Retry(location, retries, logging.getLogger("shardmill").warning).run(attempt)
        except SourceError as error:
            raise DatasetError(str(error)) from None

    def _http_url(self, path: str) -> str:
        if not self._url.startswith("hf://"):
            return below(self._url, path)
        names = self._url.removeprefix("hf://").removeprefix("datasets/").split("/")
        repo, _, revision = "/".join(names[:2]).partition("@")
        return hf_hub_url(repo, "/".join([*names[2:], path]), repo_type="dataset", revision=revision or None)

    def _copy_http(self, url: str, location: str, target: Path, most_bytes: int) -> None:
        headers = hub_token_for(url) | self._options.get("headers", {})
        with _client(os.getpid()).stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as response:
            raise_if_transient(response)
            if response.status_code != 200:
                raise DatasetError(refusal(response, location))
            with target.open("wb") as file:
                for chunk in response.iter_bytes():
                    if file.write(chunk) and file.tell() > most_bytes:
                        raise DatasetError(f"{location} has more than {most_bytes:,} bytes; upload it again")

    def _copy_fsspec(self, path: str, location: str, target: Path) -> None:
        protocol = self._url.partition("://")[0]
        try:
            # Made anew each time, since one from before a fork does not work. fsspec keeps one per process.
            storage, root = fsspec.url_to_fs(self._url, **self._options)
        except (ImportError, ValueError) as error:
            remedy = f"; pip install {_LIBRARIES[protocol]}" if protocol in _LIBRARIES else ""
            raise ConfigError(f"cannot open {self.location}: {error}{remedy}") from None
        try:
            storage.get_file(f"{root}/{path}", str(target))
        except FileNotFoundError:
            raise DatasetError(f"{location} does not exist; check the address, or upload it again") from None
        except PermissionError as error:
            raise DatasetError(f"{location} is refused ({error}); check your credentials") from None
        except Exception as error:  # Each storage library has its own.
            raise TransientError(f"{type(error).__name__}: {error}") from None
