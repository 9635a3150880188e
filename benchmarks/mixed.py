"""`mixed.py DATASET KIND`: print the rows a second of a mixture of the dataset's partitions."""

import itertools
import sys
import time

import numpy as np

from shardmill.loader import ShardStream

BATCH_SIZE, STEPS = 32, 6000
KINDS = ("repeats", "weights", "a schedule")


def stream_of(dataset: str, kind: str) -> ShardStream:
    names = ShardStream(dataset, BATCH_SIZE).source_names
    if kind == "repeats":
        repeats = dict(zip(names, itertools.cycle([3, 1, 0.3]), strict=False))
        return ShardStream(dataset, BATCH_SIZE, repeats=repeats, endless=True)
    if kind == "weights":
        return ShardStream(dict.fromkeys(names, 1), BATCH_SIZE)
    weights = np.geomspace(1, 5e-5, len(names))
    first, *later = (dict(zip(names, np.roll(weights, stage), strict=True)) for stage in range(3))
    return ShardStream(first, BATCH_SIZE, weight_schedule=dict(zip(("400M", "600M"), later, strict=True)))


if __name__ == "__main__":
    batches = iter(stream_of(*sys.argv[1:]))
    for _ in range(2):  # The first round maps and checks the shards.
        started = time.perf_counter()
        for _ in itertools.islice(batches, STEPS):
            pass
    print(STEPS * BATCH_SIZE / (time.perf_counter() - started))
