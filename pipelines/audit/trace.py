"""From a training step to its rows, and on to their documents, files and records."""

import itertools
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardmill.loader import trace_step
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
    """A weighted mixture has none."""
    batch_size: int
    world_size: int
    lanes: int
    drop_last: bool
    rows: list[Delivered]


def trace_documents(
    folders: list[str], state_file: str | None, run: Run, step: int, rank: int | None
) -> Trace:
    """Step 0 is the first that the loader delivers: from its start, or after loading the state."""
    state = _state_for(state_file, run) if state_file else None
    if not state:
        _check_enough(folders, run, step)
    data = dict(zip(folders, run.weights, strict=False)) or (folders if len(folders) > 1 else folders[0])
    given = {name: value for name, value in asdict(run).items() if value is not None and name != "weights"}
    found = trace_step(data, step, state=state, rank=rank, **given)

    decoders: dict[str, Decoder] = {}
    delivered = []
    in_stored_order = sorted(
        found.rows, key=lambda row: (row.source_id, row.row_id)
    )  # Each shard is read once.
    for source_id, rows in itertools.groupby(in_stored_order, lambda row: row.source_id):
        dataset = Dataset(found.folders[source_id])
        build = dataset.manifest.source.index.checksum + dataset.manifest.tokenizer.fingerprint
        if build not in decoders:
            decoders[build] = Decoder(dataset)
        for each in rows:
            row = decoders[build].row(found.split, each.row_id, dataset)
            delivered.append(Delivered(each.rank, each.place, dataset.location, row))
    delivered.sort(key=lambda row: (row.rank, row.place))
    return Trace(
        step, found.epoch, found.batch_size, run.world_size or 1, found.lanes, found.drop_last, delivered
    )


def _check_enough(folders: list[str], run: Run, step: int) -> None:
    if step < 0:
        raise ConfigError("a negative --step counts back from a state; give --state")
    if not run.batch_size:
        raise ConfigError("give --state, or else --batch-size and the loader's other arguments")
    if run.weights and not len(set(folders)) == len(folders) == len(run.weights):
        raise ConfigError("a weighted mixture takes each DIR once, and a --weight for each, in their order")


def read_state(state_file: str) -> dict[str, Any]:
    try:
        state = json.loads(Path(state_file).read_bytes())
    except (json.JSONDecodeError, UnicodeError):
        state = None
    except IsADirectoryError:
        raise StateError(
            f"{state_file} is a folder; name the state's own file. ShardTrainer's is shardmill_loader.json"
        ) from None
    if not isinstance(state, dict):
        raise StateError(
            f"{state_file} is not a state in JSON; save it with json.dump(loader.state_dict(), file)"
        )
    return state


def _state_for(state_file: str, run: Run) -> dict[str, Any]:
    state = read_state(state_file)
    for name in state.keys() & {"seed", "lanes", "buffer_size", "shuffle", "split"}:
        if getattr(run, name) not in (None, state[name]):
            raise ConfigError(f"the state's {name} is {state[name]}; leave out --{name.replace('_', '-')}")
    if run.weights:
        raise ConfigError("the state has the weights; leave out --weight")
    if not run.world_size:
        raise ConfigError("a state does not say how many ranks took its steps; give --world-size")
    return state
