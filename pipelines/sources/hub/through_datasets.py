"""A Hub file in a format that only `datasets` reads, such as a WebDataset archive."""

import functools
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardmill.pipelines.sources.base import Advance
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.formats.streams import BUFFER_BYTES
from shardmill.pipelines.sources.remote.file import OpenRemoteFile, RemoteFile
from shardmill.pipelines.storage.library_locks import optional_locks
from shardmill.schemas.errors import SourceError
from shardmill.schemas.fields import fields_in
from shardmill.schemas.records import Fields, Record, Skip, numbered

_PROTOCOL = "shardmill"
_open_files: dict[str, tuple[RemoteFile, Advance]] = {}


@functools.cache
def _register_file_system() -> None:
    """`datasets` gets its bytes from us: the Hub's own file system lists folders, and can repeat bytes."""
    import fsspec

    class FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
        protocol = _PROTOCOL

        def info(self, path: str, **options: Any) -> dict[str, Any]:
            path = self._strip_protocol(path)
            if path not in _open_files:
                raise FileNotFoundError(path)
            return {"name": path, "size": _open_files[path][0].size, "type": "file"}

        def _open(self, path: str, *args: Any, **options: Any) -> io.BufferedReader:
            file, advance = _open_files[self._strip_protocol(path)]
            raw = OpenRemoteFile(file)
            raw.advance = advance
            return io.BufferedReader(raw, BUFFER_BYTES)

    fsspec.register_implementation(_PROTOCOL, FileSystem, clobber=True)


@dataclass(frozen=True)
class DatasetsPiece(FilePiece):
    format_name = "`datasets`"

    builder: str = ""
    builder_options: dict[str, Any] = field(default_factory=dict)

    @property
    def identity(self) -> str | None:
        return super().identity and f"{super().identity} {self.builder} {self.builder_options}"

    def _read(self, advance: Advance) -> Iterator[Record]:
        assert isinstance(self.file, RemoteFile)
        _register_file_system()
        # Only the suffixes are kept, since `datasets` would take brackets in a name for a glob.
        path = f"{id(advance)}/shard.{os.path.basename(self.name).partition('.')[2]}"
        _open_files[path] = (self.file, advance)
        try:
            yield from numbered(self._rows(f"{_PROTOCOL}://{path}"))
        except SourceError:
            raise
        except Exception as error:
            raise SourceError(f"`datasets` cannot read {self.file.location}: {error!r:.500}") from None
        finally:
            del _open_files[path]

    def _rows(self, url: str) -> Iterator[Fields | Skip]:
        import datasets

        with optional_locks():
            rows = datasets.load_dataset(
                self.builder, data_files=url, split="train", streaming=True, **self.builder_options
            )
        for row in rows.decode(False) if rows.features else rows:  # Images and sound stay as they are.
            yield fields_in(row, self.reading.columns)
