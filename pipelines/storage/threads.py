"""Make several requests at once."""

from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The results in order. With fewer than two `threads`, it runs in the caller's own."""
    if threads < 2:
        return list(map(function, items))
    with ThreadPool(threads) as pool:  # Unlike an executor's, its threads do not outlive Ctrl-C.
        return list(pool.imap(function, items))
