"""The job on Beam's local engine, in one thread, with its tasks in a pool of processes."""

import collections
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NoReturn

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.shared import Shared
from apache_beam.utils.windowed_value import WindowedValue

from shardmill.pipelines.beam_stages import Executor, Job, LaunchedBuild, result_type
from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.launch.prepare import OpenCorpus
from shardmill.pipelines.runners.head_start import HeadStart
from shardmill.pipelines.runners.options import parse_beam_options
from shardmill.pipelines.stage import Result, Task, Work
from shardmill.pipelines.stages.tokenize.waves import Wave
from shardmill.schemas.errors import ConfigError


def check_options(flags: list[str]) -> None:
    given = parse_beam_options(flags)
    if given.get("dry_run"):
        raise ConfigError("Beam's --dry_run is for Dataflow; for the plan, put --dry-run before `--`")
    if given.keys() & {"direct_running_mode", "direct_num_workers"}:
        raise ConfigError(
            "shardmill sets the DirectRunner's mode and its workers; use --runner and --workers"
        )


def make_pipeline(
    context: BuildContext, corpus: OpenCorpus, first_wave: Wave, pool: HeadStart, flags: list[str]
) -> beam.Pipeline:
    executor = InPool()
    executor.pool.acquire(lambda: pool)
    # The DirectRunner's Python engine, by name: plain `DirectRunner` would try to download Prism.
    pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions(flags, pipeline_type_check=False))
    pipeline | LaunchedBuild(Job(context, executor), corpus, wave=first_wave)
    return pipeline


def original_error(error: BaseException) -> BaseException:
    """Beam raises a copy, with its step's name added to the message."""
    while "[while running '" in str(error) and error.__context__:
        error = error.__context__
    return error


@dataclass(frozen=True)
class InPool(Executor):
    pool: Shared = field(default_factory=Shared)
    """Beam pickles a transform, and this is its way to an object of the same process."""

    def run(self, context: BuildContext, work: Work[Task, Result]) -> beam.PTransform:
        return "Run" >> beam.ParDo(_Submit(self.pool, work)).with_output_types(result_type(work))


class _Submit(beam.DoFn):
    """Queues all of a stage's tasks, so that a process takes the next one as soon as it is free.

    Beam's own threads would deal the tasks out in advance, and each costs set-up time under the one GIL.
    """

    def __init__(self, pool: Shared, work: Work[Any, Any]) -> None:
        self._pool, self._work = pool, work

    def start_bundle(self) -> None:
        self._futures: collections.deque[Future[Any]] = collections.deque()

    def process(self, task: Any) -> None:
        self._futures.append(self._pool.acquire(_no_pool).submit(self._work, task))

    def finish_bundle(self) -> Iterator[WindowedValue]:
        while self._futures:
            yield GlobalWindows.windowed_value(self._futures.popleft().result())


def _no_pool() -> NoReturn:
    raise AssertionError("the local job's graph has left the launcher's process")
