"""Run the job on a dask.distributed cluster.

Beam's DaskRunner ignores `Reshuffle`, and computes a side input anew for each task that reads it. So each
stage is a pipeline of its own, and the launcher splits and joins between them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
import distributed
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dask.dask_runner import DaskRunner
from apache_beam.runners.dask.transform_evaluator import defenestrate

from shardmill.pipelines.runners.on_worker import RunTask
from shardmill.pipelines.runners.options import parse_beam_options
from shardmill.pipelines.runtime import events
from shardmill.pipelines.sources.base import TextSource
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.stage import Stage
from shardmill.schemas.errors import BuildError, ConfigError, ShardmillError
from shardmill.schemas.quantities import plural

_WATCH_SECONDS = 30
# The scheduler slows down past this many partitions.
_MAX_PARTITIONS = 50_000


class OnDask:
    submits = True

    def __init__(self, flags: list[str]) -> None:
        given = parse_beam_options(flags)
        if not given.keys() & {"address", "scheduler_file"}:
            raise ConfigError(
                "the DaskRunner needs a cluster; start one with `dask scheduler` and `dask worker`, and add "
                "`-- --dask_client_address=tcp://HOST:8786`"
            )
        self._flags, self._sets_partitions = flags, bool(given.keys() & {"npartitions", "partition_size"})

    def check_source(self, source: TextSource) -> None:
        """Any will do, since workers may share the launcher's disks."""

    def run(self, context: BuildContext, stages: Sequence[Stage], state: Any) -> Any:
        for stage in stages:
            tasks = list(enumerate(stage.split(context, state)))
            state = stage.join(context, state, self._run_tasks(context, stage, tasks) if tasks else [])
        return state

    def _run_tasks(self, context: BuildContext, stage: Stage, tasks: list[tuple[int, Any]]) -> list[Any]:
        # Beam's default of 128 tasks a partition would leave a small job to one worker.
        partitions = {} if self._sets_partitions else {"partition_size": -(-len(tasks) // _MAX_PARTITIONS)}
        pipeline = beam.Pipeline(
            DaskRunner(), PipelineOptions(self._flags, pipeline_type_check=False, **partitions)
        )
        pipeline | beam.Create(tasks) | stage.name >> beam.ParDo(RunTask(stage, context))
        with _explained():
            job = pipeline.run()
            with job.client as client:
                events.note(f"{stage.name}: {plural(len(tasks), 'task')} on {client.dashboard_link}")
                _wait(client, job.futures)
                (results,) = client.gather(job.futures)
        # Tasks that share a process also share Beam's list of outputs, so one can come back twice.
        return list(dict(map(defenestrate, results)).values())


def _wait(client: distributed.Client, futures: Sequence[distributed.Future[Any]]) -> None:
    while True:
        if not client.nthreads():
            events.emit(events.Note("the cluster has no worker; the job waits for one", warning=True))
        with contextlib.suppress(TimeoutError):
            distributed.wait(futures, _WATCH_SECONDS)
            return


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ShardmillError:
        raise
    except Exception as error:
        raise BuildError(
            f"the job failed on Dask ({type(error).__name__}: {error}). Check the scheduler and the workers' "
            "logs; the same command goes on from what is finished"
        ) from error
