"""Which of a server's answers are worth another try, and what to say about the others."""

import email.utils
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from shardmill.schemas.io.hub import hub_endpoint
from shardmill.schemas.io.retry import ThrottledError, TransientError
from shardmill.schemas.io.urls import origin_of

# The Hub sends RateLimit with every answer: `r` requests are left for the next `t` seconds.
_SPENT_LIMIT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")


class Answer(NamedTuple):
    """The head of an HTTP response, whichever client received it."""

    status: int
    reason: str
    headers: Mapping[str, str]
    """By names in lower case."""
    is_from_hubs_store: bool = False
    """Whether it comes from a host that the Hub redirected to."""


def has_left_hub(asked_url: str, answering_url: str) -> bool:
    return origin_of(asked_url) == origin_of(hub_endpoint()) != origin_of(answering_url)


def raise_if_transient(answer: Answer) -> None:
    cause = f"HTTP {answer.status} {answer.reason}"
    if answer.status == 429:
        raise ThrottledError(cause, _told_seconds(answer))
    if answer.status == 408 or answer.status >= 500:
        raise TransientError(cause, _told_seconds(answer))
    # The Hub has granted access, so it is the signed link that failed. The next try gets a new one.
    if answer.status == 403 and answer.is_from_hubs_store:
        raise TransientError(f"{cause} from the host that the Hub redirects to")


def refusal(answer: Answer, what: str, way_out: str = "") -> str:
    """Why the host will not give `what`, and the remedy."""
    status, code = answer.status, answer.headers.get("x-error-code")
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
    return f"{what} answered HTTP {status} {answer.reason}; {way_out or usual}"


def cause_of(error: Exception) -> str:
    """A library's error, as part of a message of ours."""
    return f"{type(error).__name__}: {error}"


def bad_request(error: Exception, location: str) -> str:
    """Why no request can be made. The error's own text is left out, since it may quote a secret."""
    return f"cannot request {location} ({type(error).__name__}); check it"


def is_store_refusal(error: Exception) -> bool:
    """Whether s3fs or gcsfs raised this for a 401 or a 403."""
    return (
        isinstance(error, PermissionError)
        or str(error).startswith("Forbidden")  # gcsfs's 403
        or getattr(error, "code", None) == 401
    )


def _told_seconds(answer: Answer) -> float | None:
    if answer.status == 429 and (limit := _SPENT_LIMIT.search(answer.headers.get("ratelimit", ""))):
        return int(limit[1]) + 1  # It rounds down.
    after = answer.headers.get("retry-after", "")
    if after.isdecimal():
        return int(after)
    date = email.utils.parsedate_tz(after)
    return email.utils.mktime_tz(date) - time.time() if date else None
