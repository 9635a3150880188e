"""Show how a build is going: live on a terminal, and as plain lines elsewhere."""

import contextlib
import datetime
import logging
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shardmill.pipelines.events import Event, Note, Read
from shardmill.pipelines.terminal import printable
from shardmill.schemas.quantities import format_size

PLAIN_INTERVAL_SECONDS = 5


class Display:
    """Sends notes to the log, and shows no progress."""

    def begin(self, source_bytes: int | None) -> None:
        """The job starts now, with this much to read."""

    def show(self, event: Event) -> None:
        if isinstance(event, Note):
            level = logging.WARNING if event.warning else logging.INFO
            logging.getLogger("shardmill").log(level, "%s", printable(event.text))


class _Stderr(Display):
    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._lock = threading.Lock()

    def begin(self, source_bytes: int | None) -> None:
        self._source_bytes = source_bytes
        self._size = self._tokens = self._rows = 0
        self._started = self._printed = self._last_read = time.monotonic()
        self._bar = self._bars.add_task("Tokenizing", total=None, detail="")

    def show(self, event: Event) -> None:
        with self._lock:
            now = time.monotonic()
            if isinstance(event, Note):
                self._print(f"warning: {event.text}" if event.warning else event.text)
            elif isinstance(event, Read):
                self._size += event.size
                self._tokens += event.tokens
                self._last_read = now
                seconds = now - self._started
                total = f" of {format_size(self._source_bytes)}" if self._source_bytes else ""
                detail = (
                    f"{format_size(self._size)}{total}, {self._tokens / 1e6:,.1f}M tokens, "
                    f"{format_size(self._size / seconds)}/s"
                )
                self._update("Tokenizing", self._size, self._source_bytes, seconds, detail)
            else:
                self._rows += event.rows
                detail = f"{self._rows:,} of {event.total:,} rows"
                self._update("Writing", self._rows, event.total, now - self._last_read, detail)

    def _update(self, stage: str, done: int, total: int | None, seconds: float, detail: str) -> None:
        if total and 0 < done < total:
            detail += f", {datetime.timedelta(seconds=round(seconds * (total - done) / done))} left"
        self._bars.update(self._bar, description=stage, completed=done, total=total, detail=detail)
        now = time.monotonic()
        due = now - self._printed >= PLAIN_INTERVAL_SECONDS or done == total
        if self._bars.disable and due:
            self._printed = now
            self._print(f"{stage}: {detail}")

    def _print(self, text: str) -> None:
        self._bars.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def open_display(progress: bool) -> Iterator[Display]:
    if not progress:
        yield Display()
        return
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[detail]}"))
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
    with contextlib.nullcontext() if bars.disable else bars:
        yield _Stderr(bars)
