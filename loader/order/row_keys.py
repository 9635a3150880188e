"""A *row key* names a stored row of one of several sources, in one integer. Source 0's keys are its rows."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Integers = TypeVar("Integers", int, NDArray[np.int64])

_ROW_BITS = 40


def row_key(source: int | Integers, row: Integers) -> Integers:
    return row + (source << _ROW_BITS)


def source_and_row(key: Integers) -> tuple[Integers, Integers]:
    return key >> _ROW_BITS, key & (2**_ROW_BITS - 1)
