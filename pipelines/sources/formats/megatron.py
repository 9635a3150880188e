"""Megatron's PREFIX.bin, with the PREFIX.idx that says where its documents are."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.sources.base import Advance, RawFile, SourceFile
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.formats.streams import open_content
from shardmill.pipelines.sources.formats.token_ids import OnlyIds
from shardmill.schemas.errors import SourceError
from shardmill.schemas.other_formats import MEGATRON_HEADER, MEGATRON_MAGIC_AND_VERSION
from shardmill.schemas.records import MAX_RECORD_BYTES, TOO_LARGE, Record

_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DOCUMENTS_AT_ONCE = 2**18


class _Index(NamedTuple):
    """An open .idx. A document is one or more *sequences*."""

    raw: RawFile
    dtype: np.dtype[Any]
    sequences: int
    documents: int

    def lengths(self, start: int, stop: int) -> NDArray[np.int64]:
        return self._numbers(0, "<i4", start, stop)

    def pointers(self, start: int, stop: int) -> NDArray[np.int64]:
        """Each sequence's byte in the .bin."""
        return self._numbers(4 * self.sequences, "<i8", start, stop)

    def bounds(self, start: int, stop: int) -> NDArray[np.int64]:
        """Each document's first sequence, and at last the number of sequences."""
        return self._numbers(12 * self.sequences, "<i8", start, stop)

    def _numbers(self, offset: int, dtype: str, start: int, stop: int) -> NDArray[np.int64]:
        first, end = (
            MEGATRON_HEADER.size + offset + each * np.dtype(dtype).itemsize for each in (start, stop)
        )
        self.raw.expect([(first, end)])
        self.raw.seek(first)
        return np.frombuffer(self.raw.read(end - first), dtype).astype(np.int64)


@dataclass(frozen=True)
class Megatron(FilePiece):
    """Its file is the .bin. A piece has the same share of the documents as of the bytes."""

    format_name = "Megatron"
    record_name = "document"

    index: SourceFile | None = None

    @property
    def identity(self) -> str | None:
        both = super().identity, self.index.identity if self.index else None
        return str(both) if all(both) else None

    def _can_cut(self) -> bool:
        return True

    def _read(self, advance: Advance) -> Iterator[Record]:
        if not self.index:
            raise SourceError(
                f"{self.file.location} needs the .bin of the same name beside it, neither compressed nor "
                "in an archive"
            )
        fields = OnlyIds(self.reading.columns)
        with self.index.open() as raw:
            index, size = self._open(raw, self.index), max(1, self.file.size or 0)
            first, stop = (-(-index.documents * byte // size) for byte in (self.start, self.stop or size))
            for start in range(first, stop, _DOCUMENTS_AT_ONCE):
                edges = self._edges(index, start, min(start + _DOCUMENTS_AT_ONCE, stop)).tolist()
                with open_content(self.file, advance, span=(edges[0], edges[-1])) as stream:
                    stream.seek(edges[0])
                    for number, (begin, end) in enumerate(itertools.pairwise(edges), start):
                        if end - begin > MAX_RECORD_BYTES:
                            stream.seek(end)
                            yield Record(number, TOO_LARGE)
                        else:
                            yield Record(number, fields(np.frombuffer(stream.read(end - begin), index.dtype)))

    def _open(self, raw: RawFile, file: SourceFile) -> _Index:
        raw.expect([(0, MEGATRON_HEADER.size)])
        header = raw.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
        magic, version, code, sequences, bounds = MEGATRON_HEADER.unpack(header)
        if (magic, version) != MEGATRON_MAGIC_AND_VERSION or code not in _DTYPES or not bounds:
            raise SourceError(f"{file.location} is not an index of token ids in Megatron's mmap format")
        size = MEGATRON_HEADER.size + 12 * sequences + 8 * bounds
        if file.size != size:
            raise SourceError(
                f"{file.location} has {file.size or 0:,} bytes, and its header says {size:,}. It is cut "
                "short or damaged, or is of multimodal data"
            )
        index = _Index(raw, np.dtype(_DTYPES[code]), sequences, bounds - 1)
        last = (max(0, sequences - 1), sequences)
        end = int(index.pointers(*last).sum() + index.lengths(*last).sum() * index.dtype.itemsize)
        if end != self.file.size:
            raise SourceError(
                f"{self.file.location} has {self.file.size or 0:,} bytes, and {file.location} says {end:,}. "
                "It is cut short, or the two do not belong together"
            )
        if (index.bounds(0, 1).item(), index.bounds(bounds - 1, bounds).item()) != (0, sequences):
            raise SourceError(
                f"the documents of {file.location} do not cover its sequences, so it is damaged"
            )
        return index

    def _edges(self, index: _Index, start: int, stop: int) -> NDArray[np.int64]:
        """The bytes at which these documents start, and that at which the last ends."""
        bounds = index.bounds(start, stop + 1)
        first, last = bounds.item(0), bounds.item(-1)
        if (np.diff(bounds, prepend=0, append=index.sequences) >= 0).all():
            sizes = index.lengths(first, last) * index.dtype.itemsize
            pointers = index.pointers(first, min(last + 1, index.sequences))
            pointers = np.append(pointers, self.file.size or 0)[: len(sizes) + 1]
            if (sizes >= 0).all() and (np.diff(pointers) == sizes).all() and (first or not pointers[0]):
                return np.asarray(pointers[bounds - first])
        assert self.index
        raise SourceError(
            f"{self.index.location} does not fit {self.file.location}: from document {start + 1:,} to "
            f"{stop:,}, its sequences do not lie end to end. Fetch both again"
        )


def partner_of(location: str) -> str | None:
    """Of a .bin its .idx, and the reverse."""
    stem, _, suffix = location.rpartition(".")
    return {"bin": f"{stem}.idx", "idx": f"{stem}.bin"}.get(suffix)


def paired(pieces: list[FilePiece]) -> list[FilePiece]:
    """With each .bin that has an .idx among them read through that."""
    indexes = {partner_of(each.file.location): each.file for each in pieces if isinstance(each, Megatron)}
    used = {indexes[each.file.location].location for each in pieces if each.file.location in indexes}
    return [
        Megatron(each.file, each.reading, argument=each.argument, index=index.measured())
        if (index := indexes.get(each.file.location))
        else each
        for each in pieces
        if each.file.location not in used
    ]
