"""The order that a state describes, and how a state carries over to other sources or weights."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.loader.mixture import Mixture, taken_as_stream
from shardmill.loader.options import Options
from shardmill.loader.order import Order, Share
from shardmill.loader.reader import ShardReader
from shardmill.loader.state import Identity, State, pack_offsets, unpack_offsets
from shardmill.schemas.errors import ConfigError, StateError

Location = str | os.PathLike[str]

NEVER = 2**62


class Course:
    """One rank's steps through a state's order."""

    def __init__(self, state: State, options: Options, batch_size: int) -> None:
        self.state, self._options, self._batch_size = state, options, batch_size
        self._step_rows = options.world_size * batch_size
        self.order: Order | Mixture = (
            mixture_of(state) if state.weights else order_of(state, state.sources[0])
        )
        if isinstance(self.order, Order) and not len(self.share(0)):
            raise ConfigError(
                f"an epoch would have no steps: {self.order.even_rows:,} usable rows of {self.order.rows:,}, "
                f"for batches of {batch_size:,} on {options.world_size} rank(s); "
                "lower batch_size, or pass drop_last=False"
            )

    def share(self, start: int) -> Share:
        """The steps from the position `start` to the epoch's end."""
        stop = self.order.rows if isinstance(self.order, Order) else NEVER
        if isinstance(self.order, Order) and self._options.drop_last:
            stop = self.order.even_rows
            stop -= (stop - start) % self._step_rows
        return Share(self._options.rank, self._options.world_size, self._batch_size, start, max(start, stop))

    def find_step(self, epoch: int, position: int, step: int) -> tuple[int, Share, int]:
        """Counting from 0 at this position, and on across epochs: a step's epoch, share and number there."""
        left = len(self.share(position))
        if step < left:
            return epoch, self.share(position), step
        epochs, step = divmod(step - left, len(self.share(0)))
        return epoch + 1 + epochs, self.share(0), step

    def rows_of_step(self, step: int) -> tuple[int, list[int]]:
        """Its epoch and its rows, counting from the state's position."""
        epoch, share, step = self.find_step(self.state.epoch, self.state.position, step)
        return epoch, next(share.batches(self.order.rows_at, epoch, range(step, step + 1)))


def open_sources(
    data: Location | Mapping[Any, float], split: str, **remote_options: Any
) -> tuple[list[Any], list[ShardReader], list[float]]:
    """The keys, readers and weights, by fingerprint, so that a dict's order does not matter."""
    if not isinstance(data, Mapping):
        return [data], [ShardReader(data, split, **remote_options)], []
    weights = data.values()
    if not all(isinstance(each, numbers.Real) and 0 <= each < math.inf for each in weights) or not any(
        weights
    ):
        raise ConfigError(
            f"a mixture's weights must be numbers from 0 up, and not all 0; got {list(weights)}"
        )
    readers = {key: ShardReader(key, split, **remote_options) for key in data}
    keys = sorted(readers, key=lambda key: readers[key].manifest.fingerprint)
    for one, other in zip(map(readers.__getitem__, keys), map(readers.__getitem__, keys[1:]), strict=False):
        pair = f"{one.folder.location} and {other.folder.location}"
        if clash := Identity.of(one).clash(Identity.of(other)):
            raise ConfigError(f"{pair} cannot be mixed: {clash}; build them alike")
        if one.manifest.fingerprint == other.manifest.fingerprint:
            raise ConfigError(f"{pair} are the same dataset, so its rows would come twice; name it once")
    return keys, [readers[key] for key in keys], [float(data[key]) for key in keys]


def order_of(state: State, source: Identity) -> Order:
    layout = (source.rows, source.num_shards, source.rows_per_shard)
    return Order(*layout, state.lanes, state.run, state.shuffle, state.buffer_size, state.seed)


def mixture_of(state: State) -> Mixture:
    orders = [
        dataclasses.replace(order_of(state, source), run=1, lanes=min(state.lanes, source.rows))
        for source in state.sources
    ]
    return Mixture(orders, state.weights, state.lanes, state.run, unpack_offsets(state.offsets, state.lanes))


def carry_over(old: State, sources: Sequence[Identity], weights: Sequence[float]) -> State:
    """`old` for these sources and weights. A source that both have goes on from its next row."""
    new = old.model_copy(update={"sources": list(sources), "weights": list(weights)})
    known = [source.fingerprint for source in old.sources]
    if not weights:
        if old.weights and sources[0].fingerprint in known:
            raise StateError(
                "the state is a mixture's; to go on with one of its sources, give it as {path: 1}"
            )
        if known == [sources[0].fingerprint]:
            return new
        lanes = min(old.lanes, max(1, sources[0].rows // old.run))
        return new.model_copy(update={"epoch": 0, "position": 0, "offsets": [], "lanes": lanes})
    if old.weights:
        had = mixture_of(old).taken(old.position)
    else:
        had = taken_as_stream(order_of(old, old.sources[0]), old.epoch, old.position)[None]
    taken = dict(zip(known, had, strict=True))
    new = new.model_copy(update={"epoch": 0, "offsets": [[] for _ in sources]})
    mixture, nothing = mixture_of(new), np.zeros(old.lanes, np.int64)
    mixture.go_on_from(old.position, np.stack([taken.get(source.fingerprint, nothing) for source in sources]))
    return new.model_copy(update={"offsets": pack_offsets(mixture.offsets)})
