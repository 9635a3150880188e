"""Run the job on this machine: Beam in one thread, and its tasks in a pool of processes."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pvalue import AsIter
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardmill.pipelines.runners.options import parse_beam_options
from shardmill.pipelines.runtime.pool import Pool
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.stage import Stage
from shardmill.schemas.errors import ConfigError


class LocalRunner:
    def __init__(self, pool: Pool, flags: list[str]) -> None:
        if parse_beam_options(flags).get("dry_run"):
            raise ConfigError("Beam's --dry_run is for Dataflow; for the plan, put --dry-run before `--`")
        self._pool, self._flags = pool, flags

    def run(self, context: BuildContext, stages: Sequence[Stage], state: Any) -> Any:
        """Beam runs in another thread, so that Ctrl-C reaches this one. Closing the pool then ends it."""
        job = _Job(self._pool, context, state)
        with ThreadPool(1) as thread:
            try:
                thread.apply(lambda: self._pipeline(job, stages).run().wait_until_finish())
            except Exception as error:
                raise (self._pool.failure or error) from None
        return job.state

    def _pipeline(self, job: "_Job", stages: Sequence[Stage]) -> beam.Pipeline:
        # The DirectRunner's Python engine, by name: plain `DirectRunner` would try to download Prism.
        pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions(self._flags, pipeline_type_check=False))
        # `Create` would write the start into the graph, which is slow for a long list of files.
        state = pipeline | beam.Impulse() | "Start" >> beam.Map(lambda _: job.state)
        for stage in stages:
            results = state | stage.name >> beam.ParDo(_InPool(job, stage))
            state = state | f"{stage.name}: join" >> beam.ParDo(_Join(job, stage), AsIter(results))
        return pipeline


class _Job:
    """One pipeline's way to the pool. It holds the latest state, since Beam itself hands nothing back.

    Beam pickles what a transform refers to, so within this process a pickled job stands for itself.
    """

    def __init__(self, pool: Pool, context: BuildContext, state: Any) -> None:
        self.pool, self.context, self.state = pool, context, state
        _jobs[id(self)] = self

    def __reduce__(self) -> tuple[Callable[[int], "_Job"], tuple[int]]:
        return _find_job, (id(self),)


_jobs: weakref.WeakValueDictionary[int, _Job] = weakref.WeakValueDictionary()


def _find_job(number: int) -> _Job:
    return _jobs[number]


class _Step(beam.DoFn):  # type: ignore[misc]
    def __init__(self, job: _Job, stage: Stage) -> None:
        self._job, self._stage = job, stage


class _InPool(_Step):
    """Queues all of a stage's tasks, so that a process takes the next one as soon as it is free.

    Beam's own threads would deal the tasks out in advance, and each costs set-up time under the one GIL.
    """

    def process(self, state: Any) -> Iterator[Any]:
        pool, context = self._job.pool, self._job.context
        tasks = pool.run_here(lambda: list(self._stage.split(context, state)))
        futures = [pool.submit(self._stage.run_task, context, task) for task in tasks]
        for future in futures:
            yield future.result()


class _Join(_Step):
    def process(self, state: Any, results: Iterable[Any]) -> Iterator[Any]:
        job = self._job
        job.state = job.pool.run_here(self._stage.join, job.context, state, results)
        yield job.state
