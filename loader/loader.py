"""`ShardLoader`: batches in one global order, which resumes exactly on any hardware."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardmill.loader.batch import Batch, Widener
from shardmill.loader.course import NEVER, Course, Location, carry_over, open_sources
from shardmill.loader.fetch import Fetcher
from shardmill.loader.options import BUFFER_SIZE, Options, whole_number
from shardmill.loader.order import Order, Share
from shardmill.loader.remote.ahead import plan_cache, with_files_ahead
from shardmill.loader.rows import Sources
from shardmill.loader.state import State
from shardmill.schemas.errors import StateError


class ShardLoader:
    """This rank's batches: int64 `input_ids`, `attention_mask` and `labels`.

    `data` is a path, a URL or `{path: weight}`. On `train`, iterating goes on from the current position, and
    only reaching the end or `set_epoch` changes the epoch. On other splits `shuffle` and `drop_last` default
    to False, and each iteration starts over. `rank` and `world_size` are the data-parallel ones. Further
    options go to the `DataLoader` inside; this is no subclass, because accelerate rebuilds and re-shards
    those.
    """

    _epoch: int
    _position: int

    def __init__(
        self,
        data: Location | Mapping[Any, float],
        batch_size: int,
        *,
        split: str = "train",
        num_workers: int = 0,
        shuffle: bool | None = None,
        buffer_size: int = BUFFER_SIZE,
        seed: int = 0,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        endless: bool = False,
        isolate_documents: bool = False,
        shift: bool = False,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        storage_options: dict[str, Any] | None = None,
        **dataloader_options: Any,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.num_workers = whole_number("num_workers", num_workers, 0)
        self._options = options = Options.decide(
            split, shuffle, drop_last, buffer_size, seed, rank, world_size
        )
        self.rank, self.world_size = options.rank, options.world_size
        self._keys, readers, weights = open_sources(
            data, split, cache_dir=cache_dir, cache_size=cache_size, storage_options=storage_options
        )
        self.reader = readers[0]
        self.endless = endless or bool(weights)
        self._sources = Sources(readers, isolate_documents)
        self._widener = Widener.make(shift, device, pin_memory, self.reader.max_seq_len)
        self._fetcher = Fetcher(self._sources, self.batch_size, self.num_workers, dataloader_options)
        lanes = options.lanes(None if weights else len(self.reader), self.batch_size, num_workers, lanes)
        self._adopt(options.new_state(split, readers, weights, lanes, self.batch_size))

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        if self.endless:
            raise TypeError("a mixture, or a loader with endless=True, has no len; count the steps instead")
        return len(self._course.share(0))

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration is in. A mixture has `passes` instead."""
        return self._epoch + self._used_up

    def passes(self) -> dict[Any, float]:
        """How many times over each source has been delivered, by its key in `data`."""
        if isinstance(self._course.order, Order):
            return {self._keys[0]: self._epoch + self._position / self._course.order.rows}
        rows = self._course.order.taken(self._position).sum(axis=1).tolist()
        return {
            key: n / len(each) for key, n, each in zip(self._keys, rows, self._sources.readers, strict=True)
        }

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`.

        If that is the current one, or this is endless, the position is kept.
        """
        if whole_number("epoch", epoch, 0) == self._epoch or self.endless:
            self._used_up = False
        else:
            self._move_to(int(epoch), 0)

    def skip(self, steps: int) -> None:
        """Pass over the next `steps` batches, across epochs, without reading them. Call it on every rank."""
        if whole_number("steps", steps, 0):
            self._epoch, share, last = self._course.find_step(self._epoch, self._position, steps - 1)
            self._position = share.position_after(last + 1)
        self._used_up = self._state.split == "train" and not len(self._course.share(self._position))
        self._moves += 1
        self._goes_on = True

    def state_dict(self) -> dict[str, Any]:
        """Where the trainer is, whatever has been fetched ahead: small, JSON, and the same on every rank."""
        return self._state.model_dump(mode="json") | {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, Any], allow_source_change: bool = False) -> None:
        """Go on from `state`. Its seed, shuffle, buffer_size and lanes replace this loader's."""
        old = State.parse(state)
        locations = (reader.folder.location for reader in self._sources.readers)
        old.check(
            self._state.split, dict(zip(locations, self._state.sources, strict=True)), allow_source_change
        )
        new = carry_over(old, self._state.sources, self._state.weights)
        if not new.weights and new.position > len(self.reader):
            raise StateError(f"the state's position, {new.position:,}, is past the {len(self.reader):,} rows")
        self._adopt(new)
        self._goes_on = True

    def __iter__(self) -> Iterator[Batch]:
        if self._state.split != "train" and not (self._goes_on or self.endless):
            self._position = 0
        elif self._used_up:
            self._epoch, self._position = self._epoch + 1, 0
        self._move_to(self._epoch, self._position)
        self._goes_on = False
        return self._deliver(self._iteration)

    def _deliver(self, iteration: object) -> Iterator[Batch]:
        moves, epoch = None, self._epoch
        while self._iteration is iteration:
            if self._epoch != epoch and not self.endless:  # `skip` has passed this epoch's end.
                return
            if moves != self._moves:  # At the start, and after `skip` inside the loop.
                moves = self._moves
                positions, batches = self._positions(), self._widener.batches(self._fetch())
            if (position := next(positions, None)) is None:
                self._move_to(self._epoch + (self._state.split == "train"), 0)
                return
            try:
                batch = next(batches)
            except StopIteration:
                raise AssertionError("the steps and their batches went out of step") from None
            # The position counts what the trainer received, and not what workers have fetched ahead.
            self._epoch, self._position, self._used_up = position
            self._goes_on = False
            yield batch
        raise RuntimeError("the loader has moved since this iterator was made; call iter() again")

    def _epochs(self) -> Iterator[tuple[int, Share]]:
        first = (self._epoch, self._course.share(self._position))
        later = zip(itertools.count(self._epoch + 1), itertools.repeat(self._course.share(0)), strict=False)
        return itertools.chain([first], later if self.endless else ())

    def _positions(self) -> Iterator[tuple[int, int, bool]]:
        """After each step: the epoch, the position, and whether the epoch is used up."""
        return (
            (epoch, share.position_after(step), step == len(share) and self._state.split == "train")
            for epoch, share in self._epochs()
            for step in range(1, len(share) + 1)
        )

    def _fetch(self) -> Iterator[Any]:
        rows_at = self._course.order.rows_at
        steps = (
            rows
            for epoch, share in self._epochs()
            for rows in share.batches(rows_at, epoch, range(len(share)))
        )
        plan = self._cache_plan
        return self._fetcher.fetch(with_files_ahead(steps, self._sources, plan), is_remote=plan is not None)

    def _adopt(self, state: State) -> None:
        course = Course(state, self._options, self.batch_size)
        share = Share(self.rank, self.world_size, self.batch_size, state.position, NEVER)
        self._cache_plan = plan_cache(self._sources, state, share, self.num_workers)
        self._state, self._course = state, course
        self._moves, self._goes_on = 0, False
        self._move_to(state.epoch, state.position)

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch, self._position = epoch, position
        # A state saved on an epoch's last batch stays in that epoch, as the trainer's own loop has. But a
        # loader that has just given that batch, and is asked for more, goes on to the next.
        self._used_up = False
        self._iteration = object()
