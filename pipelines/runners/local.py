"""Run the job on this machine: Beam in one thread, and its tasks in a pool of processes."""

from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pvalue import AsIter
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardmill.pipelines.pool import Pool
from shardmill.pipelines.runners.options import parse_beam_options
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.stage import Stage
from shardmill.schemas.errors import ConfigError


class LocalRunner:
    def __init__(self, pool: Pool, flags: list[str]) -> None:
        if parse_beam_options(flags).get("dry_run"):
            raise ConfigError("Beam's --dry_run is for Dataflow; for the plan, put --dry-run before `--`")
        self._pool, self._flags = pool, flags

    def run(self, recipe: Recipe, stages: Sequence[Stage], state: Any) -> Any:
        """Beam runs in another thread, so that Ctrl-C reaches this one. Closing the pool then ends it."""
        with ThreadPool(1) as thread:
            try:
                thread.apply(lambda: self._pipeline(recipe, stages, state).run().wait_until_finish())
            except Exception as error:
                raise (self._pool.failure or error) from None
        return self._pool.last_result

    def _pipeline(self, recipe: Recipe, stages: Sequence[Stage], start: Any) -> beam.Pipeline:
        # The DirectRunner's Python engine, by name: plain `DirectRunner` would try to download Prism.
        pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions(self._flags, pipeline_type_check=False))
        # `Create` would write the start into the graph, which is slow for a long list of files.
        pool = self._pool
        pool.start = start
        state = pipeline | beam.Impulse() | "Start" >> beam.Map(lambda _: pool.start)
        for stage in stages:
            results = state | stage.name >> beam.ParDo(_InPool(self._pool, stage, recipe))
            state = state | f"{stage.name}: join" >> beam.ParDo(
                _Join(self._pool, stage, recipe), AsIter(results)
            )
        return pipeline


class _Step(beam.DoFn):  # type: ignore[misc]
    def __init__(self, pool: Pool, stage: Stage, recipe: Recipe) -> None:
        self._pool, self._stage, self._recipe = pool, stage, recipe


class _InPool(_Step):
    """Queues all of a stage's tasks, so that a process takes the next one as soon as it is free.

    Beam's own threads would deal the tasks out in advance, and each costs set-up time under the one GIL.
    """

    def process(self, state: Any) -> Iterator[Any]:
        tasks = self._pool.run_here(lambda: list(self._stage.split(self._recipe, state)))
        futures = [self._pool.submit(self._stage.run_task, self._recipe, task) for task in tasks]
        for future in futures:
            yield future.result()


class _Join(_Step):
    def process(self, state: Any, results: Iterable[Any]) -> Iterator[Any]:
        yield self._pool.run_here(self._stage.join, self._recipe, state, results)
