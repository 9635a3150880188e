"""Connected components of a graph that fits in memory."""

import numpy as np
from numpy.typing import NDArray


def lowest_connected(nodes: int, left: NDArray[np.intp], right: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each node, the lowest that edges connect it with."""
    lowest = np.arange(nodes)
    while len(left):
        np.minimum.at(lowest, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(further := lowest[lowest], lowest):  # Each pass halves every chain.
            lowest = further
        left, right = lowest[left], lowest[right]
        is_open = left != right
        left, right = left[is_open], right[is_open]
    return lowest
