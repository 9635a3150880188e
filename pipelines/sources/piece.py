"""What the readers of all file formats share."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from shardmill.pipelines.sources.base import Advance, Fate, Record, Skip
from shardmill.pipelines.sources.streams import SourceFile


@dataclass(frozen=True)
class FilePiece(abc.ABC):
    """A file, or the stretch of it from `start` to `stop`, in a unit that the format chooses."""

    format_name: ClassVar[str]
    record_name: ClassVar[str]

    file: SourceFile
    column: str
    size: int
    start: int = 0
    stop: int | None = None

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def is_first(self) -> bool:
        return not self.start

    def cut(self, task_bytes: int) -> Iterator[Self]:
        """The whole file in pieces of about `task_bytes`, where the format allows."""
        yield self

    def records(self, advance: Advance) -> Iterator[Record]:
        position = -1
        try:
            for record in self._read(advance):
                position = record[0]
                yield record
        except EOFError:
            cause = "the archive is cut short here; fetch it again"
            yield position + 1, Skip(Fate.DAMAGED_FILE, cause)

    @abc.abstractmethod
    def _read(self, advance: Advance) -> Iterator[Record]: ...

    def place(self, index: int, position: int) -> str:
        return f"{self.file.location}, {self.record_name} {index + 1}"
