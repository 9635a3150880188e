"""Put what httpx gives and raises in the terms of `schemas.io`."""

import contextlib
import logging
from collections.abc import Iterator

import httpx2

from shardmill.schemas.errors import SourceError
from shardmill.schemas.io.answers import Answer, bad_request, cause_of, has_left_hub
from shardmill.schemas.io.retry import TransientError
from shardmill.schemas.io.urls import without_secrets


def _hide_secrets(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            without_secrets(str(each)) if isinstance(each, httpx2.URL) else each for each in record.args
        )
    return True


# httpx logs each request's whole URL, with its password and its signature.
logging.getLogger("httpx2").addFilter(_hide_secrets)


def answer_of(response: httpx2.Response) -> Answer:
    first = (response.history or [response])[0]
    is_past_hub = has_left_hub(str(first.url), str(response.url))
    return Answer(response.status_code, response.reason_phrase, response.headers, is_past_hub)


@contextlib.contextmanager
def sorting_failures(location: str) -> Iterator[None]:
    """Raises `TransientError` for those of httpx's errors that another try may mend."""
    try:
        yield
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError) as error:
        raise SourceError(bad_request(error, location)) from None
    except httpx2.RequestError as error:
        raise TransientError(cause_of(error)) from None
