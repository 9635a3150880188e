"""Texts as the hashes of their words, for near duplicates and for decontamination.

Words ignore letter case, punctuation, spacing, and whether accents are composed. In scripts that are written
without spaces, each character is a word.
Which documents a dataset keeps depends on these exact values.
"""

import bisect
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.characters import SEPARATOR, WORD, character_kinds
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
    """Where each word, and each text, starts among the case-folded bytes."""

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

    def passage(self, word: int, text: str) -> str:
        """The stretch around one of the words of `text`, as it is written."""
        at = int(self.starts[word] - self.origins[self.text_of(np.array(word))])
        if not text.isascii():
            at = bisect.bisect_left(range(len(text)), at, key=lambda stop: len(_folded(text[:stop])))
        start, stop = max(0, at - _PASSAGE_BEFORE), at + _PASSAGE_AFTER
        return "…" * bool(start) + text[start:stop] + "…" * (stop < len(text))


def extend(grams: Hashes, following: Hashes, words: int = 1) -> Hashes:
    """The hashes of `grams` with so many more words after each."""
    longer = grams * np.uint64(pow(_BASE, words, 2**64))
    longer += following
    return longer


def words_in_groups(texts: Sequence[str]) -> Iterator[tuple[int, Words]]:
    """The index of each group's first text, and the group's words."""
    first = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += len(text) + 1
        if characters >= _GROUP_CHARACTERS or stop == len(texts):
            yield first, split_words(texts[first:stop])
            first, characters = stop, 0


def _folded(text: str) -> bytes:
    return (text if text.isascii() else unicodedata.normalize("NFC", text).casefold()).encode(
        "utf-8", "surrogatepass"
    )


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
    return Words(_hash_words(buffer, starts, stops - starts), starts.searchsorted(origins), starts, origins)


def _blank_separators(data: NDArray[np.uint8]) -> list[NDArray[np.intp]]:
    """Zero those beyond ASCII. Gives the starts and ends of the characters that are words by themselves."""
    leads = np.flatnonzero(data >= 0xC0)
    first, *rest = (data[leads + offset].astype(np.int32) for offset in range(4))
    sizes = 2 + (first >= 0xE0) + (first >= 0xF0)
    bits = (first & (0x7F >> sizes)) << 18 | (rest[0] & 63) << 12 | (rest[1] & 63) << 6 | rest[2] & 63
    kinds = character_kinds()[bits >> 6 * (4 - sizes)]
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
