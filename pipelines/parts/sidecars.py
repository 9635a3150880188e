"""Sidecars: files beside a part with what some builds need of its text, which later stages lack."""

import json

import numpy as np

from shardmill.pipelines.curation.minhash import HASHES, Signatures
from shardmill.pipelines.parts.part_file import DamagedPartError, Part
from shardmill.pipelines.storage.base import Chunk
from shardmill.pipelines.storage.checked import read_checked

SIGNATURES_SUFFIX, PASSAGES_SUFFIX, PARTITIONS_SUFFIX = ".signatures", ".passages", ".partitions"
EXAMPLES = 10
"""For each reason, of how many dropped records a dataset keeps some text."""


class Sidecars:
    """Of a part that is being made. Its records are numbered from 0."""

    def __init__(self) -> None:
        self._signatures = bytearray()
        self._passages: dict[int, str] = {}
        self._partitions: set[str] = set()
        self._records = 0

    def add(self, records: int, signatures: bytes, passages: dict[int, str], partitions: set[str]) -> None:
        """Of the next batch, which has so many `records`."""
        self._signatures += signatures
        self._partitions |= partitions
        for record, passage in list(passages.items())[: EXAMPLES - len(self._passages)]:
            self._passages[self._records + record] = passage
        self._records += records

    def files(self, suffixes: list[str]) -> dict[str, Chunk]:
        files: dict[str, Chunk] = {SIGNATURES_SUFFIX: memoryview(self._signatures)}
        files[PASSAGES_SUFFIX] = json.dumps(self._passages).encode()
        files[PARTITIONS_SUFFIX] = json.dumps(sorted(self._partitions)).encode()
        return {suffix: files[suffix] for suffix in suffixes}


def read_signatures(part: Part) -> Signatures:
    """Of each record."""
    return np.frombuffer(_read(part.location + SIGNATURES_SUFFIX), np.uint8).reshape(part.records, HASHES)


def read_passage(part: Part, doc_id: int) -> str:
    """Of one of its first contaminated documents, the text around what it shares with a benchmark."""
    return str(json.loads(_read(part.location + PASSAGES_SUFFIX))[str(doc_id - part.first_doc_id)])


def read_partition_names(part: Part) -> list[str]:
    return list(json.loads(_read(part.location + PARTITIONS_SUFFIX)))


def _read(location: str) -> bytes:
    if (data := read_checked(location)) is None:
        raise DamagedPartError(f"{location} has changed")
    return data
