"""A loader's state: all that decides the order, and a position in it.

Every state of every version has the same keys, and no dict inside: `torch.distributed.checkpoint` flattens
nested ones, asks a checkpoint for each key that the new loader has, and loads no others.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Final, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from shardmill.loader.order.epoch import EpochOrder, Layout, Shuffle, Streams
from shardmill.loader.order.schedule import Schedule
from shardmill.loader.order.turns import taken_in_turns
from shardmill.schemas.errors import StateError, explain
from shardmill.schemas.manifest import Manifest

STATE_VERSION = 3
FINITE_VERSION: Final = 3
"""That of a finite mixture. Other states have the oldest version that can describe them."""

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
LaneCounts = list[list[tuple[NonNegativeInt, int]]]
"""A count for each source and lane: for each source, the lanes at which it changes, and by how much."""


class Identity(NamedTuple):
    """What a source is, in enough parts to say what differs."""

    fingerprint: str
    corpus: str
    tokenizer: str
    tokenizer_name: str
    max_seq_len: int
    rows: int
    num_shards: int
    rows_per_shard: int

    @classmethod
    def of(cls, manifest: Manifest, split_name: str) -> Self:
        tokenizer, split = manifest.tokenizer, manifest.splits[split_name]
        names = (manifest.source.fingerprint[:100], tokenizer.fingerprint, tokenizer.name[:100])
        layout = (split.rows, split.num_shards, split.rows_per_shard)
        return cls(manifest.fingerprint, *names, manifest.settings.max_seq_len, *layout)

    def clash(self, other: "Identity") -> str:
        """Why rows of the two cannot go into one run, or nothing."""
        if self.tokenizer != other.tokenizer:
            return f"the tokenizers differ: {self.tokenizer_name} and {other.tokenizer_name}"
        if self.max_seq_len != other.max_seq_len:
            return f"max_seq_len differs: {self.max_seq_len:,} and {other.max_seq_len:,}"
        return ""


class Phase(NamedTuple):
    """A stretch of a mixture with fixed weights. It lasts until the next begins.

    A finite mixture has one. Its start is an epoch, and its weights are each source's rows in an epoch.
    """

    start: NonNegativeInt
    weights: list[Weight | None]
    """For each of the state's sources. None stands for one that is not in the mixture then."""
    staggered: bool
    """Whether each lane is a run further on in the schedule than the one before. In version 1 none was."""


