"""Tell which rows of a `make_dataset` dataset a loader delivered."""

import itertools
import json
from unittest import mock

from shardmill.loader import ShardLoader

LAST, MASKED = -1, None

# A bundle of the usual size looks ahead through dozens of a tiny dataset's epochs, which is slow.
small_bundles = mock.patch("shardmill.loader.gather.BUNDLE_ROWS", 32)


def numbers(batch):
    """Of the stored rows, also where `seq_len` has cut them up."""
    return [_number(ids) for ids in batch["input_ids"].reshape(-1, 16).tolist()]


def _number(ids):
    if ids[0] == ord("r"):
        return int(bytes(ids[4:9]))
    return LAST if ids[0] == ord("l") else MASKED


def steps(loader):
    return [numbers(batch) for batch in loader]


def flatten(batches):
    return [number for batch in batches for number in batch]


def global_steps(loaders, count):
    """The next `count` global batches of these ranks' loaders, across epochs."""
    by_rank = [steps(itertools.islice(passes(loader), count)) for loader in loaders]
    return [flatten(step) for step in zip(*by_rank, strict=True)]


def passes(loader):
    while True:
        yield from loader


def on_ranks(
    data, world_size, batch_size, state=None, allow_source_change=False, kind=ShardLoader, **options
):
    loaders = [
        kind(data, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)), allow_source_change)
    return loaders
