"""Where a loader is in its plan, and how iterating, `set_epoch` and `skip` move it."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from shardmill.loader.order.plan import RankPlan, RankSlice

T = TypeVar("T")

# A loop over epochs may go on for a while after max_tokens. One that never ends must not hang.
_MOST_EMPTY_ITERATIONS = 10_000

Fetch = Callable[[Iterator[list[int]]], Iterator[T]]
"""From each step's row keys to its batch. It may read ahead as far as it likes."""


class Cursor:
    """`epoch` and `position` count what the trainer has received, and not what has been fetched ahead."""

    def __init__(self, plan: RankPlan, endless: bool, resumed: bool) -> None:
        """If it is `endless`, an iteration goes on through the epochs, until the plan's `max_rows` if any."""
        self.plan, self.endless = plan, endless
        self.empty_iterations = 0
        """Those that began after `max_rows`."""
        self.epoch, self.position = plan.state.epoch, plan.state.position
        self.used_up = False
        """Whether the epoch's last batch has just been given, so that iterating begins the next epoch.

        A state saved then stays in the old epoch, as the trainer's own loop has.
        """
        self._is_train = plan.state.split == "train"
        self._goes_on = resumed
        """Other splits start over with each iteration, but for the first after a resume or a `skip`."""
        self._skips = 0
        self._iteration = object()

    def set_epoch(self, epoch: int) -> None:
        if epoch == self.epoch or self.endless:
            self.used_up = False
        else:
            self._move_to(epoch, 0)

    def skip(self, steps: int) -> None:
        if steps:
            self.epoch, rest, last = self.plan.find_step(self.epoch, self.position, steps - 1)
            self.position = rest.position_after(last + 1)
        self.used_up = self._ends_epoch(self.position)
        self._skips += 1
        self._goes_on = True

    def iterate(self, fetch: Fetch[T]) -> Iterator[T]:
        if self.plan.max_rows is not None and not self.plan.steps_left(self.epoch, self.position):
            self.empty_iterations += 1
            if self.empty_iterations > _MOST_EMPTY_ITERATIONS:
                raise RuntimeError("the run has reached max_tokens, and gives no more batches; end the loop")
        elif not (self._is_train or self._goes_on or self.endless):
            self._move_to(self.epoch, 0)
        elif self.used_up:
            self._move_to(self.epoch + 1, 0)
        self.end_iteration()
        self._goes_on = False
        return self._deliver(fetch, self._iteration)

    def end_iteration(self) -> None:
        """An iterator that was made before this raises, where it would give rows of another position."""
        self._iteration = object()

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch, self.position, self.used_up = epoch, position, False
        self.end_iteration()

    def _deliver(self, fetch: Fetch[T], iteration: object) -> Iterator[T]:
        skips, epoch = None, self.epoch
        while self._iteration is iteration:
            if self.epoch != epoch and not self.endless:  # `skip` has passed this epoch's end.
                return
            if skips != self._skips:  # At the start, and after `skip` inside the loop.
                skips = self._skips
                places, batches = self._places(), fetch(self._rows())
            if (place := next(places, None)) is None:
                if not self.endless:
                    self._move_to(self.epoch + self._is_train, 0)
                return
            if (batch := next(batches, None)) is None:
                raise AssertionError("the steps and their batches went out of step")
            self.epoch, self.position, self.used_up = place
            self._goes_on = False
            yield batch
        raise RuntimeError("the loader has moved since this iterator was made; call iter() again")

    def _epochs(self) -> Iterator[tuple[int, RankSlice]]:
        plan, whole = self.plan, self.plan.slice(0)
        first = (self.epoch, plan.within_run(self.epoch, plan.slice(self.position)))
        later = ((epoch, plan.within_run(epoch, whole)) for epoch in itertools.count(self.epoch + 1))
        return itertools.chain(
            [first], itertools.takewhile(lambda each: each[1], later) if self.endless else ()
        )

    def _places(self) -> Iterator[tuple[int, int, bool]]:
        """After each coming step: `epoch`, `position` and `used_up`."""
        return (
            (epoch, steps.position_after(step), step == len(steps) and self._ends_epoch(steps.stop))
            for epoch, steps in self._epochs()
            for step in range(1, len(steps) + 1)
        )

    def _ends_epoch(self, position: int) -> bool:
        return self._is_train and not len(self.plan.slice(position))

    def _rows(self) -> Iterator[list[int]]:
        rows_at = self.plan.order.rows_at
        return (
            rows
            for epoch, steps in self._epochs()
            for rows in steps.batches(rows_at, epoch, range(len(steps)))
        )