class State(BaseModel, populate_by_name=True):
    version: Literal[1, 2, 3]
    split: str
    shuffle: bool
    buffer_size: PositiveInt
    seed: NonNegativeInt
    lanes: PositiveInt
    run: PositiveInt
    epoch: NonNegativeInt
    position: NonNegativeInt
    sources: list[Identity]
    """By fingerprint, so that the order of a dict does not matter."""
    phases: list[Phase] = Field(alias="weights")
    """Empty unless it is a weighted or a finite mixture."""
    taken: LaneCounts = Field(alias="offsets")
    """The rows that had been delivered before the first phase. A finite mixture counts all in lane 0."""
    delivered: NonNegativeInt | None = Field(default=None, exclude=True)
    """For `max_tokens`, all the rows so far: how many `drop_last` dropped depends on each run's hardware.

    It is stored as a last item of `offsets`, since the keys are fixed. A weighted mixture has `position`.
    """

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        count, starts = len(self.sources), [phase.start for phase in self.phases]
        if not (
            count
            and len(self.taken) == (count if self.phases else 0)
            and all(lane < self.lanes for pairs in self.taken for lane, _ in pairs)
            and all(len(phase.weights) == count and any(phase.weights) for phase in self.phases)
            and starts == sorted(set(starts))
            and min(starts, default=0) <= (self.epoch + 1 if self.is_finite_mixture else self.position)
            and (not self.is_finite_mixture or (len(starts) == 1 and self.position <= sum(self.epoch_rows())))
        ):
            raise ValueError("its sources, weights and offsets do not fit together")
        return self

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        version = values.get("version") if isinstance(values, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise StateError(
                f"the state has version {version}, and this shardmill reads up to {STATE_VERSION}; upgrade it"
            )
        try:
            if version == 1 and values.get("weights"):
                return cls._from_version_1_mixture(values)
            match values:
                case {"offsets": [*offsets, int(delivered)]}:
                    values = {**values, "offsets": offsets, "delivered": delivered}
            return cls.model_validate(values)
        except ValidationError as error:
            raise StateError(f"this is not a state from `state_dict()`:\n{explain(error)}") from None

    @classmethod
    def _from_version_1_mixture(cls, values: Mapping[str, Any]) -> Self:
        """It has one list of weights, and offsets that make up for any earlier ones."""
        state = cls.model_validate({**values, "version": 2, "weights": [(0, values["weights"], False)]})
        if any(state.taken):  # The weights were changed, and it does not say when. So its history starts now.
            (phase,) = state.phases
            scheduled = Schedule(phase.weights).counts(taken_in_turns(state.position, state.lanes, state.run))
            state.taken = pack_counts(scheduled + unpack_counts(state.taken, state.lanes))
            state.phases = [phase._replace(start=state.position)]
        return state

    def to_dict(self) -> dict[str, Any]:
        """What `parse` reads."""
        values = self.model_dump(mode="json", by_alias=True)
        if self.delivered is not None:
            values["offsets"].append(self.delivered)
        return values

    @property
    def is_finite_mixture(self) -> bool:
        return self.version == FINITE_VERSION

    @property
    def is_weighted(self) -> bool:
        return bool(self.phases) and not self.is_finite_mixture

    @property
    def first_epoch(self) -> int:
        """Of the present repeats. If they have just been changed, it is the next."""
        return self.phases[0].start if self.is_finite_mixture else 0

    def epoch_rows(self) -> list[int]:
        """Of each source in one epoch, unless they are weighted."""
        if self.is_finite_mixture:
            return [int(rows or 0) for rows in self.phases[0].weights]
        return [source.rows for source in self.sources]

    def rows_before(self, epoch: int) -> list[int]:
        """Of each source, unless they are weighted."""
        epochs, taken = max(0, epoch - self.first_epoch), self.taken or [[]] * len(self.sources)
        both = zip(taken, self.epoch_rows(), strict=True)
        return [sum(rows for _, rows in pairs) + epochs * each for pairs, each in both]

    def epochs_within(self, passes: float) -> float:
        """From `first_epoch`, until some source has had so many passes. An epoch's rows are rounded."""
        sources = zip(self.sources, self.rows_before(0), self.epoch_rows(), strict=True)
        return min((passes * source.rows + 0.5 - before) / rows for source, before, rows in sources if rows)

    def planned_rows(self, stop: int) -> list[float]:
        """Each source's share of the run's first `stop` rows, which is the same on any hardware."""
        if self.is_weighted:
            rows = unpack_counts(self.taken, self.lanes).sum(axis=1).astype(float)
            starts, amounts = [each.start for each in self.phases], [each.weights for each in self.phases]
        else:
            rows = np.array(self.rows_before(0), float)
            starts, amounts = [int(rows.sum())], [list(self.epoch_rows())]
        for start, end, weights in zip(starts, [*starts[1:], stop], amounts, strict=True):
            shares = np.array([weight or 0 for weight in weights], float)
            rows += max(0, min(end, stop) - start) * (shares / shares.max()) / (shares / shares.max()).sum()
        return list(rows.tolist())

    def phase_at(self, position: int) -> int:
        return bisect.bisect_right(self.phases, position, key=lambda phase: phase.start) - 1

    def current_sources(self) -> list[Identity]:
        """All but those that have been removed from a mixture."""
        if not self.phases:
            return self.sources
        weights = self.phases[self.phase_at(self.position) if self.is_weighted else 0].weights
        return [source for source, weight in zip(self.sources, weights, strict=True) if weight is not None]

    def order_of(self, source: Identity) -> EpochOrder:
        layout = (source.rows, source.num_shards, source.rows_per_shard)
        lanes = min(self.lanes, source.rows)
        return EpochOrder(*layout, lanes, self.run, self.shuffle, self.buffer_size, self.seed)

    def streams(self) -> Streams:
        layouts = [
            Layout(each.rows, each.num_shards, each.rows_per_shard, min(self.lanes, each.rows))
            for each in self.sources
        ]
        return Streams(layouts, Shuffle(self.shuffle, self.buffer_size, self.seed))


def pack_counts(counts: NDArray[np.int64]) -> LaneCounts:
    changes = np.diff(counts, prepend=0)
    return [[(int(lane), int(row[lane])) for lane in np.flatnonzero(row)] for row in changes]


def unpack_counts(packed: Sequence[Sequence[tuple[int, int]]], lanes: int) -> NDArray[np.int64]:
    changes = np.zeros((len(packed), lanes), np.int64)
    for row, pairs in zip(changes, packed, strict=True):
        for lane, change in pairs:
            row[lane] = change
    return np.cumsum(changes, axis=1)
