"""The order that a state describes, and one rank's steps through it."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.order.chain import Chain
from shardmill.loader.order.epoch import EpochOrder
from shardmill.loader.order.finite import FiniteMixture
from shardmill.loader.order.mixture import KEPT_PHASES, Mixture
from shardmill.loader.order.row_keys import row_key
from shardmill.loader.order.state import State
from shardmill.schemas.errors import ConfigError, StateError

_NEVER = 2**62
# NumPy needs this many positions at a time to be quick.
_CHUNK_ROWS = 8192

RowsAt = Callable[[int, NDArray[np.int64]], NDArray[np.int64]]


@dataclasses.dataclass(frozen=True)
class RankSlice:
    """One rank's batches, between two positions of the order."""

    rank: int
    world_size: int
    batch_rows: int
    """Stored rows in one batch."""
    start: int
    stop: int

    def __len__(self) -> int:
        return -(-(self.stop - self.start) // (self.world_size * self.batch_rows))

    def position_after(self, steps: int) -> int:
        return min(self.start + steps * self.world_size * self.batch_rows, self.stop)

    def positions(self, step: int) -> range:
        first = self.start + step * self.world_size * self.batch_rows
        # A short last step is spread evenly, so a rank goes without only if there are fewer rows than ranks.
        size, longer = divmod(min(self.stop - first, self.world_size * self.batch_rows), self.world_size)
        first += self.rank * size + min(self.rank, longer)
        return range(first, first + size + (self.rank < longer))

    def batches(self, rows_at: RowsAt, epoch: int, steps: range) -> Iterator[list[int]]:
        """The row keys of each of these steps."""
        size, stride = self.batch_rows, self.world_size * self.batch_rows
        whole = steps[: bisect.bisect_left(steps, (self.stop - self.start) // stride)]
        chunk = max(1, _CHUNK_ROWS // size)
        for first in range(0, len(whole), chunk):
            starts = self.start + self.rank * size + stride * np.array(whole[first : first + chunk])
            positions = starts[:, None] + np.arange(size)
            yield from rows_at(epoch, positions.reshape(-1)).reshape(-1, size).tolist()
        for step in steps[len(whole) :]:
            yield rows_at(epoch, np.array(self.positions(step), np.int64)).tolist()


class RankPlan:
    def __init__(
        self,
        state: State,
        fingerprints: Sequence[str],
        rank: int,
        world_size: int,
        batch_rows: int,
        drop_last: bool,
        max_rows: int | None = None,
        max_repeats: float | None = None,
    ) -> None:
        """Row keys number the sources as `fingerprints` does, and the state's other sources after those."""
        self.state, self.rank, self.world_size, self.batch_rows = state, rank, world_size, batch_rows
        self._drop_last, self._step_rows, self.max_rows = drop_last, world_size * batch_rows, max_rows
        known = dict.fromkeys([*fingerprints, *(source.fingerprint for source in state.sources)])
        numbers = {fingerprint: number for number, fingerprint in enumerate(known)}
        self.source_numbers = [numbers[source.fingerprint] for source in state.sources]
        self.order = _order_of(state, self.source_numbers)
        self._rows_before_first_epoch = 0 if state.is_weighted else sum(state.rows_before(0))
        steps = f"batches of {batch_rows:,} on {world_size} rank(s)"
        if not isinstance(self.order, Mixture) and not len(self.slice(0)):
            raise ConfigError(
                f"an epoch would have no steps: {self.order.even_rows:,} usable rows of {self.order.rows:,}, "
                f"for {steps}; lower batch_size, or pass drop_last=False"
            )
        if max_rows is not None and max_rows < (self._step_rows if drop_last else 1):
            raise ConfigError(
                f"the run would have no steps: max_tokens allows {max_rows:,} rows of "
                f"{state.sources[0].max_seq_len:,} tokens, for {steps}; raise it"
            )
        if max_rows is not None and max_repeats and drop_last and not state.is_weighted:
            # Dropped rows are made up for in further epochs, which must not take any row once too often.
            epochs, part = divmod(state.epochs_within(max_repeats), 1)
            whole, epoch = self.slice(0).stop, state.first_epoch + int(epochs)
            self.max_rows = min(
                max_rows, self._delivered_before(epoch) + min(whole, int(part * sum(state.epoch_rows())))
            )

    def slice(self, start: int) -> RankSlice:
        """The steps from the position `start` to the epoch's end."""
        if isinstance(self.order, Mixture):
            stop = _NEVER
        elif self._drop_last:
            stop = self.order.even_rows - (self.order.even_rows - start) % self._step_rows
        else:
            stop = self.order.rows
        return RankSlice(self.rank, self.world_size, self.batch_rows, start, max(start, stop))

    def within_run(self, epoch: int, steps: RankSlice) -> RankSlice:
        """Those of an epoch's steps that come before `max_rows`."""
        if self.max_rows is None:
            return steps
        left = max(0, self.max_rows - self._delivered_before(epoch) - steps.start)
        left -= left % self._step_rows if self._drop_last else 0
        return dataclasses.replace(steps, stop=min(steps.stop, steps.start + left))

    def steps_left(self, epoch: int, position: int) -> int:
        """Until `max_rows`."""
        assert self.max_rows is not None
        whole = self.slice(0)
        epochs = max(0, self.max_rows - self._delivered_before(epoch + 1)) // whole.stop
        first, last = self.within_run(epoch, self.slice(position)), self.within_run(epoch + 1 + epochs, whole)
        return len(first) + epochs * len(whole) + len(last)

    def steps_of_run(self) -> int:
        """From its very start until `max_rows`, as if it had always had steps of this size."""
        assert self.max_rows is not None
        if self._drop_last:
            return self.max_rows // self._step_rows
        whole, before = self.slice(0), self._rows_before_first_epoch
        epochs, rest = divmod(max(0, self.max_rows - before), whole.stop)
        return before // self._step_rows + epochs * len(whole) + -(-rest // self._step_rows)

    def by_source(self) -> list[tuple[int, RankSlice, RowsAt]]:
        """For an epoch in which each step has only one source: each one's number, steps and row keys."""
        sources = sorted(zip(self.source_numbers, self.state.sources, self.state.epoch_rows(), strict=True))
        return [
            (
                number,
                RankSlice(self.rank, self.world_size, self.batch_rows, 0, rows),
                functools.partial(_rows_of_one, number, self.state.order_of(source)),
            )
            for number, source, rows in sources
            if rows
        ]

    def state_at(self, epoch: int, position: int) -> State:
        if isinstance(self.order, Mixture):
            return self.order.state_at(position)
        # Without max_tokens, a lone dataset's state stays one that every release reads.
        is_counted = self.max_rows is not None or self.state.is_finite_mixture
        delivered = max(0, self._delivered_before(epoch) + position) if is_counted else None
        return self.state.model_copy(update={"epoch": epoch, "position": position, "delivered": delivered})

    def passes(self, epoch: int, position: int) -> dict[int, float]:
        """How many times over each source has been delivered, by its number."""
        if isinstance(self.order, Mixture):
            given = self.order.taken(position).sum(axis=1).tolist()
        elif isinstance(self.order, FiniteMixture):
            given = self.order.taken(epoch, position).sum(axis=1).tolist()
        else:
            in_epoch = self.order.rows_given(position) if isinstance(self.order, Chain) else [position]
            given = np.add(self.state.rows_before(epoch), in_epoch).tolist()
        sources = zip(self.source_numbers, given, self.state.sources, strict=True)
        return {number: rows / source.rows for number, rows, source in sources}

    def find_step(self, epoch: int, position: int, step: int) -> tuple[int, RankSlice, int]:
        """Counting from 0 at this position, and on across epochs: a step's epoch, slice and number there."""
        left = len(self.slice(position))
        if step < left:
            return epoch, self.slice(position), step
        epochs, step = divmod(step - left, len(self.slice(0)))
        return epoch + 1 + epochs, self.slice(0), step

    def rows_of_step(self, step: int, rank: int) -> tuple[int, list[int]]:
        """Its epoch, and any rank's row keys. Step 0 is the first after the state, and -1 the last before."""
        state = self.state
        place = self._step_before(-step) if step < 0 else (state.epoch, state.position, step)
        epoch, steps, step = self.find_step(*place)
        steps = self.within_run(epoch, steps)
        if step >= len(steps):
            raise ConfigError(
                f"max_tokens ends the run before that step, after {self.steps_of_run():,} in all"
            )
        coming = state.phases[state.phase_at(state.position) + 1 :]
        if len(coming) >= KEPT_PHASES and steps.position_after(step + 1) > coming[-1].start:
            raise StateError(
                f"the state holds only the next {KEPT_PHASES} changes of weights; use a later one"
            )
        steps = dataclasses.replace(steps, rank=rank)
        return epoch, next(steps.batches(self.order.rows_at, epoch, range(step, step + 1)))

    def _step_before(self, steps: int) -> tuple[int, int, int]:
        """The arguments of `find_step` for the step that was taken so many before the state's position."""
        state, whole = self.state, self.slice(0)
        in_epoch, start = -(-state.position // self._step_rows), 0
        if state.is_weighted:
            start = state.phases[0].start
        if not start and self.within_run(state.epoch, whole).position_after(in_epoch) == state.position:
            most = max(0, (state.epoch - state.first_epoch) * len(whole) + in_epoch)
            place = (state.first_epoch, 0, most - steps)
        else:  # Steps of this size do not lead back to the start of an epoch.
            most = (state.position - start) // self._step_rows
            place = (state.epoch, state.position - steps * self._step_rows, 0)
        if steps > most:
            raise StateError(
                f"the state reaches back {most:,} step(s) of {self._step_rows:,} rows, not {steps:,}; check "
                "the world size and the batch size. It knows nothing from before its oldest weights or "
                "its present repeats, so you may need an earlier state"
            )
        return place

    def _delivered_before(self, epoch: int) -> int:
        """Less those that `drop_last` dropped. Where the state has no count, steps always had this size."""
        state, whole = self.state, self.slice(0).stop
        if state.delivered is not None:
            before = state.delivered - state.position
        elif state.first_epoch > state.epoch:
            before = self._rows_before_first_epoch - state.position
        else:
            before = self._rows_before_first_epoch + (state.epoch - state.first_epoch) * whole
        if epoch > state.epoch:  # The state's own epoch may have begun with steps of another size.
            before += self.slice(state.position).stop - whole
        return before + (epoch - state.epoch) * whole


def _order_of(state: State, source_numbers: list[int]) -> EpochOrder | Chain | Mixture | FiniteMixture:
    if state.phases:
        return (Mixture if state.is_weighted else FiniteMixture)(state, source_numbers)
    return state.order_of(state.sources[0]) if len(state.sources) == 1 else Chain(state, source_numbers)


def _rows_of_one(
    number: int, order: EpochOrder, epoch: int, positions: NDArray[np.int64]
) -> NDArray[np.int64]:
    return row_key(number, order.rows_at(*np.divmod(positions, order.rows)))
