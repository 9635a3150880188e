"""A loader's state, and whether it fits the data that it is loaded for.

Every state has the same keys, and no dict inside: `torch.distributed.checkpoint` flattens nested ones, and
loads only the keys that the new loader has.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from shardmill.loader.reader import ShardReader
from shardmill.schemas.config import explain
from shardmill.schemas.errors import StateError

STATE_VERSION = 1

_ALLOW_CHANGE = (
    "Give the datasets that it was saved with or, if the change is meant, "
    "call `load_state_dict(state, allow_source_change=True)`"
)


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
    def of(cls, reader: ShardReader) -> Self:
        manifest, tokenizer = reader.manifest, reader.manifest.tokenizer
        names = (manifest.source.fingerprint[:100], tokenizer.fingerprint, tokenizer.name[:100])
        layout = (len(reader), reader.split.num_shards, reader.split.rows_per_shard)
        return cls(manifest.fingerprint, *names, reader.max_seq_len, *layout)

    def clash(self, other: "Identity") -> str:
        """Why rows of the two cannot go into one run, or nothing."""
        if self.tokenizer != other.tokenizer:
            return f"the tokenizers differ: {self.tokenizer_name} and {other.tokenizer_name}"
        if self.max_seq_len != other.max_seq_len:
            return f"max_seq_len differs: {self.max_seq_len:,} and {other.max_seq_len:,}"
        return ""


class State(BaseModel):
    version: Literal[1]
    split: str
    shuffle: bool
    buffer_size: PositiveInt
    seed: NonNegativeInt
    lanes: PositiveInt
    run: PositiveInt
    epoch: NonNegativeInt
    position: NonNegativeInt
    sources: list[Identity]
    weights: list[NonNegativeFloat]
    """Empty unless it is a mixture."""
    offsets: list[list[tuple[NonNegativeInt, int]]]
    """For each source of a mixture: the lanes at which its offset changes, and by how much."""

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        is_single = len(self.sources) == 1 and not self.weights and not self.offsets
        is_mixture = len(self.sources) == len(self.weights) == len(self.offsets) and any(self.weights)
        if not (is_single or is_mixture) or any(
            lane >= self.lanes for each in self.offsets for lane, _ in each
        ):
            raise ValueError("its sources, weights and offsets do not fit together")
        return self

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        version = values.get("version") if isinstance(values, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise StateError(f"the state has version {version}, and this shardmill reads up to 1; upgrade it")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise StateError(f"this is not a state from `state_dict()`:\n{explain(error)}") from None

    def check(
        self,
        split: str,
        sources: Mapping[str, Identity],
        allow_source_change: bool,
        remedy: str = _ALLOW_CHANGE,
    ) -> None:
        """Raise unless the state may be loaded for these sources, given by location."""
        if split != self.split:
            raise StateError(f"the state is of the split {self.split!r}, and this is {split!r}")
        for location, source in sources.items():
            if clash := self.sources[0].clash(source):
                raise StateError(f"the state does not fit {location}: {clash}; start without a state")
        old = {source.fingerprint: source for source in self.sources}
        added = {location: each for location, each in sources.items() if not old.pop(each.fingerprint, None)}
        if (added or old) and not allow_source_change:
            raise StateError(
                f"the state is of other data: {_difference(list(old.values()), added)}. {remedy}"
            )


def _difference(removed: Sequence[Identity], added: Mapping[str, Identity]) -> str:
    if len(removed) == len(added) == 1:
        old, ((location, new),) = removed[0], added.items()
        what = "another corpus" if old.corpus != new.corpus else "a build with other settings or text"
        return (
            f"{location} is {what}, with {new.rows:,} rows in {new.num_shards:,} shard(s) "
            f"where the state has {old.rows:,} in {old.num_shards:,}"
        )
    gone = (f"its source {each.fingerprint} of {each.rows:,} rows is missing" for each in removed)
    return "; ".join([*(f"{location} is not in it" for location in added), *gone])


def pack_offsets(offsets: NDArray[np.int64]) -> list[list[tuple[int, int]]]:
    """Lanes differ only where weights were changed in the middle of a lap, so the list is short."""
    changes = np.diff(offsets, prepend=0)
    return [[(int(lane), int(row[lane])) for lane in np.flatnonzero(row)] for row in changes]


def unpack_offsets(packed: list[list[tuple[int, int]]], lanes: int) -> NDArray[np.int64]:
    changes = np.zeros((len(packed), lanes), np.int64)
    for row, pairs in zip(changes, packed, strict=True):
        for lane, change in pairs:
            row[lane] = change
    return np.cumsum(changes, axis=1)
