"""MinHash with FineWeb's sizes: 5-grams of words, and 14 bands of 8 hashes.

A *signature* has one byte of each hash. Two documents with a Jaccard similarity `s` agree on about that share
of their bytes, and on a whole band with probability `1 - (1 - s**8)**14`. It is plain arithmetic, so that no
library's new version can change which documents a dataset keeps.
"""

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.words import Hashes, Words
from shardmill.schemas.hashing import derive_key, mix

GRAM_WORDS, BANDS, HASHES_PER_BAND = 5, 14, 8
HASHES = BANDS * HASHES_PER_BAND
LEAST_AGREEMENT = 0.75

Signatures = NDArray[np.uint8]
"""A row of `HASHES` bytes for each text. It is all zeros for a text that is too short to have one."""


def _odd_constants(purpose: str) -> NDArray[np.uint32]:
    return (mix(np.arange(HASHES, dtype=np.uint64) ^ derive_key(purpose)) | np.uint64(1)).astype(np.uint32)


# The grams' hashes are well mixed already, so multiplying by an odd number is a good enough permutation.
_PERMUTATIONS = _odd_constants("permutations")
# A minimum's high bits are zeros, and its low bits depend on few of the gram's. A product has all of them.
_SPREADERS = _odd_constants("bytes")
_BAND_SALTS = mix(np.arange(BANDS, dtype=np.uint64) ^ derive_key("bands"))


def signatures_of(words: Words, hashes: slice = slice(None)) -> Signatures:
    """`hashes` chooses among the columns."""
    permutations, counts = _PERMUTATIONS[hashes], np.diff(words.bounds) - (GRAM_WORDS - 1)
    signatures = np.zeros((len(counts), len(permutations)), np.uint8)
    if not len(signed := np.flatnonzero(counts > 0)):
        return signatures
    is_inside = np.ones(len(words.hashes), bool)
    for back in range(1, GRAM_WORDS):
        is_inside[words.bounds[1:] - back] = False
    grams = (words.grams(GRAM_WORDS) >> np.uint64(32)).astype(np.uint32)[is_inside[: 1 - GRAM_WORDS]]
    firsts = np.cumsum(counts[signed]) - counts[signed]

    least, permuted = np.empty((len(permutations), len(signed)), np.uint32), np.empty_like(grams)
    for permutation, row in zip(permutations, least, strict=True):
        np.minimum.reduceat(np.multiply(grams, permutation, out=permuted), firsts, out=row)
    signatures[signed] = least.T * _SPREADERS[hashes] >> np.uint32(24)
    return signatures


def band_keys(signatures: Signatures) -> Hashes:
    """A row of `BANDS` keys for each. The same bytes in another band give another key."""
    return mix(np.ascontiguousarray(signatures).view("<u8") ^ _BAND_SALTS)


def are_alike(one: bytes, other: bytes, parts: int) -> bool:
    """Of signatures whose bytes come from so many `parts` of a document in turn. Each part has to agree."""
    difference = (int.from_bytes(one) ^ int.from_bytes(other)).to_bytes(HASHES)
    return all(difference[part::parts].count(0) * parts >= LEAST_AGREEMENT * HASHES for part in range(parts))
