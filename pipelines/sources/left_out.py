"""The count of the files that a build does not read."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardmill.schemas.errors import SourceError
from shardmill.schemas.quantities import first_few, format_size, plural


@dataclass
class Files:
    files: int = 0
    bytes: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass
class LeftOut:
    by_reason: dict[str, Files] = field(default_factory=dict)

    def count(self, reason: str, files: Iterable[tuple[str, int]]) -> None:
        """Each file comes with its size."""
        for location, size in files:
            self._add(reason, Files(1, size, [location]))

    def add(self, later: "LeftOut") -> None:
        for reason, files in later.by_reason.items():
            self._add(reason, files)

    def _add(self, reason: str, more: Files) -> None:
        total = self.by_reason.setdefault(reason, Files())
        total.files += more.files
        total.bytes += more.bytes
        total.examples += more.examples[: 3 - len(total.examples)]

    def lines(self) -> list[str]:
        return [
            f"left out {plural(each.files, 'file')}, {format_size(each.bytes)} ({reason}): "
            f"{first_few(each.examples, each.files)}"
            for reason, each in self.by_reason.items()
        ]

    def nothing_left(self, subject: str) -> SourceError:
        return SourceError("\n".join([f"{subject} no file to read", *self.lines()]))


_total: contextvars.ContextVar[LeftOut | None] = contextvars.ContextVar("total", default=None)


@contextlib.contextmanager
def counting_left_out(total: LeftOut) -> Iterator[None]:
    """What an archive holds is known only to the task that reads it. Meanwhile, it adds to `total`."""
    token = _total.set(total)
    try:
        yield
    finally:
        _total.reset(token)


def report_left_out(left_out: LeftOut) -> None:
    if total := _total.get():
        total.add(left_out)
