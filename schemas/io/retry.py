"""When to try a request again, how long to wait, and what to say when it is no use."""

import email.utils
import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import httpx2
from huggingface_hub import constants, get_token
from huggingface_hub.utils import parse_ratelimit_headers

from shardmill.schemas.errors import SourceError
from shardmill.schemas.io.urls import without_secrets

T = TypeVar("T")

_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 60
_LONGEST_TOLD_SECONDS = 3600


def _hide_secrets(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            without_secrets(str(each)) if isinstance(each, httpx2.URL) else each for each in record.args
        )
    return True


# httpx logs each request's whole URL, with its password and its signature.
logging.getLogger("httpx2").addFilter(_hide_secrets)


class TransientError(Exception):
    """A failure that may be gone on the next try, perhaps after the wait that the server asked for."""

    def __init__(self, cause: str, told_seconds: float | None = None) -> None:
        super().__init__(cause)
        self.told_seconds = told_seconds


def hub_token_for(url: str) -> dict[str, str]:
    """The header that logs in, if `url` is the Hub's.

    httpx drops it when a redirect leads to another origin.
    """
    is_hub = url.startswith(f"{constants.ENDPOINT}/") and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
    token = is_hub and get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}


def refusal(response: httpx2.Response, what: str, way_out: str = "") -> str:
    """Why the host will not give `what`, and the remedy."""
    status, code = response.status_code, response.headers.get("X-Error-Code")
    if code == "GatedRepo":
        return (
            f"{what} is gated; accept its terms on its page at the Hub, "
            "then log in with `hf auth login` or set HF_TOKEN"
        )
    if status == 402:
        return (
            f"{what} cannot be fetched: your account's download allowance is spent (HTTP 402); "
            "wait for it to renew, change your plan, or use a local copy"
        )
    if code == "RevisionNotFound":
        return f"{what} has no such revision; check --revision"
    usual = "check the address" if status in (404, 410) else "check the address, and your access to it"
    return f"{what} answered HTTP {status} {response.reason_phrase}; {way_out or usual}"


def raise_if_transient(response: httpx2.Response) -> None:
    if response.status_code in (408, 429) or response.status_code >= 500:
        raise TransientError(f"HTTP {response.status_code} {response.reason_phrase}", _told_seconds(response))


def _told_seconds(response: httpx2.Response) -> float | None:
    limit = parse_ratelimit_headers(response.headers)
    if response.status_code == 429 and limit and not limit.remaining:  # The Hub sends it with every answer.
        return limit.reset_in_seconds + 1  # It rounds down.
    after = response.headers.get("Retry-After", "")
    if after.isdecimal():
        return int(after)
    date = email.utils.parsedate_tz(after)
    return email.utils.mktime_tz(date) - time.time() if date else None


class Retry:
    """Counts the failures in a row of one read."""

    def __init__(
        self, location: str, retries: int, tell: Callable[[str], None], stopped: threading.Event | None = None
    ) -> None:
        self.failures = 0
        self._location, self._retries, self._tell = location, retries, tell
        self._stopped = stopped or threading.Event()

    def run(self, attempt: Callable[[], T]) -> T:
        """`attempt()`, again and again. One that gets somewhere before it fails should zero `failures`."""
        while True:
            try:
                return attempt()
            except TransientError as error:
                self._wait(str(error), error.told_seconds)
            except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError) as error:
                # Their messages quote the URL or a header, and so perhaps a secret.
                raise SourceError(
                    f"cannot request {self._location} ({type(error).__name__}); check it"
                ) from None
            except httpx2.RequestError as error:
                self._wait(f"{type(error).__name__}: {error}", None)

    def _wait(self, cause: str, told_seconds: float | None) -> None:
        self.failures += 1
        if (told_seconds or 0) > _LONGEST_TOLD_SECONDS:
            raise SourceError(
                f"{self._location} answered {cause}, and asks for a wait of hours; try again later"
            )
        if self.failures > self._retries:
            raise SourceError(
                f"cannot read {self._location}: {cause}, {self.failures} time(s) in a row; "
                "check the address and the network, or try again later"
            )
        seconds = max(
            told_seconds or 0,
            min(_FIRST_WAIT_SECONDS * 2 ** min(self.failures - 1, 20), _LONGEST_WAIT_SECONDS),
        )
        if seconds >= 2:
            self._tell(f"{self._location}: {cause}; trying again in {seconds:.0f} s")
        if self._stopped.wait(seconds):
            raise SourceError(f"reading {self._location} was stopped")
