"""Turn the job's stages into a Beam graph.

Beam carries small descriptions and counts. Tokens travel through storage, because the local runner keeps a
`GroupByKey` in memory.
"""

import functools
import os
import pickle
import typing
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsIter, AsSingleton, PBegin, PCollection
from apache_beam.utils.secret import GcpSecret

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.job import stages_for
from shardmill.pipelines.launch.prepare import OpenCorpus
from shardmill.pipelines.runtime import events
from shardmill.pipelines.runtime.code_version import code_fingerprint, require_same_code
from shardmill.pipelines.runtime.pool import ONE_THREAD
from shardmill.pipelines.stage import Action, Result, Round, Task, Total, Work, run_task
from shardmill.pipelines.stages.tokenize.waves import Wave, first_wave
from shardmill.pipelines.storage.staged import StagedInput

# A job request to Dataflow is limited to 10 MB, and a list of files is not.
_MOST_EMBEDDED_BYTES = 2**18
# With this many merge rounds, one worker would add up thousands of counts of every bucket.
_HUGE_ROUNDS, _HUGE_FANOUT = 2, 64
_THIS_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class Executor:
    """Runs each task in place, on whichever of the runner's workers gets it."""

    hub_token_secret: str | None = None
    code: str = field(default_factory=code_fingerprint)
    launcher: str = _THIS_PROCESS

    def run(self, context: BuildContext, work: Work[Task, Result]) -> beam.PTransform:
        """From tasks to their results."""

        def run_here(task: Task) -> Result:
            self.prepare_process()
            with events.watching(_count):
                return run_task(work, context, task)

        # Unshuffled, Dataflow would fuse the tasks to the step that lists them, and run them all there.
        return "Spread" >> beam.Reshuffle() | "Run" >> beam.Map(run_here).with_output_types(result_type(work))

    def prepare_process(self) -> None:
        require_same_code(self.code)
        if self.launcher != _THIS_PROCESS:  # The user's own process is left as it is.
            os.environ.update(ONE_THREAD)
        if self.hub_token_secret and self.hub_token_secret not in _fetched_secrets:
            os.environ["HF_TOKEN"] = GcpSecret(self.hub_token_secret).get_str().strip()
            _fetched_secrets.add(self.hub_token_secret)


_fetched_secrets: set[str] = set()


def result_type(function: Callable[..., Any]) -> Any:
    return typing.get_type_hints(function)["return"]


def _count(event: events.Event) -> None:
    counts = {}
    if isinstance(event, events.Read):
        counts = {"source_bytes": event.size, "documents": event.documents, "tokens": event.tokens}
        counts["reused_documents"] = event.documents if event.is_reused else 0
    elif isinstance(event, events.Wrote):
        counts = {"rows": event.rows}
    for name, count in counts.items():
        Metrics.counter("shardmill", name).inc(count)


@dataclass(frozen=True)
class Job:
    """It makes transforms of the stages' functions, whose first argument is the context."""

    context: BuildContext
    executor: Executor
    cores: int = 1
    is_stored: bool = False
    """Whether a service keeps the graph, so that it must be small and hold no secret."""

    def run_stages(self, first_wave: PCollection) -> PCollection:
        """To the manifest. Without a wave there is none."""
        state = first_wave
        for stage in stages_for(self.context):
            state = state | stage.name >> _Actions(self, stage.actions)
        return state

    def apply(self, action: Action, state: PCollection) -> PCollection:
        if not isinstance(action, Round):
            return state | self.once(action)
        name = action.work.__name__
        if not action.repeats:
            return state | name >> _Round(self, action)
        for number in range(action.repeats(self.context)):  # One that is not needed has no tasks.
            state = state | f"{name} {number + 1}" >> _Round(self, action)
        return state

    def once(self, function: Callable[..., Any], *side_inputs: Any) -> beam.PTransform:
        step = beam.Map(self._bound(function), *side_inputs).with_output_types(result_type(function))
        return function.__name__ >> step

    def each(self, function: Callable[[BuildContext, Any], Iterable[Any]]) -> beam.PTransform:
        (element_type,) = typing.get_args(result_type(function))
        return function.__name__ >> beam.FlatMap(self._bound(function)).with_output_types(element_type)

    def _bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(element: Any, *side_inputs: Any) -> Any:
            self.executor.prepare_process()
            return function(self.context, element, *side_inputs)

        return call


class _Actions(beam.PTransform):
    def __init__(self, job: Job, actions: Sequence[Action]) -> None:
        super().__init__()
        self._job, self._actions = job, actions

    def expand(self, state: PCollection) -> PCollection:
        for action in self._actions:
            state = self._job.apply(action, state)
        return state


class _Round(beam.PTransform):
    def __init__(self, job: Job, action: Round) -> None:
        super().__init__()
        self._job, self._round = job, action

    def expand(self, state: PCollection) -> PCollection:
        job, action = self._job, self._round
        results = state | job.each(action.list_tasks) | job.executor.run(job.context, action.work)
        if not action.total:
            return state | job.once(action.join, AsIter(results))
        fanout = _HUGE_FANOUT if job.context.most_merge_rounds >= _HUGE_ROUNDS else None
        add_up = beam.CombineGlobally(Sum(action.total)).without_defaults().with_fanout(fanout)
        total = results | "Add up" >> add_up.with_output_types(action.total)
        return state | job.once(action.join, AsSingleton(total, action.total()))


class Sum(beam.CombineFn):
    def __init__(self, total_type: type[Total]) -> None:
        self._total_type = total_type

    def create_accumulator(self) -> Total:
        return self._total_type()

    def add_input(self, total: Total, result: Total) -> Total:
        total.add(result)
        return total

    def merge_accumulators(self, totals: Iterable[Total]) -> Total:
        return functools.reduce(self.add_input, totals, self._total_type())

    def extract_output(self, total: Total) -> Total:
        return total


class LaunchedBuild(beam.PTransform):
    """The job of `build_shards`, which has prepared it, and reads the manifest itself."""

    def __init__(
        self, job: Job, corpus: OpenCorpus, is_dry_run: bool = False, wave: Wave | None = None
    ) -> None:
        super().__init__("BuildShards")
        self._job, self._start = job, load_first_wave(job, corpus, is_dry_run, wave)

    def expand(self, begin: PBegin) -> PCollection:
        return self._job.run_stages(begin | "Start" >> self._start)


def load_first_wave(
    job: Job, corpus: OpenCorpus, is_dry_run: bool = False, wave: Wave | None = None
) -> beam.PTransform:
    """A transform that gives it. A long list of tasks goes through storage, unless it may hold a secret."""
    context = job.context
    data: bytes | StagedInput
    data = pickled = pickle.dumps(wave or first_wave(context, corpus.listing.tasks, job.cores))
    if job.is_stored:
        corpus.require_no_signed_url()
    if len(pickled) > _MOST_EMBEDDED_BYTES and (job.is_stored or not corpus.may_hold_secrets):
        data = StagedInput.of(f"{context.workspace.scratch}/first-wave", [pickled])
        if not is_dry_run:
            context.workspace.storage.write(data.location, [pickled])
    load = beam.Map(lambda _: pickle.loads(data if isinstance(data, bytes) else data.read()))
    return beam.Impulse() | "Load the tasks" >> load.with_output_types(Wave)
