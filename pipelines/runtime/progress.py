"""Show how a build is going: live on a terminal, and as plain lines elsewhere."""

import contextlib
import datetime
import logging
import os
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shardmill.pipelines.runtime.events import Event, Note, Read, listeners, log
from shardmill.pipelines.runtime.terminal import printable
from shardmill.schemas.quantities import format_size
from shardmill.schemas.settings import Settings

PLAIN_INTERVAL_SECONDS = 5


class Display:
    """Sends notes to the log, and shows no progress."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def begin(self, source_bytes: int | None, settings: Settings) -> None:
        """The job starts now, with this much to read."""

    def show(self, event: Event) -> None:
        if isinstance(event, Note) and self._is_new(event):
            log(event)

    def _is_new(self, note: Note) -> bool:
        """A warning comes when it arises, and again with the build's report."""
        is_new = note.text not in self._warned
        if note.warning:
            self._warned.add(note.text)
        return is_new


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Nobody reads the progress any more, which is no reason to stop. rich would exit."""
        self.quiet = True
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


class _Stderr(Display):
    def __init__(self, bars: Progress) -> None:
        super().__init__()
        self._bars = bars
        self._lock = threading.Lock()

    def begin(self, source_bytes: int | None, settings: Settings) -> None:
        self._source_bytes, self._settings = source_bytes, settings
        self._size = self._documents = self._tokens = self._rows = 0
        self._started = self._printed = self._last_read = time.monotonic()
        self._finished = ""
        self._bar = self._bars.add_task("Tokenizing", total=None, detail="")

    def show(self, event: Event) -> None:
        with self._lock:
            now = time.monotonic()
            if isinstance(event, Note):
                if self._is_new(event):
                    self._print(f"warning: {event.text}" if event.warning else event.text)
            elif isinstance(event, Read):
                self._size += event.size
                self._documents += event.documents
                self._tokens += event.tokens
                self._last_read = now
                self._update("Tokenizing", self._share_read(), now - self._started, self._reading(now))
            else:
                self._rows += event.rows
                detail = f"{self._rows:,} of {event.total:,} rows"
                self._update("Writing", self._rows / event.total, now - self._last_read, detail)

    def _share_read(self) -> float | None:
        """By whichever end is nearest: the source's, or a limit."""
        ends = (
            (self._size, self._source_bytes),
            (self._documents, self._settings.max_samples),
            (self._tokens, self._settings.max_tokens),
        )
        return max((min(1, done / total) for done, total in ends if total), default=None)

    def _reading(self, now: float) -> str:
        tokens = f"{self._tokens / 1e6:,.1f}M tokens" if self._tokens >= 1e6 else f"{self._tokens:,} tokens"
        if not self._size:
            return f"{self._documents:,} documents, {tokens}"
        total = f" of {format_size(self._source_bytes)}" if self._source_bytes else ""
        return (
            f"{format_size(self._size)}{total}, {tokens}, {format_size(self._size / (now - self._started))}/s"
        )

    def _update(self, stage: str, share: float | None, seconds: float, detail: str) -> None:
        if share and share < 1:
            detail += f", {datetime.timedelta(seconds=round(seconds * (1 - share) / share))} left"
        total = None if share is None else 1
        self._bars.update(self._bar, description=stage, completed=share or 0, total=total, detail=detail)
        now = time.monotonic()
        due = now - self._printed >= PLAIN_INTERVAL_SECONDS or (share == 1 and stage != self._finished)
        if self._bars.disable and due:
            self._printed, self._finished = now, stage if share == 1 else ""
            self._print(f"{stage}: {detail}")

    def _print(self, text: str) -> None:
        self._bars.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def open_display(progress: bool) -> Iterator[Display]:
    """Until it closes, the display also shows the events of this process."""
    with contextlib.ExitStack() as stack:
        display = Display()
        if progress:
            console = _Console(stderr=True)
            columns = (TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[detail]}"))
            bars = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
            display = _Stderr(bars if bars.disable else stack.enter_context(bars))
        listeners.append(display.show)
        stack.callback(listeners.remove, display.show)
        yield display


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence Beam's noise, and httpx, which logs signed URLs."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("apache_beam", "httpx2"))}
    # Beam also logs to the root logger, and would give it a handler if it had none.
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
        root.removeHandler(handler)
