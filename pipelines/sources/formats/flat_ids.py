"""Flat files of token ids, in which EOS ends each document: with NumPy's header, llm.c's, or none."""

import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.sources.base import Advance
from shardmill.pipelines.sources.formats.piece import FilePiece
from shardmill.pipelines.sources.formats.streams import (
    BUFFER_BYTES,
    compression_of,
    open_content,
    require_text,
)
from shardmill.pipelines.sources.formats.token_ids import PADDING_RUN, IdsColumn, OnlyIds, outside_vocabulary
from shardmill.schemas.errors import SourceError
from shardmill.schemas.other_formats import LLMC_HEADER_BYTES, LLMC_MAGIC_AND_VERSION
from shardmill.schemas.records import MAX_RECORD_BYTES, Record

_BLOCK_BYTES = 2**20
# So many ids in a row that are every other one tiny are halves of wider ones.
_FEWEST_HALVES = 4
_WIDER = {"uint16": "uint32", "uint32": "int64"}


class _Header(NamedTuple):
    size: int
    dtype: np.dtype[Any]
    count: int | None  # type: ignore[assignment]
    """Of its ids. None if there is no header."""


class FlatIds(FilePiece):
    """A document belongs to the piece in which it begins. Its position is the number of ids before it.

    A flaw in such a file makes all of it doubtful, so each stops the build.
    """

    format_name = "flat token"

    def _can_cut(self) -> bool:
        return not compression_of(self.name)

    def place(self, index: int, position: int) -> str:
        return f"{self.file.location}, the document at token {position:,}"

    def _read(self, advance: Advance) -> Iterator[Record]:
        fields = OnlyIds(self.reading.columns)
        if fields.column.eos_id is None:
            raise self._flaw("is cut into documents at EOS, and the tokenizer has none; pass --eos-token")
        with open_content(self.file, lambda size: None, span=(0, BUFFER_BYTES)) as stream:
            header = self._header(stream) if stream.peek(1) else None
        if header:
            for position, ids in self._documents(header, fields.column, advance):
                yield Record(position, fields(ids))

    def _header(self, stream: io.BufferedReader) -> _Header:
        require_text(stream, self.name)
        head = stream.peek(12)[:12]
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return self._numpy_header(stream)
        for dtype, start in LLMC_MAGIC_AND_VERSION.items():
            if len(head) == 12 and head.startswith(np.array(start, "<i4").tobytes()):
                return _Header(LLMC_HEADER_BYTES, np.dtype(dtype), int.from_bytes(head[8:], "little"))
        if not self.reading.token_dtype:
            raise self._flaw(
                "has no header, and no .idx of Megatron's was found for it. Say how wide its ids are: "
                "--token-dtype uint16, as nanoGPT writes them, or --token-dtype uint32"
            )
        return _Header(0, np.dtype(self.reading.token_dtype), None)

    def _numpy_header(self, stream: io.BufferedReader) -> _Header:
        try:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_first_version
                else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read(stream)
        except ValueError as error:
            raise self._flaw(f"is cut short or damaged ({error!s:.200}); fetch it again") from None
        if dtype.kind not in "iu" or math.prod(shape) != max(shape, default=0):
            raise self._flaw(
                f"holds {dtype} in the shape {shape}, and not one row of whole numbers. Save its ids flat, "
                "without padding, or as a column input_ids"
            )
        return _Header(stream.tell(), dtype, math.prod(shape))

    def _documents(
        self, header: _Header, column: IdsColumn, advance: Advance
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        size = header.dtype.itemsize
        first = max(0, -(-(self.start - header.size) // size))
        stop = math.inf if self.stop is None else -(-(self.stop - header.size) // size)
        # A later piece looks at the id before its first, and passes over the document that it is in.
        start, position = None if first else 0, max(0, first - 1)
        held: list[NDArray[Any]] = []
        for block in self._blocks(header, column, position, advance) if first < stop else ():
            taken = 0
            for end in (np.flatnonzero(block == column.eos_id) + 1).tolist():
                if start is not None:
                    yield start, np.concatenate([*held, block[taken:end]]) if held else block[taken:end]
                start, taken, held = position + end, end, []
                if start >= stop:
                    return
            position += len(block)
            if start is None and position >= stop:
                return
            if start is not None and taken < len(block):
                held.append(block[taken:])
                if 4 * (position - start) > MAX_RECORD_BYTES:
                    raise self._without_eos(
                        f"in the {position - start:,} ids from token {start:,} on", header, column
                    )
        if start == 0 and held:
            raise self._without_eos("at all", header, column)
        if start is not None and held:
            yield start, np.concatenate(held)

    def _blocks(
        self, header: _Header, column: IdsColumn, position: int, advance: Advance
    ) -> Iterator[NDArray[Any]]:
        """The ids from this one on."""
        itemsize = header.dtype.itemsize
        at = header.size + position * itemsize
        if self.file.size is not None and not compression_of(self.name):
            self._require_size(header, self.file.size)
        span = (at if self.start else 0, self.stop + 2 * _BLOCK_BYTES) if self.stop else None
        with open_content(self.file, advance, span=span) as stream:
            skipped = stream.seek(at) if self.start else len(stream.read(at))
            while data := stream.read(_BLOCK_BYTES):
                skipped += len(data)
                block = np.frombuffer(data, header.dtype, len(data) // itemsize)
                self._require_ids(block, position, header, column)
                position += len(block)
                yield block
        self._require_size(header, skipped)

    def _require_size(self, header: _Header, size: int) -> None:
        count, rest = divmod(size - header.size, header.dtype.itemsize)
        if header.count is None and rest:
            raise self._flaw(
                f"has {size:,} bytes, which is no whole number of {header.dtype} ids. It is cut short, or "
                "--token-dtype is wrong"
            )
        if header.count is not None and (count, rest) != (header.count, 0):
            raise self._flaw(
                f"has {max(0, count):,} ids, and its header says {header.count:,}. It is cut short or "
                "damaged; fetch it again"
            )

    def _require_ids(self, ids: NDArray[Any], position: int, header: _Header, column: IdsColumn) -> None:
        if header.count is None and header.dtype.name in _WIDER and not position:
            upper_halves, most = ids[1::2], column.vocab_size >> 8 * header.dtype.itemsize
            if len(upper_halves) >= _FEWEST_HALVES and upper_halves.max() <= most:
                raise self._flaw(
                    f"starts with {', '.join(map(str, ids[:8].tolist()))} as {header.dtype}, where every "
                    f"other id is half of a wider one. Pass --token-dtype {_WIDER[header.dtype.name]}"
                )
        ends = np.flatnonzero(ids == column.eos_id)
        if len(runs := np.flatnonzero(ends[PADDING_RUN - 1 :] - ends[: 1 - PADDING_RUN] < PADDING_RUN)):
            raise self._flaw(
                f"has {PADDING_RUN} EOS in a row at token {position + ends[runs[0]]:,}, which is padding. "
                "Save it without that, or as columns input_ids and attention_mask"
            )
        if (at := outside_vocabulary(ids, column.vocab_size)) is not None:
            raise self._flaw(
                f"has the id {ids[at]:,} at token {position + at:,}, and the tokenizer has only "
                f"{column.vocab_size:,}; check {_suspects(header)}"
            )

    def _without_eos(self, where: str, header: _Header, column: IdsColumn) -> SourceError:
        return self._flaw(
            f"has no EOS (id {column.eos_id}) {where}, so its documents cannot be told apart. Check "
            f"{_suspects(header)}; if another token ends them, name it with --eos-token"
        )

    def _flaw(self, flaw: str) -> SourceError:
        return SourceError(f"{self.file.location} {flaw}")


def _suspects(header: _Header) -> str:
    return "--tokenizer and --token-dtype" if header.count is None else "--tokenizer"
