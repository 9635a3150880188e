"""What the readers of all file formats share."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from shardmill.pipelines.sources.base import Advance, SourceFile
from shardmill.pipelines.sources.formats.path_columns import Argument
from shardmill.pipelines.sources.formats.streams import CorruptArchiveError, NotTextError, compression_of
from shardmill.schemas.errors import SourceError
from shardmill.schemas.records import Fields, Record, RecordStatus, Skip

_NO_ARGUMENT = Argument()


@dataclass(frozen=True, kw_only=True)
class Parsing:
    """The readers' options. A source takes each as an argument, and a build from the setting of its name."""

    text_unit: str | None = None
    """By default a line, unless the lines look wrapped."""
    encoding: str = "utf-8"
    format: str | None = None
    """Of files whose names don't say."""
    quoting: bool | None = None
    pretokenized: bool = False
    token_dtype: str | None = None


@dataclass(frozen=True)
class Reading(Parsing):
    """How text is found in files."""

    text_columns: tuple[str, ...] = ("text",)
    """A record's text is in the first that it has."""
    format_covers_txt: bool = False
    """Whether `format` is that of .txt files too."""
    wanted: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    """The columns that steps look at. The steps' fingerprints cover them."""

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        return self.wanted or self.text_columns

    def fingerprinted(self) -> list[object]:
        """The later settings count only where they are set, so that earlier fingerprints stay."""
        later = {"format": self.format, "quoting": self.quoting, "token_dtype": self.token_dtype}
        chosen = [(name, value) for name, value in later.items() if value is not None]
        return [*self.text_columns, self.text_unit or "line", self.encoding, *chosen]

    @functools.cached_property
    def identity(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class FilePiece(abc.ABC):
    """A file, or the records that belong to its bytes from `start` to `stop`."""

    format_name: ClassVar[str]
    record_name: ClassVar[str] = "row"

    file: SourceFile
    reading: Reading
    start: int = 0
    stop: int | None = None
    names: tuple[str, str] | None = None
    """In the dataset and in its shuffle, if the file's own name does not tell it from the others."""
    argument: Argument = _NO_ARGUMENT

    @property
    def name(self) -> str:
        return self.names[0] if self.names else self.file.name

    @property
    def shuffle_name(self) -> str:
        return self.names[1] if self.names else self.file.name

    @property
    def size(self) -> int:
        return (self.stop or self.file.size or 0) - self.start

    @property
    def identity(self) -> str | None:
        identity, cut = self.file.identity, (self.format_name, self.start, self.stop)
        return identity and f"{identity} {self.file.name} {cut} {self.reading.identity}"

    def cut(self, task_bytes: int) -> Iterator[Self]:
        """The whole file in pieces of about `task_bytes`, where the format and the file allow."""
        count = -(-self.size // task_bytes)
        if count < 2 or not (self._can_cut() and self.file.can_seek()):
            yield self
            return
        for index in range(count):
            start, stop = self.size * index // count, self.size * (index + 1) // count
            yield dataclasses.replace(self, start=start, stop=stop)

    def _can_cut(self) -> bool:
        return False

    def records(self, advance: Advance, columns: Sequence[str] = ()) -> Iterator[Record]:
        position, piece = -1, self
        if columns and tuple(columns) != self.reading.columns:
            piece = dataclasses.replace(
                self, reading=dataclasses.replace(self.reading, wanted=tuple(columns))
            )
        try:
            for record in piece._read(advance):
                position = record.position
                yield record
        except MemoryError:
            raise SourceError(
                f"the memory ran out while reading {self.file.location}; try fewer --workers. "
                "If there is plenty, the file may state a wrong size: fetch it again"
            ) from None
        except NotTextError as error:
            yield Record(0, Skip(RecordStatus.DAMAGED_FILE, str(error)))
        except EOFError:
            yield Record(
                position + 1, Skip(RecordStatus.DAMAGED_FILE, "the archive is cut short here; fetch it again")
            )
        except UnicodeError as error:  # UTF-16 and UTF-32 refuse a file that lacks a byte order mark.
            yield Record(position + 1, Skip(RecordStatus.BAD_ENCODING, f"{error}; check --encoding"))
        except CorruptArchiveError as error:
            cause = (
                f"the file is damaged, or is not a {compression_of(self.name)} file ({error}); "
                "fetch it again, correct its name, or leave it out"
            )
            if position >= 0:
                # A checksum comes after the data, so what was read so far may be wrong as well.
                raise SourceError(f"{self.file.location}: {cause}. No part of it can be trusted") from None
            yield Record(0, Skip(RecordStatus.DAMAGED_FILE, cause))

    @abc.abstractmethod
    def _read(self, advance: Advance) -> Iterator[Record]:
        """With a field for each of `reading.columns`."""

    def path_columns(self, member: str | None = None) -> Fields:
        return self.argument.columns(self.file.name, member)

    def place(self, index: int, position: int) -> str:
        """Unless a format says otherwise, a position is a record's number in the file."""
        return f"{self.file.location}, {self.record_name} {position + 1}"
