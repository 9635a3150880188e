"""The order that a state describes, and one rank's steps through it."""

import dataclasses

from shardmill.loader.order.epoch import Order, RankSlice
from shardmill.loader.order.mixture import Mixture
from shardmill.loader.order.options import Options
from shardmill.loader.order.state import Identity, State, unpack_offsets
from shardmill.schemas.errors import ConfigError

NEVER = 2**62


class RankPlan:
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

    def share(self, start: int) -> RankSlice:
        """The steps from the position `start` to the epoch's end."""
        stop = self.order.rows if isinstance(self.order, Order) else NEVER
        if isinstance(self.order, Order) and self._options.drop_last:
            stop = self.order.even_rows
            stop -= (stop - start) % self._step_rows
        return RankSlice(
            self._options.rank, self._options.world_size, self._batch_size, start, max(start, stop)
        )

    def find_step(self, epoch: int, position: int, step: int) -> tuple[int, RankSlice, int]:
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


def order_of(state: State, source: Identity) -> Order:
    layout = (source.rows, source.num_shards, source.rows_per_shard)
    return Order(*layout, state.lanes, state.run, state.shuffle, state.buffer_size, state.seed)


def mixture_of(state: State) -> Mixture:
    orders = [
        dataclasses.replace(order_of(state, source), run=1, lanes=min(state.lanes, source.rows))
        for source in state.sources
    ]
    return Mixture(orders, state.weights, state.lanes, state.run, unpack_offsets(state.offsets, state.lanes))
