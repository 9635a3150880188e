"""Parts: the files in which tokens wait between Tokenize and Write.

A part holds consecutive records of the corpus, sorted by key, so that any range of keys is one stretch
of the file. It has the columns of `Index`, one after the other, and then the tokens, without BOS or EOS.
Skipped records have an entry too, with no tokens, so every count can be taken from the parts alone.
"""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.sources.base import Fate
from shardmill.pipelines.storage import write_whole


class Index(NamedTuple):
    key: NDArray[Any]
    """A hash of the file's name and the record's position."""
    text_hash: NDArray[Any]
    token_hash: NDArray[Any]
    record: NDArray[Any]
    """The record's number within the part, in the corpus's order."""
    start: NDArray[Any]
    """Where its tokens are among the part's."""
    length: NDArray[Any]
    fate: NDArray[Any]
    repaired: NDArray[Any]


_DTYPES = ("u8", "u8", "u8", "u4", "u4", "u4", "u2", "u2")
ENTRY_BYTES = sum(np.dtype(dtype).itemsize for dtype in _DTYPES)


@dataclass(frozen=True)
class Part:
    path: str
    records: int
    tokens: int
    documents: int
    tokenless: int
    """Documents whose text gave no token."""
    first_doc_id: int = 0
    """Known from Plan on. A document's id is its record's number in the whole corpus."""

    def open(self) -> tuple[Index, memoryview]:
        """The index and the tokens' bytes, mapped for as long as either is referred to."""
        with open(self.path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        columns, offset = [], 0
        for dtype in _DTYPES:
            columns.append(np.frombuffer(data, dtype, self.records, offset))
            offset += columns[-1].nbytes
        return Index(*columns), memoryview(data)[offset:]


class PartWriter:
    """Collects records in the corpus's order, and stores them in the order of their keys."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: list[tuple[NDArray[np.integer], ...]] = []
        self._tokens: list[NDArray[np.unsignedinteger]] = []

    def add(
        self,
        tokens: NDArray[np.unsignedinteger],
        *,
        key: NDArray[np.uint64],
        text_hash: NDArray[np.uint64],
        token_hash: NDArray[np.uint64],
        length: NDArray[np.int64],
        fate: NDArray[np.uint8],
        repaired: NDArray[np.bool_],
    ) -> None:
        self._entries.append((key, text_hash, token_hash, length, fate, repaired.view(np.uint8)))
        self._tokens.append(tokens)
        self.size += tokens.nbytes + len(key) * ENTRY_BYTES

    def commit(self, path: Path) -> Part:
        key, text_hash, token_hash, length, fate, repaired = map(
            np.concatenate, zip(*self._entries, strict=True)
        )
        tokens = np.concatenate(self._tokens).data
        self._tokens.clear()
        order = np.argsort(key, kind="stable")
        ends = np.cumsum(length)[order]
        length = length[order]
        start = np.cumsum(length) - length
        index = Index(
            key[order],
            text_hash[order],
            token_hash[order],
            order,
            start,
            length,
            fate[order],
            repaired[order],
        )
        with write_whole(path, durable=False) as file:
            for column, dtype in zip(index, _DTYPES, strict=True):
                file.write(column.astype(dtype).data)
            file.writelines(tokens[a:b] for a, b in zip((ends - length).data, ends.data, strict=True))
        stored = index.fate == Fate.STORED
        return Part(str(path), len(key), len(tokens), int(stored.sum()), int((length[stored] == 0).sum()))
