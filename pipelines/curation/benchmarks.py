"""Decontamination: an index of the benchmarks' n-grams, and the search for them in documents.

A document is contaminated if it shares 13 words in a row with a string of a benchmark, or holds the whole of
one that has 8 to 12 words. A character of an unspaced script counts as a part of a word, and a stretch that
is nearly all numbers does not count. Most words are ruled out by one bit, which says whether any such stretch
starts with the 8 words from there on.
"""

import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.pipelines.curation.characters import are_numerals
from shardmill.pipelines.curation.words import Hashes, Words, extend, in_groups, split_words
from shardmill.pipelines.storage.arrow import batch_chunks, numbers_array, strings_array
from shardmill.pipelines.storage.staged import StagedInput
from shardmill.schemas.shard import array_view

FEWEST_WORDS, MOST_WORDS, FEWEST_BESIDES_NUMBERS = 8, 13, 4
# A stretch of Thai has up to 65. At these sizes, the search goes on only where one may follow.
_OPENING_SIZES = range(FEWEST_WORDS + 1, sys.maxsize, 8)
_BITS_PER_GRAM, _MOST_BITS = 32, 2**29


class BenchmarkString(NamedTuple):
    file: str
    record: int
    text: str


class _Index(NamedTuple):
    grams: Hashes
    """Sorted."""
    words: NDArray[np.uint32]
    """Where each first occurs, counted through all the strings."""
    openings: NDArray[np.uint8]
    """A bit for each gram's first 8 words, and for its first so many of `_OPENING_SIZES`."""
    wholes: NDArray[np.uint8]
    """A bit for each gram."""


@dataclass(frozen=True)
class Benchmarks:
    index: StagedInput
    grams: int
    strings: StagedInput
    """Where each is from. Their text is not stored."""

    @classmethod
    def store(cls, strings: list[BenchmarkString], folder: str) -> "Benchmarks":
        files, records, texts = zip(*strings, strict=True)
        index, first_words = _make_index(list(texts))
        columns = [strings_array(files), *map(numbers_array, (np.array(records, np.uint64), first_words))]
        table = pa.record_batch(columns, names=["file", "record", "first_word"])
        return cls(
            StagedInput.store(f"{folder}/benchmarks.index", [each.view(np.uint8).data for each in index]),
            len(index.grams),
            StagedInput.store(f"{folder}/benchmarks.arrow", batch_chunks(table)),
        )

    @property
    def fingerprint(self) -> str:
        return f"--decontaminate {self.index.checksum}"

    def overlaps(self, words: Words) -> Iterator[tuple[int, int, int]]:
        """Each contaminated text, its first word that starts a shared stretch, and the benchmarks' word."""
        if len(words.hashes) < FEWEST_WORDS:
            return
        index, grams = _open_index(self), words.grams(FEWEST_WORDS)
        starts = np.flatnonzero(_has_bit(index.openings, grams))
        grams, found = grams[starts], []
        room = words.bounds[words.text_of(starts) + 1] - starts
        for size in itertools.count(FEWEST_WORDS):
            maybe = np.flatnonzero(_has_bit(index.wholes, grams) & (room >= size))
            at = np.minimum(index.grams.searchsorted(grams[maybe]), len(index.grams) - 1)
            is_there = index.grams[at] == grams[maybe]
            found.append((starts[maybe[is_there]], index.words[at[is_there]]))
            grams = extend(grams, words.hashes.take(starts + size, mode="clip"))
            if size + 1 in _OPENING_SIZES:
                goes_on = _has_bit(index.openings, grams) & (room > size)
                starts, grams, room = starts[goes_on], grams[goes_on], room[goes_on]
            if not len(starts):
                break
        ours, theirs = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((theirs, ours))
        texts, firsts = np.unique(words.text_of(ours[order]), return_index=True)
        yield from zip(
            texts.tolist(), ours[order[firsts]].tolist(), theirs[order[firsts]].tolist(), strict=True
        )

    def places(self, words: NDArray[np.int64]) -> pa.RecordBatch:
        """The `file` and the `record` of each of these words."""
        strings = _open_strings(self.strings)
        numbers = array_view(strings["first_word"]).searchsorted(words, "right") - 1
        return strings.select(["file", "record"]).take(numbers_array(numbers))


