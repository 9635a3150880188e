"""Spool, which `WriteShards` puts before Tokenize: give elements an order that depends on them alone.

Each bundle stores its elements in *runs*, sorted by their hashes. Ranges of hashes are then read as the
pieces of one file. A run is laid out as a part, with bytes for tokens, so runs are merged as parts are. Equal
elements are stored once, with a count, so that a million copies of one fill no task's memory.
"""

import collections
import io
import math
import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.curation.steps import LABELS, StepStats
from shardmill.pipelines.parts.merging import MAX_ROUNDS, find_parts, in_key_order, plan_round
from shardmill.pipelines.parts.part_file import (
    ENTRY,
    KEYS,
    Part,
    Tokens,
    lay_out_part,
    read_entries,
    read_tokens,
)
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.sources.base import Advance
from shardmill.pipelines.sources.lost_records import LostRecords, remedy_for
from shardmill.pipelines.stage import Round
from shardmill.pipelines.stages.tokenize.waves import Wave, first_wave
from shardmill.schemas.errors import SourceError
from shardmill.schemas.fields import fields_in, is_missing, only_text
from shardmill.schemas.manifest import ELEMENTS
from shardmill.schemas.records import Fields, Record, RecordStatus, Skip

TEXT_COLUMN = "text"
RUN_BYTES = 2**25
MAX_PIECE_BYTES = 2**27
# What an element weighs in memory besides its text.
_ELEMENT_BYTES = 200
_BYTE = np.dtype(np.uint8)

Values = collections.Counter[bytes]
"""A value is a `RecordStatus` as one byte, the labels if there are partitions, and the text."""


@dataclass
class Runs:
    parts: list[Part] = field(default_factory=list)
    size: int = 0
    """Of all the elements, copies included."""
    digest: int = 0
    elements: int = 0
    lost: LostRecords = field(default_factory=LostRecords)
    steps: StepStats = field(default_factory=StepStats)

    @property
    def stamp(self) -> str:
        return f"{self.digest:032x}"

    def add(self, other: "Runs") -> None:
        self.steps.add(other.steps)
        self.parts += other.parts
        self.size += other.size
        self.digest = (self.digest + other.digest) % 2**128
        self.elements += other.elements
        self.lost.add(other.lost)


class RunWriter:
    def __init__(self, context: BuildContext) -> None:
        self._context, self._runs, self._values, self._held = context, Runs(), Values(), 0
        self._columns = context.steps.columns

    def add(self, element: Any) -> None:
        if isinstance(record := _as_dicts(element), dict):
            fields = fields_in(record, self._columns)
        else:
            fields = only_text(element, self._context.steps.text_columns[0], self._columns)
        text, labels = self._context.steps.document_of(fields, self._runs.steps, {})
        if isinstance(text, Skip):
            value = self._skipped(text, element)
        else:
            pickled = _pickle_labels(labels) if self._context.steps.partition_by else b""
            value = b"\0" + pickled + text.encode("utf-8", "surrogatepass")
        self._values[value] += 1
        self._runs.elements += 1
        if self._values[value] == 1:
            self._held += len(value) + _ELEMENT_BYTES
        if self._held >= RUN_BYTES:
            self._store()

    def close(self) -> Runs:
        if self._values:
            self._store()
        return self._runs

    def _skipped(self, skip: Skip, element: Any) -> bytes:
        """The cause is left out, so that no rewording of it can change the order."""
        if skip.is_error and self._context.settings.on_error == "fail":
            advice = "" if skip.step else " WriteShards takes strings, and dicts with the text column."
            raise SourceError(
                f"the element {element!r:.200}: {skip.cause}.{advice}\n"
                "To pass over bad elements and count them, set on_error='skip'"
            )
        if skip.columns_found is not None:
            remedy = remedy_for(skip, self._context.steps.text_columns)
            self._runs.lost.add(LostRecords(1, f"an element of the PCollection: {skip.cause}.\n{remedy}"))
        return bytes([skip.status])

    def _store(self) -> None:
        workspace, values = self._context.workspace, self._values.items()
        workspace.require_ticket()
        run = _write_run(self._context, f"{uuid.uuid4().hex}.run", self._values, 0, KEYS)
        size = sum((len(value) + _ELEMENT_BYTES) * copies for value, copies in values)
        digest = sum(xxhash.xxh3_128_intdigest(value) * copies for value, copies in values)
        self._runs.add(Runs([run], size, digest))
        self._values, self._held = Values(), 0


def _pickle_labels(labels: Fields) -> bytes:
    """They decide the order, so equal ones give equal bytes, and no wording of ours is among them."""
    pickler = pickle.Pickler(data := io.BytesIO(), protocol=5)
    pickler.fast = True  # Or else it would note which of the objects are one.
    pickler.dump({name: None if is_missing(value) else value for name, value in labels.items()})
    return data.getvalue()


