"""MinHash as FineWeb does it: 5-grams of words, and 14 bands of 8 hashes.

Two documents with a Jaccard similarity `s` share a band with probability `1 - (1 - s**8)**14`. It is plain
arithmetic, so that no library's new version can change which documents a dataset keeps.
"""

import numpy as np
from numpy.typing import NDArray

from shardmill.pipelines.curation.words import Hashes, Words
from shardmill.schemas.hashing import derive_key, mix

GRAM_WORDS, BANDS, HASHES_PER_BAND = 5, 14, 8


def _odd_constants(purpose: str, count: int) -> Hashes:
    return mix(np.arange(count, dtype=np.uint64) ^ derive_key(purpose)) | np.uint64(1)


# The grams' hashes are well mixed already, so multiplying by an odd number is a good enough permutation.
_PERMUTATIONS = _odd_constants("permutations", BANDS * HASHES_PER_BAND).astype(np.uint32)
_WEIGHTS = _odd_constants("bands", BANDS * HASHES_PER_BAND).reshape(BANDS, HASHES_PER_BAND, 1)


def band_hashes(words: Words) -> tuple[NDArray[np.intp], Hashes]:
    """The texts that have a 5-gram, and a row of `BANDS` hashes for each. No two bands share a hash."""
    counts = np.diff(words.bounds) - (GRAM_WORDS - 1)
    signed = np.flatnonzero(counts > 0)
    if not len(signed):
        return signed, np.empty((0, BANDS), np.uint64)
    is_inside = np.ones(len(words.hashes), bool)
    for back in range(1, GRAM_WORDS):
        is_inside[words.bounds[1:] - back] = False
    grams = (words.grams(GRAM_WORDS) >> np.uint64(32)).astype(np.uint32)[is_inside[: 1 - GRAM_WORDS]]
    firsts = np.cumsum(counts[signed]) - counts[signed]

    least, permuted = np.empty((len(_PERMUTATIONS), len(signed)), np.uint32), np.empty_like(grams)
    for permutation, row in zip(_PERMUTATIONS, least, strict=True):
        np.minimum.reduceat(np.multiply(grams, permutation, out=permuted), firsts, out=row)
    bands = (least.reshape(BANDS, HASHES_PER_BAND, -1) * _WEIGHTS + _WEIGHTS).sum(axis=1)
    return signed, mix(bands.T)
