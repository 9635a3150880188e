"""The datasets that a loader's `data` names, opened."""

import itertools
import os
from collections.abc import Mapping
from typing import Any

from shardmill.loader.order.state import Identity
from shardmill.loader.order.weights import Weights, WeightSchedule, check_weights, phases_of
from shardmill.loader.ranks import ALONE, LazyRanks, Ranks, launcher_task
from shardmill.loader.reader import ShardReader
from shardmill.schemas.errors import ConfigError

Data = str | os.PathLike[str] | Weights


class Sources:
    """Every list here is in the order of `data`."""

    def __init__(
        self, data: Data, split: str, schedule: WeightSchedule | None = None, **options: Any
    ) -> None:
        """`options` are `ShardReader`'s."""
        if isinstance(data, Mapping):
            check_weights(data)
        elif schedule:
            raise ConfigError("weight_schedule is for a mixture; give data as {path: weight, …}")
        self.keys: list[Any] = list(data) if isinstance(data, Mapping) else [data]
        self.readers = [ShardReader(key, split, check_sizes=False, **options) for key in self.keys]
        self.identities = [Identity.of(reader.manifest, split) for reader in self.readers]
        self.fingerprints = [identity.fingerprint for identity in self.identities]
        self.max_seq_len = self.readers[0].max_seq_len
        self.phases = phases_of(data, schedule or {}, self.max_seq_len) if isinstance(data, Mapping) else []
        self._checked_for: Ranks | None = None
        self._require_mixable()

    def by_location(self) -> dict[str, Identity]:
        return {
            reader.folder.location: each for reader, each in zip(self.readers, self.identities, strict=True)
        }

    def isolates(self, asked: bool | None) -> bool:
        """By default only where conversations share rows, since one must not see another."""
        settings = [reader.manifest.settings for reader in self.readers]
        return any(each.chat and each.packing != "pad" for each in settings) if asked is None else asked

    def check_sizes(self, ranks: LazyRanks) -> None:
        """Of this rank's part of the files, so that the ranks between them look at each file once."""
        task = launcher_task()
        likely = ranks.known() or (task[1] if task else ALONE)
        if likely != self._checked_for:
            for reader in self.readers:
                reader.folder.check_sizes(reader.split.files[likely.rank :: likely.world_size])
            self._checked_for = likely

    def _require_mixable(self) -> None:
        ordered = sorted(zip(self.identities, (each.folder.location for each in self.readers), strict=True))
        for (one, location), (other, other_location) in itertools.pairwise(ordered):
            pair = f"{location} and {other_location}"
            if clash := one.clash(other):
                raise ConfigError(f"{pair} cannot be mixed: {clash}; build them alike")
            if one.fingerprint == other.fingerprint:
                raise ConfigError(f"{pair} are the same dataset, so its rows would come twice; name it once")
