"""The whole job as one Beam graph, for a service that runs it without the launcher."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsIter

from shardmill.pipelines.runners.on_worker import RunTask
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.stage import Stage
from shardmill.pipelines.storage.base import storage_for
from shardmill.schemas.errors import BuildError


class Parcel(NamedTuple):
    """A state that waits in storage. A job request is limited to 10 MB, and a list of files is not."""

    location: str
    sha256: str

    @classmethod
    def of(cls, location: str, data: bytes) -> "Parcel":
        return cls(location, hashlib.sha256(data).hexdigest())


def connect(
    pipeline: beam.Pipeline,
    context: BuildContext,
    stages: Sequence[Stage],
    start: Parcel,
    end: str,
    hub_token_secret: str | None,
) -> None:
    """Pass `start` through the stages.

    What comes out, unless it is None, is pickled to the location `end`.
    """
    state = pipeline | "Start" >> beam.Create([start]) | "Fetch the input" >> beam.Map(_fetch)
    for stage in stages:
        results = (
            state
            | f"{stage.name}: split" >> beam.FlatMap(_split, stage, context)  # (number, task)
            # Or Dataflow would fuse the tasks to the one step that lists them, and run them all there.
            | f"{stage.name}: spread" >> beam.Reshuffle()
            | stage.name >> beam.ParDo(RunTask(stage, context, hub_token_secret))  # (number, result)
        )
        state = state | f"{stage.name}: join" >> beam.Map(_join, stage, context, AsIter(results))
    state | "Store the output" >> beam.Map(_store, end)


def _fetch(parcel: Parcel) -> Any:
    data = storage_for(parcel.location).read(parcel.location)
    if Parcel.of(parcel.location, data) != parcel:
        raise BuildError(f"{parcel.location} is not what the launcher wrote; run the command again")
    return pickle.loads(data)


def _split(state: Any, stage: Stage, context: BuildContext) -> Iterator[tuple[int, Any]]:
    return enumerate(stage.split(context, state))


def _join(state: Any, stage: Stage, context: BuildContext, results: Iterable[tuple[int, Any]]) -> Any:
    return stage.join(context, state, (result for _, result in results))


def _store(state: Any, location: str) -> None:
    if state is not None:
        storage_for(location).write(location, [pickle.dumps(state)])
