"""Let a second thread work through calls, in order, while the first goes on."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class BackgroundCalls:
    """At most `most_waiting` calls are unfinished. With 0, each is made at once, in the caller's thread.

    A call's error is raised by a later `call`, or on leaving the `with` block, which waits for them all.
    """

    def __init__(self, most_waiting: int) -> None:
        self._most_waiting, self._thread = most_waiting, ThreadPoolExecutor(1)
        self._waiting: collections.deque[Future[None]] = collections.deque()

    def call(self, function: Callable[..., None], *args: object) -> None:
        if not self._most_waiting:
            function(*args)
            return
        if len(self._waiting) >= self._most_waiting:
            self._waiting.popleft().result()
        self._waiting.append(self._thread.submit(function, *args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._thread.shutdown()
        while self._waiting and not kind:
            self._waiting.popleft().result()
