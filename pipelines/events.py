"""What running tasks tell whoever is watching the build."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from shardmill.pipelines.terminal import printable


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


def emit(event: Event) -> None:
    for listener in listeners:
        listener(event)


def note(text: str) -> None:
    emit(Note(text))


def log(note: Note) -> None:
    logging.getLogger("shardmill").log(
        logging.WARNING if note.warning else logging.INFO, "%s", printable(note.text)
    )
