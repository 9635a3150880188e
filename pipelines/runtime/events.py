"""What running tasks tell whoever is watching the build."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardmill.pipelines.runtime.terminal import printable


@dataclass(frozen=True)
class Read:
    """This many more bytes of the source were read, and documents and tokens made."""

    size: int
    documents: int
    tokens: int
    is_reused: bool = False
    """Whether they were found in the cache."""


@dataclass(frozen=True)
class Wrote:
    """This many more rows, of `total`, are in shards."""

    rows: int
    total: int


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


Event = Read | Wrote | Note
Listener = Callable[[Event], None]

listeners: list[Listener] = []
"""In a worker, the way to the launcher. In the launcher, the display."""
_watching: contextvars.ContextVar[tuple[Listener, ...]] = contextvars.ContextVar("watching", default=())


def emit(event: Event) -> None:
    """Where nobody listens, as in a user's own pipeline or for `iter_texts()`, a note goes to the log."""
    for listener in (*listeners, *_watching.get()):
        listener(event)
    if isinstance(event, Note) and not listeners:
        log(event)


@contextlib.contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Meanwhile `listener` also gets this thread's events."""
    token = _watching.set((listener,))
    try:
        yield
    finally:
        _watching.reset(token)


def note(text: str) -> None:
    emit(Note(text))


def warn(text: str) -> None:
    """About the corpus: on a build's display, or else in the log, as for `iter_texts()`."""
    emit(Note(text, warning=True))


def log(note: Note) -> None:
    logging.getLogger("shardmill").log(
        logging.WARNING if note.warning else logging.INFO, "%s", printable(note.text)
    )
