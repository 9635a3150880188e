"""`resumed.py DATASET RANKS`: print the seconds that one rank takes for an epoch that so many ranks began."""

import sys
import time

from shardmill.loader import ShardStream

BATCH_SIZE = 32

if __name__ == "__main__":
    dataset, ranks = sys.argv[1], int(sys.argv[2])
    state = ShardStream(dataset, BATCH_SIZE, rank=0, world_size=ranks).state_dict()
    started = time.perf_counter()
    stream = ShardStream(dataset, BATCH_SIZE)
    stream.load_state_dict(state)
    for _ in stream:
        pass
    print(time.perf_counter() - started)
