"""From a training step to its rows, by the loader's own arithmetic, so that no earlier step is replayed."""

import json
from dataclasses import dataclass
from pathlib import Path

from shardmill.loader.gather import Sources
from shardmill.loader.opening import open_sources
from shardmill.loader.order.options import BUFFER_SIZE, Options
from shardmill.loader.order.plan import RankPlan
from shardmill.loader.order.state import Identity, State
from shardmill.loader.reader import ShardReader
from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.decode import Decoder, Row
from shardmill.schemas.errors import ConfigError, StateError

_MOST_ROWS = 2**17


@dataclass(frozen=True)
class Run:
    """What the training script gave `ShardLoader`. None stands for an argument that it left out."""

    split: str | None
    batch_size: int | None
    world_size: int | None
    num_workers: int | None
    seed: int | None
    lanes: int | None
    buffer_size: int | None
    shuffle: bool | None
    drop_last: bool | None
    weights: list[float]


@dataclass(frozen=True)
class Delivered:
    rank: int
    place: int
    """In the rank's batch."""
    dataset: str
    row: Row


@dataclass(frozen=True)
class Trace:
    step: int
    epoch: int | None
    """A mixture has none."""
    batch_size: int
    world_size: int
    lanes: int
    drop_last: bool
    rows: list[Delivered]


def trace_step(folders: list[str], state_file: str | None, run: Run, step: int, rank: int | None) -> Trace:
    """Step 0 is the first that the loader delivers: from its start, or after loading the state."""
    state, readers = _from_state(folders, state_file, run) if state_file else _from_start(folders, run)
    batch_size, world_size = run.batch_size or state.run, run.world_size or 1
    if batch_size * (world_size if rank is None else 1) > _MOST_ROWS:
        raise ConfigError(f"a trace shows at most {_MOST_ROWS:,} rows; choose one --rank")
    rows = []
    for each in range(world_size) if rank is None else [rank]:
        options = Options.decide(state.split, None, run.drop_last, 1, 0, each, world_size)
        course = RankPlan(state, options, batch_size)
        epoch, indices = course.rows_of_step(step)
        rows += [(each, place, index) for place, index in enumerate(indices)]

    datasets = [Dataset(reader.folder) for reader in readers]
    decoders, sources, delivered = list(map(Decoder, datasets)), Sources(readers, False), []
    for each, place, index in sorted(rows, key=lambda row: row[2]):  # So that each shard is read once.
        source, index = sources.find(index)
        delivered.append(
            Delivered(each, place, datasets[source].location, decoders[source].row(state.split, index))
        )
    delivered.sort(key=lambda row: (row.rank, row.place))
    return Trace(
        step,
        None if state.weights else epoch,
        batch_size,
        world_size,
        state.lanes,
        options.drop_last,
        delivered,
    )


def _from_start(folders: list[str], run: Run) -> tuple[State, list[ShardReader]]:
    if not run.batch_size:
        raise ConfigError("give --state, or else --batch-size and the loader's other arguments")
    if len(set(folders)) != (len(run.weights) or 1) or len(set(folders)) != len(folders):
        raise ConfigError("a mixture takes each DIR once, and a --weight for each, in their order")
    split = run.split or "train"
    _, readers, weights = open_sources(
        dict(zip(folders, run.weights, strict=True)) if run.weights else folders[0], split
    )
    options = Options.decide(
        split,
        run.shuffle,
        run.drop_last,
        run.buffer_size or BUFFER_SIZE,
        run.seed or 0,
        0,
        run.world_size or 1,
    )
    lanes = options.lanes(
        None if weights else len(readers[0]), run.batch_size, run.num_workers or 0, run.lanes
    )
    return options.new_state(split, readers, weights, lanes, run.batch_size), readers


def _from_state(folders: list[str], state_file: str, run: Run) -> tuple[State, list[ShardReader]]:
    try:
        state = State.parse(json.loads(Path(state_file).read_bytes()))
    except (json.JSONDecodeError, UnicodeError):
        raise StateError(
            f"{state_file} is not JSON; save the state with json.dump(loader.state_dict(), file)"
        ) from None
    for name in ("seed", "lanes", "buffer_size", "shuffle", "split"):
        if getattr(run, name) not in (None, getattr(state, name)):
            raise ConfigError(
                f"the state's {name} is {getattr(state, name)}; leave out --{name.replace('_', '-')}"
            )
    if run.weights:
        raise ConfigError("the state has the weights; leave out --weight")
    if not run.world_size:
        raise ConfigError("a state does not say how many ranks took its steps; give --world-size")
    readers = [ShardReader(folder, state.split) for folder in folders]
    identities = {reader.folder.location: Identity.of(reader) for reader in readers}
    state.check(state.split, identities, False, "Give every dataset that it was saved with")
    by_fingerprint = {reader.manifest.fingerprint: reader for reader in readers}
    return state, [by_fingerprint[source.fingerprint] for source in state.sources]
