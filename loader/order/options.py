"""The arguments that decide a new run's order, checked and with their defaults decided."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from shardmill.loader.order.state import FINITE_VERSION, Identity, Phase, State
from shardmill.schemas.errors import ConfigError

BUFFER_SIZE = 16_384


def whole_number(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number from {minimum} up, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class OrderOptions:
    split: str
    shuffle: bool
    drop_last: bool
    buffer_size: int
    seed: int
    lanes: int | None

    @classmethod
    def decide(
        cls,
        split: str,
        shuffle: bool | None,
        drop_last: bool | None,
        buffer_size: int,
        seed: int,
        lanes: int | None = None,
    ) -> Self:
        for name, value in (("shuffle", shuffle), ("drop_last", drop_last)):
            if isinstance(value, str):  # "false" would count as true.
                raise ConfigError(f"{name} must be True or False, not {value!r}")
        return cls(
            split,
            split == "train" if shuffle is None else bool(shuffle),
            split == "train" if drop_last is None else bool(drop_last),
            whole_number("buffer_size", buffer_size, 1),
            whole_number("seed", seed, 0),
            None if lanes is None else whole_number("lanes", lanes, 1),
        )

    def new_state(
        self,
        sources: Sequence[Identity],
        phases: Sequence[Phase],
        run: int,
        workers: int,
        is_finite_mixture: bool = False,
    ) -> State:
        """`workers` are those of all ranks. Each gets a lane, as far as each lane can hold a run of rows."""
        lanes = self.lanes or workers
        if is_finite_mixture or not phases:
            amounts = phases[0].weights if phases else [source.rows for source in sources]
            rows = int(sum(filter(None, amounts)))
            lanes = min(lanes, max(1, rows // run))
            if self.lanes and lanes < self.lanes:
                raise ConfigError(
                    f"{rows:,} rows are too few for {self.lanes:,} lanes of batches of {run:,}; "
                    f"give at most lanes={lanes}"
                )
        ordered = sorted(range(len(sources)), key=sources.__getitem__)
        return State(
            # Version 1 says all that there is to say about one dataset.
            version=FINITE_VERSION if is_finite_mixture else 2 if phases or len(sources) > 1 else 1,
            split=self.split,
            shuffle=self.shuffle,
            buffer_size=self.buffer_size,
            seed=self.seed,
            lanes=lanes,
            run=run,
            epoch=0,
            position=0,
            sources=[sources[number] for number in ordered],
            weights=[each._replace(weights=[each.weights[number] for number in ordered]) for each in phases],
            offsets=[[] for _ in sources] if phases else [],
        )
