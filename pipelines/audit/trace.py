"""From a training step to its rows, and on to their documents, files and records."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardmill.loader import open_folder, trace_step
from shardmill.pipelines.audit.dataset import Dataset
from shardmill.pipelines.audit.decode import Decoder, Row
from shardmill.schemas.errors import ConfigError, StateError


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


def trace_documents(
    folders: list[str], state_file: str | None, run: Run, step: int, rank: int | None
) -> Trace:
    """Step 0 is the first that the loader delivers: from its start, or after loading the state."""
    if state_file:
        data, state = dict.fromkeys(folders, 1.0), _read_state(state_file, run)
    else:
        _check_enough(folders, run, step)
        data, state = dict(zip(folders, run.weights, strict=False)), None
    given = {name: value for name, value in asdict(run).items() if value is not None and name != "weights"}
    found = trace_step(data or folders[0], step, state=state, rank=rank, **given)

    datasets = [Dataset(open_folder(folder)) for folder in dict.fromkeys(folders)]
    decoders, delivered = list(map(Decoder, datasets)), []
    for each in sorted(
        found.rows, key=lambda row: (row.source_id, row.row_id)
    ):  # So each shard is read once.
        row = decoders[each.source_id].row(found.split, each.row_id)
        delivered.append(Delivered(each.rank, each.place, datasets[each.source_id].location, row))
    delivered.sort(key=lambda row: (row.rank, row.place))
    return Trace(
        step, found.epoch, found.batch_size, run.world_size or 1, found.lanes, found.drop_last, delivered
    )


def _check_enough(folders: list[str], run: Run, step: int) -> None:
    if step < 0:
        raise ConfigError("a negative --step counts back from a state; give --state")
    if not run.batch_size:
        raise ConfigError("give --state, or else --batch-size and the loader's other arguments")
    if len(set(folders)) != (len(run.weights) or 1) or len(set(folders)) != len(folders):
        raise ConfigError("a mixture takes each DIR once, and a --weight for each, in their order")


def _read_state(state_file: str, run: Run) -> Any:
    try:
        state = json.loads(Path(state_file).read_bytes())
    except (json.JSONDecodeError, UnicodeError):
        state = None
    if not isinstance(state, dict):
        raise StateError(
            f"{state_file} is not a state in JSON; save it with json.dump(loader.state_dict(), file)"
        )
    for name in state.keys() & {"seed", "lanes", "buffer_size", "shuffle", "split"}:
        if getattr(run, name) not in (None, state[name]):
            raise ConfigError(f"the state's {name} is {state[name]}; leave out --{name.replace('_', '-')}")
    if run.weights:
        raise ConfigError("the state has the weights; leave out --weight")
    if not run.world_size:
        raise ConfigError("a state does not say how many ranks took its steps; give --world-size")
    return state
