"""What running tasks tell whoever is watching the build."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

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

HELD_OUT, REPEATS, OTHER = "held-out data", "repeated data", "other matters"
"""The topics of warnings."""
_KEPT_PER_TOPIC = 20


@dataclass
class KeptWarnings:
    """The first few of each topic, so that one topic never crowds out another, and a count of the rest."""

    kept: dict[str, list[str]] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)

    def add(self, text: str, topic: str) -> None:
        if text in (kept := self.kept.setdefault(topic, [])):
            return
        if len(kept) < _KEPT_PER_TOPIC:
            kept.append(text)
        else:
            self.dropped[topic] = self.dropped.get(topic, 0) + 1

    def extend(self, later: "KeptWarnings") -> None:
        for topic, texts in later.kept.items():
            for text in texts:
                self.add(text, topic)
        for topic, count in later.dropped.items():
            self.dropped[topic] = self.dropped.get(topic, 0) + count

    def __iter__(self) -> Iterator[str]:
        for topic, texts in self.kept.items():
            yield from texts
            if count := self.dropped.get(topic):
                yield (
                    f"{len(texts)} warnings about {topic} are kept, and reading gave {count:,} more. "
                    "To see the rest, mend those files and build again"
                )


_collected: contextvars.ContextVar[KeptWarnings | None] = contextvars.ContextVar("collected", default=None)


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


def warn(text: str, topic: str = OTHER) -> None:
    """About the corpus: on a build's display, or else in the log, as for `iter_texts()`."""
    if (collected := _collected.get()) is not None:
        collected.add(str(text), topic)
    emit(Note(str(text), warning=True))


@contextlib.contextmanager
def collecting_warnings(collected: KeptWarnings) -> Iterator[None]:
    """What this thread gives `warn` meanwhile is also added to `collected`."""
    token = _collected.set(collected)
    try:
        yield
    finally:
        _collected.reset(token)


def log(note: Note) -> None:
    logging.getLogger("shardmill").log(
        logging.WARNING if note.warning else logging.INFO, "%s", printable(note.text)
    )
