"""Texts as the hashes of their words, for near duplicates and for decontamination.

Words ignore letter case, punctuation, spacing, and whether accents are composed. In scripts that are written
without spaces, each character is a word.
Which documents a dataset keeps depends on these exact values.
"""

import bisect
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.characters import SEPARATOR, WORD, character_kinds, tenths_of_a_word
from shardmill.schemas.hashing import mix

Hashes = NDArray[np.uint64]

# The arrays of this much text stay in the CPU's cache.
_GROUP_CHARACTERS = 2**18
_BASE = 0x9E3779B97F4A7C15
# Lower case, with a zero for whatever in ASCII is no letter or digit.
_ASCII = bytes(byte if byte > 127 else ord(chr(byte).lower()) * chr(byte).isalnum() for byte in range(256))
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_PASSAGE_BEFORE, _PASSAGE_AFTER = 80, 220


class Words(NamedTuple):
    """Of several texts, end to end."""

    hashes: Hashes
    bounds: NDArray[np.intp]
    """Text `i` has the words from `bounds[i]` to before `bounds[i + 1]`."""
    starts: NDArray[np.intp]
    origins: NDArray[np.intp]
    data: NDArray[np.uint8]
    """The case-folded bytes, among which each word, and each text, starts."""

    def grams(self, size: int) -> Hashes:
        """The hash of the `size` words from each word on, also where they run into the next text."""
        if size == 1:
            return self.hashes
        if size % 2:
            return extend(self.grams(size - 1)[:-1], self.hashes[size - 1 :])
        half = self.grams(size // 2)
        return extend(half[: -size // 2], half[size // 2 :], size // 2)

    def text_of(self, words: NDArray[np.intp]) -> NDArray[np.intp]:
        return self.bounds.searchsorted(words, "right") - 1

    def initials(self) -> NDArray[np.int32]:
        """The code point that each word starts with."""
        first = self.data[self.starts].astype(np.int32)
        beyond_ascii = np.flatnonzero(first > 127)
        first[beyond_ascii] = _code_points(self.data, self.starts[beyond_ascii])[0]
        return first

    def tenths_before(self) -> NDArray[np.int64]:
        """How much text comes before each word, and in all, in tenths of an English word."""
        return np.append(0, np.cumsum(tenths_of_a_word()[self.initials()], dtype=np.int64))

    def passage(self, word: int, text: str) -> str:
        """The stretch around one of the words of `text`, as it is written."""
        at = int(self.starts[word] - self.origins[self.text_of(np.array(word))])
        if not text.isascii():
            at = bisect.bisect_left(range(len(text)), at, key=lambda stop: len(_folded(text[:stop])))
        start, stop = max(0, at - _PASSAGE_BEFORE), at + _PASSAGE_AFTER
        return f"{'…' if start else ''}{text[start:stop]}{'…' if stop < len(text) else ''}"


def extend(grams: Hashes, following: Hashes, words: int = 1) -> Hashes:
    """The hashes of `grams` with so many more words after each."""
    longer = grams * np.uint64(pow(_BASE, words, 2**64))
    longer += following
    return longer


def in_groups(texts: Sequence[str]) -> Iterator[slice]:
    first = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += len(text) + 1
        if characters >= _GROUP_CHARACTERS or stop == len(texts):
            yield slice(first, stop)
            first, characters = stop, 0


def _folded(text: str) -> bytes:
    if not text.isascii():
        # Folding takes some letters apart, such as Greek's with two accents, but not their capitals.
        text = unicodedata.normalize("NFC", unicodedata.normalize("NFC", text).casefold())
        # Turkish has an i with a dot and one without, in both cases. I may be either.
        text = text.replace("\u0131", "i").replace("i\u0307", "i")
    return text.encode("utf-8", "surrogatepass")


def split_words(texts: Sequence[str]) -> Words:
    folded = list(map(_folded, texts))
    origins = np.fromiter(itertools.accumulate((len(each) + 1 for each in folded), initial=1), np.intp)
    buffer = bytearray(b"\0").join([b"", *folded, bytes(8)]).translate(_ASCII)
    data = np.frombuffer(buffer, np.uint8)
    cuts = [] if buffer.isascii() else _blank_separators(data)
    is_letter = data != 0
    is_edge = ~(is_letter[:-1] & is_letter[1:])  # after each byte
    for each in cuts:
        is_edge[each - 1] = True
    starts, stops = (np.flatnonzero(is_edge & side) + 1 for side in (is_letter[1:], is_letter[:-1]))
    hashes = _hash_words(buffer, starts, stops - starts)
    return Words(hashes, starts.searchsorted(origins), starts, origins, data)


def _code_points(data: NDArray[np.uint8], leads: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of the characters beyond ASCII that start at `leads`, and their sizes in bytes."""
    first, *rest = (data[leads + offset].astype(np.int32) for offset in range(4))
    sizes = 2 + (first >= 0xE0) + (first >= 0xF0)
    bits = (first & (0x7F >> sizes)) << 18 | (rest[0] & 63) << 12 | (rest[1] & 63) << 6 | rest[2] & 63
    return bits >> 6 * (4 - sizes), sizes


def _blank_separators(data: NDArray[np.uint8]) -> list[NDArray[np.intp]]:
    """Zero those beyond ASCII. Gives the starts and ends of the characters that are words by themselves."""
    leads = np.flatnonzero(data >= 0xC0)
    code_points, sizes = _code_points(data, leads)
    kinds = character_kinds()[code_points]
    blank, alone = np.flatnonzero(kinds == SEPARATOR), np.flatnonzero(kinds == WORD)
    for offset in range(4):
        data[leads[blank] + np.minimum(offset, sizes[blank] - 1)] = 0
    return [leads[alone], leads[alone] + sizes[alone]]


def _hash_words(buffer: bytearray, starts: NDArray[np.intp], lengths: NDArray[np.intp]) -> Hashes:
    """Every byte counts, eight at a time."""
    eights = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
    hashes = eights[starts]
    hashes &= _FIRST_BYTES.take(lengths, mode="clip")
    if len(long := np.flatnonzero(lengths > 8)):
        counts = (lengths[long] - 1) >> 3
        firsts = np.cumsum(counts) - counts
        word = np.repeat(long, counts)
        offsets = 8 * (np.arange(1, len(word) + 1) - np.repeat(firsts, counts))
        later = eights[starts[word] + offsets] & _FIRST_BYTES.take(lengths[word] - offsets, mode="clip")
        hashes[long] += np.add.reduceat(mix(later + mix(offsets)), firsts)
    return mix(hashes)