def _as_dicts(value: Any) -> Any:
    """A copy, which a transform may change, with dicts for any `beam.Row` or named tuple."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _as_dicts(each) for key, each in value.items()}
    return list(map(_as_dicts, value)) if isinstance(value, list) else value


def _write_run(context: BuildContext, name: str, values: Values, low: int, high: int) -> Part:
    entries = np.zeros(len(values), ENTRY)
    entries["key"] = entries["token_hash"] = np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64)
    entries["length"], entries["doc_id"] = list(map(len, values)), list(values.values())
    tokens = Tokens(
        [memoryview(value) for value in values], np.arange(len(values)), np.zeros(len(values), np.int64)
    )
    location = f"{context.workspace.scratch}/{name}"
    context.workspace.storage.write(location, lay_out_part(entries, tokens, _BYTE))
    return Part(location, len(values), int(entries["length"].sum()), low, high)


def _read_runs(runs: PartList, low: int, high: int) -> Values:
    values = Values()
    if runs.length and len((found := read_entries(runs.read(), low, high)).entries):
        views = read_tokens(found, _BYTE).views(slice(None), found.entries["length"])
        for view, copies in zip(views, found.entries["doc_id"].tolist(), strict=True):
            values[bytes(view)] += copies
    return values


class Spooled(NamedTuple):
    runs: PartList
    pieces: int
    """A power of two, each an equal range of keys."""
    size: int
    stamp: str
    lost: LostRecords
    steps: StepStats
    rounds: int = 0


def open_spool(context: BuildContext, runs: Runs) -> Spooled:
    # As with a file, the pieces grow as the root of the whole.
    pieces = -(-runs.size // min(max(1, math.isqrt(runs.size * 2**22)), MAX_PIECE_BYTES))
    listed = PartList.store(f"{context.workspace.scratch}/runs-0.parts", in_key_order(runs.parts))
    return Spooled(listed, 1 << max(0, pieces - 1).bit_length(), runs.size, runs.stamp, runs.lost, runs.steps)


class RunsToMerge(NamedTuple):
    runs: PartList
    low: int
    high: int
    name: str


class MergedRun(NamedTuple):
    run: Part | None


def list_merges(context: BuildContext, spooled: Spooled) -> Iterator[RunsToMerge]:
    for each in plan_round(spooled.runs.read(), context.fan_in, KEYS // spooled.pieces, _BYTE.itemsize):
        runs = spooled.runs.between(each.start, each.stop)
        yield RunsToMerge(runs, each.low, each.high, each.name(f"run-{spooled.rounds + 1}"))


def merge_runs(context: BuildContext, task: RunsToMerge) -> MergedRun:
    values = _read_runs(task.runs, task.low, task.high)
    return MergedRun(_write_run(context, task.name, values, task.low, task.high) if values else None)


def replace_runs(context: BuildContext, spooled: Spooled, merged: Iterable[MergedRun]) -> Spooled:
    if not (runs := in_key_order(each.run for each in merged)):
        return spooled
    workspace, rounds = context.workspace, spooled.rounds + 1
    listed = PartList.store(f"{workspace.scratch}/runs-{rounds}.parts", runs)
    workspace.storage.delete([run.location for run in spooled.runs.read()])
    return spooled._replace(runs=listed, rounds=rounds)


@dataclass(frozen=True)
class _Piece:
    runs: PartList
    low: int
    high: int
    size: int
    identity: str
    has_labels: bool

    name = shuffle_name = ELEMENTS

    def records(self, advance: Advance, columns: Sequence[str] = ()) -> Iterator[Record]:
        values = _read_runs(self.runs, self.low, self.high)
        for key, value in sorted((xxhash.xxh3_64_intdigest(value), value) for value in values):
            status, rest = RecordStatus(value[0]), io.BytesIO(value[1:])
            fields: Fields = {LABELS: pickle.load(rest)} if self.has_labels and not status else {}
            fields[TEXT_COLUMN] = Skip(status) if status else rest.read().decode("utf-8", "surrogatepass")
            # Each copy has a position of its own, so the shuffle spreads them.
            for copy in range(values[value]):
                yield Record((key + copy) % KEYS, fields)

    def path_columns(self, member: str | None = None) -> Fields:
        return {}

    def place(self, index: int, position: int) -> str:
        return "the PCollection"


def first_wave_of(context: BuildContext, spooled: Spooled) -> Wave:
    width, size = KEYS // spooled.pieces, spooled.size // spooled.pieces
    firsts, stops = find_parts(spooled.runs.read(), width, spooled.pieces)
    piece = _Piece(spooled.runs, 0, 0, size, "", bool(context.steps.partition_by))
    pieces = (
        replace(
            piece,
            runs=spooled.runs.between(first, stop),
            low=number * width,
            high=(number + 1) * width,
            identity=f"{ELEMENTS} {spooled.stamp} {number} of {spooled.pieces}",
        )
        for number, (first, stop) in enumerate(zip(firsts.tolist(), stops.tolist(), strict=True))
    )
    wave = first_wave(context, ((each,) for each in pieces), cores=1)
    wave.prefix.stats.steps.add(spooled.steps)
    wave.prefix.stats.lost.add(spooled.lost)
    return wave


ACTIONS = (
    open_spool,
    Round(list_merges, merge_runs, replace_runs, repeats=lambda context: MAX_ROUNDS),
    first_wave_of,
)
