"""Copy one whole file from a URL, with retries."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardmill.loader.store.over_fsspec import copy_over_fsspec
from shardmill.loader.store.over_http import copy_over_http
from shardmill.schemas.errors import DatasetError
from shardmill.schemas.io.hub import hub_file_url
from shardmill.schemas.io.retry import Retry
from shardmill.schemas.io.urls import below, climb, is_url, without_secrets

# "Too many requests" is no sign of a wrong address, and is to be expected when all ranks start at once.
_THROTTLED_RETRIES = 20


class Store:
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options = url.rstrip("/"), options
        self.location = without_secrets(self._url).rstrip("/")

    def copy(self, path: str, target: Path, most_bytes: int, retries: int, check: Callable[[], None]) -> None:
        """`check` may raise `TransientError` about what arrived. A failure may delete `target`."""
        url, path = climb(self._url, path)
        location, headers = f"{without_secrets(url).rstrip('/')}/{path}", self._options.get("headers", {})

        def attempt() -> None:
            if url.startswith("hf://"):
                copy_over_http(hub_file_url(url, path), headers, location, target, most_bytes)
            elif is_url(url):
                copy_over_http(below(url, path), headers, location, target, most_bytes)
            else:
                copy_over_fsspec(url, self._options, path, location, target)
            check()

        log = logging.getLogger("shardmill")
        log.info("fetching %s", location)
        retry = Retry(
            location, retries, log.warning, throttled_retries=_THROTTLED_RETRIES, failure=DatasetError
        )
        retry.run(attempt)