def _make_index(texts: list[str]) -> tuple[_Index, NDArray[np.int64]]:
    """Also gives each text's first word."""
    found, openings, first_words, offset = [], [], [], 0
    for words in (split_words(texts[group]) for group in in_groups(texts)):
        first_words.append(words.bounds[:-1] + offset)
        starts, sizes = stretches_to_find(words)
        if len(starts):
            openings.append(grams := words.grams(FEWEST_WORDS)[starts])
            grams = grams.copy()
            for size in range(FEWEST_WORDS, sizes.max()):
                longer = np.flatnonzero(sizes > size)
                grams[longer] = extend(grams[longer], words.hashes[starts[longer] + size])
                if size + 1 in _OPENING_SIZES:
                    openings.append(grams[longer])
            found.append(((starts + offset).astype(np.uint32), grams))
        offset += len(words.hashes)
    places, grams = map(np.concatenate, zip(*found, strict=True))
    del found
    grams, firsts = np.unique(grams, return_index=True)
    size = _filter_bytes(len(grams))
    index = _Index(grams, places[firsts], _bits(np.concatenate(openings), size), _bits(grams, size))
    return index, np.concatenate(first_words)


def stretches_to_find(words: Words) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The first word of each, and its number of words."""
    before, counts = words.tenths_before(), np.diff(words.bounds)
    starts, ends = np.arange(len(words.hashes)), np.repeat(words.bounds[1:], counts)
    stops = before.searchsorted(before[:-1] + 10 * MOST_WORDS)
    is_whole_text = starts == np.repeat(words.bounds[:-1], counts)
    is_long_enough = (stops <= ends) | (is_whole_text & (before[ends] - before[:-1] >= 10 * FEWEST_WORDS))
    stops = np.minimum(stops, ends)
    besides_numbers = np.append(0, np.cumsum(np.diff(before) * ~are_numerals(words.initials())))
    has_words = besides_numbers[stops] - besides_numbers[:-1] >= 10 * FEWEST_BESIDES_NUMBERS
    return starts[is_long_enough & has_words], (stops - starts)[is_long_enough & has_words]


def _filter_bytes(grams: int) -> int:
    return min(_MOST_BITS, 1 << (max(grams, 8) * _BITS_PER_GRAM - 1).bit_length()) // 8


def _bit_of(hashes: Hashes, size: int) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    number = (hashes >> np.uint64(62 - size.bit_length())).view(np.int64)
    return number >> 3, np.uint8(1) << (number.astype(np.uint8) & np.uint8(7))


def _bits(hashes: Hashes, size: int) -> NDArray[np.uint8]:
    bits = np.zeros(size, np.uint8)
    np.bitwise_or.at(bits, *_bit_of(hashes, size))
    return bits


def _has_bit(bits: NDArray[np.uint8], hashes: Hashes) -> NDArray[np.bool_]:
    byte, bit = _bit_of(hashes, len(bits))
    return (bits.take(byte) & bit) != 0  # type: ignore[no-any-return]


@functools.lru_cache(1)
def _open_index(benchmarks: Benchmarks) -> _Index:
    data, count = np.frombuffer(benchmarks.index.read(), np.uint8), benchmarks.grams
    grams, words, openings, wholes = np.split(data, np.cumsum([8 * count, 4 * count, _filter_bytes(count)]))
    return _Index(grams.view(np.uint64), words.view(np.uint32), openings, wholes)


@functools.lru_cache(1)
def _open_strings(strings: StagedInput) -> pa.RecordBatch:
    return pa.ipc.open_stream(strings.read()).read_next_batch()
