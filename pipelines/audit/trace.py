"""From a training step to its rows, by the loader's own arithmetic, so that no earlier step is replayed."""

import json
from dataclasses import dataclass
from pathlib import Path

from shardmill.loader.batch import stored_rows_per_batch
from shardmill.loader.order.carry_over import check_fit
from shardmill.loader.order.options import BUFFER_SIZE, OrderOptions
from shardmill.loader.order.plan import RankPlan
from shardmill.loader.order.row_keys import source_and_row
from shardmill.loader.order.state import State
from shardmill.loader.sources import Sources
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
    seq_len: int | None


@dataclass(frozen=True)
class Delivered:
    rank: int
    place: int
    """In the rank's batch. With `seq_len`, that of the first of its short rows."""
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
    if step < 0 and not state_file:
        raise ConfigError("a negative --step counts back from a state; give --state")
    state, sources = _from_state(folders, state_file, run) if state_file else _from_start(folders, run)
    batch_rows, world_size = _batch_rows(run, sources, state.run), run.world_size or 1
    if batch_rows * (world_size if rank is None else 1) > _MOST_ROWS:
        raise ConfigError(f"a trace shows at most {_MOST_ROWS:,} rows; choose one --rank")
    if rank is not None and rank >= world_size:
        raise ConfigError(f"rank is {rank}, but must be below world_size, which is {world_size}")
    pieces = sources.max_seq_len // (run.seq_len or sources.max_seq_len)
    drop_last = state.split == "train" if run.drop_last is None else run.drop_last
    plan, rows = RankPlan(state, sources.fingerprints, 0, world_size, batch_rows, drop_last), []
    for each in range(world_size) if rank is None else [rank]:
        epoch, keys = plan.rows_of_step(step, each)
        rows += [(key, each, place * pieces) for place, key in enumerate(keys)]

    datasets = [Dataset(reader.folder) for reader in sources.readers]
    decoders, delivered = list(map(Decoder, datasets)), []
    for key, each, place in sorted(rows):  # So that each shard is read once.
        source, index = source_and_row(key)
        if source >= len(datasets):
            gone = state.sources[plan.source_numbers.index(source)]
            raise StateError(
                f"that step has rows of a dataset that has since left the mixture ({gone.fingerprint}, of "
                f"{gone.rows:,} rows); give its DIR too"
            )
        delivered.append(
            Delivered(each, place, datasets[source].location, decoders[source].row(state.split, index))
        )
    delivered.sort(key=lambda row: (row.rank, row.place))
    shown_epoch = None if state.phases else epoch
    return Trace(step, shown_epoch, batch_rows * pieces, world_size, state.lanes, drop_last, delivered)


def _batch_rows(run: Run, sources: Sources, default: int) -> int:
    """The stored rows in a batch."""
    seq_len = run.seq_len or sources.max_seq_len
    batch_size = run.batch_size or default * (sources.max_seq_len // seq_len)
    return stored_rows_per_batch(batch_size, seq_len, sources.max_seq_len)


def _from_start(folders: list[str], run: Run) -> tuple[State, Sources]:
    if not run.batch_size:
        raise ConfigError("give --state, or else --batch-size and the loader's other arguments")
    if len(set(folders)) != (len(run.weights) or 1) or len(set(folders)) != len(folders):
        raise ConfigError("a mixture takes each DIR once, and a --weight for each, in their order")
    split = run.split or "train"
    sources = Sources(dict(zip(folders, run.weights, strict=True)) if run.weights else folders[0], split)
    options = OrderOptions.decide(
        split, run.shuffle, run.drop_last, run.buffer_size or BUFFER_SIZE, run.seed or 0, run.lanes
    )
    phases, workers = (
        sources.phases if split == "train" else [],
        (run.world_size or 1) * (run.num_workers or 1),
    )
    return options.new_state(sources.identities, phases, _batch_rows(run, sources, 0), workers), sources


def _from_state(folders: list[str], state_file: str, run: Run) -> tuple[State, Sources]:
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
    sources = Sources(dict.fromkeys(folders, 1), state.split)
    removed = {each.fingerprint for each in state.sources} - {
        each.fingerprint for each in state.current_sources()
    }
    current = {name: each for name, each in sources.by_location().items() if each.fingerprint not in removed}
    check_fit(state, state.split, current, False, "Give every dataset that it was saved with")
    return state, sources
