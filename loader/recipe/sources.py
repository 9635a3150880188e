"""The datasets that a recipe names, and how many rows it takes of each."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from shardmill.loader.order.options import OrderOptions
from shardmill.loader.order.state import Identity, Phase, State
from shardmill.loader.ranks import ALONE, LazyRanks, Ranks, launcher_task
from shardmill.loader.reader import Location, ShardReader
from shardmill.loader.recipe.catalog import Catalog, Source
from shardmill.loader.recipe.patterns import Pattern
from shardmill.loader.recipe.recipe import Recipe, Weights, naming_file, shown
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.quantities import first_few, plural

_MOST_EPOCH_ROWS = 2**48


class Sources:
    """`all` is in the order of `data`. The other lists are too, less the sources that lack the split.

    Only manifests are read until `readers` is used.
    """

    def __init__(self, recipe: Recipe, split: str, is_trained: bool, **file_options: Any) -> None:
        """Weights, repeats and limits are for what `is_trained`. Validation has every row once."""
        self.recipe, self.split, self._is_trained = recipe, split, is_trained
        self._checked_for: Ranks | None = None
        with naming_file(recipe.file):
            self.all = _find_all(recipe, Catalog(file_options))
            self.numbers = _those_with(split, self.all)
            self.folders = [self.all[number].folder for number in self.numbers]
            self.identities = [Identity.of(folder.manifest, split) for folder in self.folders]
            self.fingerprints = [identity.fingerprint for identity in self.identities]
            self.max_seq_len = self.identities[0].max_seq_len
            self._require_mixable()
            self.phases, self.epoch_rows = self._phases(), self._epoch_rows()
            self.max_rows = self._max_rows()
        self.is_weighted = bool(self.phases) and is_trained

    @functools.cached_property
    def readers(self) -> list[ShardReader]:
        return [ShardReader(folder, self.split, check_sizes=False) for folder in self.folders]

    def by_location(self) -> dict[str, Identity]:
        return {folder.location: each for folder, each in zip(self.folders, self.identities, strict=True)}

    def new_state(self, options: OrderOptions, run: int, workers: int, is_weighted: bool = False) -> State:
        """A lone dataset that is read once an epoch has the order of its own."""
        if is_weighted or self.is_weighted:
            return options.new_state(self.identities, self.phases, run, workers)
        if self._is_trained and self.epoch_rows != [self.identities[0].rows] * (len(self.identities) == 1):
            phase = Phase(0, list(self.epoch_rows), staggered=False)
            return options.new_state(self.identities, [phase], run, workers, is_finite_mixture=True)
        return options.new_state(self.identities, [], run, workers)

    def planned_rows(self, state: State, stop: int) -> list[float]:
        """`State.planned_rows`, in the order of `data`."""
        return self._in_order(state, state.planned_rows(stop))

    def _in_order(self, state: State, values: list[float]) -> list[float]:
        found = dict(zip((each.fingerprint for each in state.sources), values, strict=True))
        return [found[fingerprint] for fingerprint in self.fingerprints]

    def require_max_repeats(self, state: State, endless: bool, epochs: float = 1) -> None:
        """Of the run to `max_tokens`, or else of so many epochs, with any that had other repeats."""
        limit = self.recipe.max_repeats
        if limit is None or not self._is_trained:
            return
        with naming_file(self.recipe.file):
            if self.max_rows is not None:
                planned, run = self.planned_rows(state, self.max_rows), "the run, from its start,"
            elif endless:
                raise ConfigError(
                    f"this run never ends, so it would exceed max_repeats={limit:g}; set max_tokens"
                )
            else:
                coming = max(0, epochs - state.first_epoch)
                both = zip(state.rows_before(0), state.epoch_rows(), strict=True)
                planned = self._in_order(state, [before + coming * rows for before, rows in both])
                epochs = max(epochs, state.first_epoch)
                run = "an epoch" if epochs == 1 else f"{epochs:g} epochs"
            over = [
                (rows / source.rows, self.all[number].name)
                for rows, source, number in zip(planned, self.identities, self.numbers, strict=True)
                if rows > limit * source.rows + 0.5  # An epoch's rows are rounded.
            ]
            if over:
                worst = first_few([f"{name} ({passes:,.3g})" for passes, name in sorted(over, reverse=True)])
                raise ConfigError(
                    f"max_repeats is {limit:g}, and {run} would make more passes over "
                    f"{plural(len(over), 'source')}: {worst}. Take less of them, or shorten the run; "
                    "`shardmill plan` shows the passes over each"
                )

    def isolates(self, asked: bool | None) -> bool:
        """By default only where conversations share rows, since one must not see another."""
        settings = [folder.manifest.settings for folder in self.folders]
        return any(each.has_masks and each.packing != "pad" for each in settings) if asked is None else asked

    def refuse_cutting_conversations(self, seq_len: int) -> None:
        for folder in self.folders:
            if folder.manifest.settings.has_masks and seq_len != self.max_seq_len:
                raise ConfigError(
                    f"seq_len={seq_len} would cut the conversations of {folder.location}, and part "
                    f"answers from their questions; leave it out, or build again with --max-seq-len {seq_len}"
                )

    def check_sizes(self, ranks: LazyRanks) -> None:
        """Of this rank's part of the files, so that the ranks between them look at each file once."""
        task = launcher_task()
        likely = ranks.known() or (task[1] if task else ALONE)
        if likely != self._checked_for:
            for reader in self.readers:
                reader.folder.check_sizes(reader.split.files[likely.rank :: likely.world_size])
            self._checked_for = likely

    def _require_mixable(self) -> None:
        ordered = sorted(zip(self.identities, (each.location for each in self.folders), strict=True))
        for (one, location), (other, other_location) in itertools.pairwise(ordered):
            pair = f"{location} and {other_location}"
            if clash := one.clash(other):
                raise ConfigError(f"{pair} cannot be mixed: {clash}; build them alike")
            if one.fingerprint == other.fingerprint:
                raise ConfigError(f"{pair} are the same dataset, so its rows would come twice; name it once")

    def _phases(self) -> list[Phase]:
        """A change takes effect with the first row after its tokens."""
        by_row = {-(-tokens // self.max_seq_len): each for tokens, each in self.recipe.weights.items()}
        phases: list[Phase] = []
        for start, weights in by_row.items():
            shared = self._shared_out("weight_schedule" if start else "data", weights)
            if self._is_trained and not any(shared):
                remedy = "give a weight to one of them" if self.split == "train" else "leave endless out"
                raise ConfigError(f"only sources with a weight of 0 have the split {self.split!r}; {remedy}")
            if not phases or shared != phases[-1].weights:
                phases.append(Phase(start, list(shared), staggered=True))
        return phases

    def _shared_out(self, name: str, weights: Weights) -> list[float]:
        """Each weight among its matches, by their rows."""
        shared, matches = [0.0] * len(self.numbers), {key: self._matches(name, key) for key in weights}
        for key, weight in weights.items():
            rows = sum(self.identities[at].rows for at in matches[key])
            for at in matches[key]:
                shared[at] += float(weight) * (self.identities[at].rows / rows)
        for key, weight in weights.items():
            if not weight and matches[key] and all(shared[at] for at in matches[key]):
                raise ConfigError(
                    f"{name} gives {shown(key)} a weight of 0, but another key gives it more, and weights "
                    "add up; to leave it out, make the other keys narrower"
                )
        return shared

    def _epoch_rows(self) -> list[int]:
        repeats = [1.0] * len(self.numbers)
        for key, times in self.recipe.repeats.items():
            for at in self._matches("repeats", key):
                repeats[at] = float(times) if self._is_trained else 1
        rows = [round(times * each.rows) for times, each in zip(repeats, self.identities, strict=True)]
        if not 0 < sum(rows) <= _MOST_EPOCH_ROWS:
            raise ConfigError(f"repeats gives an epoch {'too many' if any(rows) else 'no'} rows")
        return rows

    def _max_rows(self) -> int | None:
        if self.recipe.max_tokens is None:
            return None
        rows = self.recipe.max_tokens // self.max_seq_len
        if not self._is_trained and rows < sum(self.epoch_rows) and not self.recipe.file:
            raise ConfigError(
                f"max_tokens ends a training run, and the split {self.split!r} is read whole; leave it out"
            )
        return rows if self._is_trained else None

    def _matches(self, name: str, key: Location) -> list[int]:
        pattern = Pattern(key)
        matched = [pattern.matches(source.parts) for source in self.all]
        if not any(matched):
            joining = ". Give data a weight of 0 for one that joins later" if name != "repeats" else ""
            raise ConfigError(
                f"{name} has {shown(key)}, which matches nothing: it is not in data, whose sources are "
                f"{first_few([source.name for source in self.all])}{joining}"
            )
        return [at for at, number in enumerate(self.numbers) if matched[number]]


def _find_all(recipe: Recipe, catalog: Catalog) -> list[Source]:
    """Keys with weights may overlap. Those of a list may not: `repeats` is how to ask for rows twice."""
    found: dict[object, Source] = {}
    keys: dict[object, Location] = {}
    for key in recipe.keys:
        sources = catalog.find(key)
        is_lone = len(sources) == 1 and sources[0].key is key
        for source in sources:
            found.setdefault(source.parts, source)
            if recipe.weights and not is_lone:
                continue
            if source.parts in keys:
                raise ConfigError(
                    f"data has the same dataset, {source.name}, in {shown(keys[source.parts])} and in "
                    f"{shown(key)}, so its rows would come twice; name it once"
                )
            keys[source.parts] = key
    return list(found.values())


def _those_with(split: str, sources: Sequence[Source]) -> tuple[int, ...]:
    """A small source may be all `train`, but one of them must have the split."""
    numbers = tuple(number for number, each in enumerate(sources) if split in each.folder.manifest.splits)
    if not numbers:
        sources[-1].folder.manifest.split(split, sources[-1].folder.location)
    return numbers
