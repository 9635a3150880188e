"""Try a read again, after a wait that grows.

tenacity, stamina and backoff draw their jitter from the global `random`, which belongs to the trainer. With
our own wait, which must also obey the server, and our own count, which starts over when a read gets further,
a library would supply only the loop, and add a package to the base install.
"""

import random
import threading
from collections.abc import Callable
from typing import TypeVar

from shardmill.schemas.errors import ShardmillError, SourceError

T = TypeVar("T")

_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 60
_LONGEST_TOLD_SECONDS = 3600
# Not the global generator: every rank seeds that alike, and a draw from it would change the training.
_JITTER = random.SystemRandom()


class TransientError(Exception):
    """A failure that may be gone on the next try, perhaps after the wait that the server asked for."""

    def __init__(self, cause: str, told_seconds: float | None = None) -> None:
        super().__init__(cause)
        self.told_seconds = told_seconds


class ThrottledError(TransientError):
    """The server is there, and has too many requests."""


class Retry:
    """Counts the failures in a row of one read.

    The first `throttled_retries` answers of "too many requests" come on top of `retries`.
    Giving up raises `failure`, which says "cannot `verb` `location`".
    """

    def __init__(
        self,
        location: str,
        retries: int,
        tell: Callable[[str], None],
        stopped: threading.Event | None = None,
        throttled_retries: int = 0,
        failure: type[ShardmillError] = SourceError,
        verb: str = "read",
    ) -> None:
        self.failures = self._throttled = 0
        self._location, self._retries, self._tell = location, retries, tell
        self._stopped, self._throttled_retries = stopped or threading.Event(), throttled_retries
        self._failure, self._verb = failure, verb

    def run(self, attempt: Callable[[], T]) -> T:
        """`attempt()`, again and again. One that gets somewhere before it fails should zero `failures`."""
        while True:
            try:
                return attempt()
            except TransientError as error:
                self._wait(error)

    def _wait(self, error: TransientError) -> None:
        self.failures += 1
        self._throttled += isinstance(error, ThrottledError)
        told = error.told_seconds or 0
        if told > _LONGEST_TOLD_SECONDS:
            raise self._failure(
                f"{self._location} answered {error}, and asks for a wait of hours; try again later"
            ) from None
        if self.failures > self._retries + min(self._throttled, self._throttled_retries):
            raise self._failure(
                f"cannot {self._verb} {self._location}: {error}, {self.failures} time(s) in a row; "
                "check the address and the network, or try again later"
            ) from None
        mean = min(_FIRST_WAIT_SECONDS * 2 ** min(self.failures - 1, 20), _LONGEST_WAIT_SECONDS)
        # Processes that were turned away together must not all come back together.
        seconds = max(told, mean / 2) + _JITTER.uniform(0, mean)
        if seconds >= 2:
            self._tell(f"{self._location}: {error}; trying again in {seconds:.0f} s")
        if self._stopped.wait(seconds):
            raise self._failure(f"reading {self._location} was stopped") from None
