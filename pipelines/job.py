"""The Beam job. It carries small descriptions and counts; tokens travel through storage."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pvalue import AsList, AsSingleton
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import GlobalWindows

from shardmill.pipelines.pool import Pool
from shardmill.pipelines.sources.base import Task
from shardmill.pipelines.stages.commit import Outcome, describe_dataset
from shardmill.pipelines.stages.corpus import number_parts
from shardmill.pipelines.stages.count import add_tallies, count, count_tasks
from shardmill.pipelines.stages.plan import make_plan
from shardmill.pipelines.stages.recipe import Recipe
from shardmill.pipelines.stages.tokenize import tokenize
from shardmill.pipelines.stages.write import write
from shardmill.schemas.errors import ConfigError


def add_stages(
    pipeline: beam.Pipeline, recipe: Recipe, tasks: list[Task], pool: Pool, publish: Callable[[Outcome], None]
) -> None:
    def heavy(function: Callable[..., Any], *side_inputs: Any) -> beam.PTransform:
        return beam.ParDo(_InPool(pool, function, recipe), *side_inputs)

    def light(function: Callable[..., Any], *side_inputs: Any) -> beam.PTransform:
        return beam.Map(lambda *args: pool.run_here(function, recipe, *args), *side_inputs)

    # The largest tasks go first, so that none of them is left to run alone at the end.
    numbered = sorted(enumerate(tasks), key=lambda pair: -sum(piece.size for piece in pair[1]))

    tokenized = (
        pipeline
        | "List tasks" >> beam.Create(numbered, reshuffle=False)  # (number, Task)
        | "Tokenize" >> heavy(tokenize)  # Tokenized
    )
    corpus = (
        tokenized
        | "Gather tasks" >> beam.combiners.ToList()  # list[Tokenized]
        | "Number" >> light(number_parts)  # Corpus
    )
    plan = (
        corpus
        | "List parts" >> beam.FlatMap(lambda corpus: count_tasks(corpus))  # range
        | "Count" >> heavy(count, AsSingleton(corpus))  # Tally
        | "Add up" >> beam.CombineGlobally(lambda tallies: add_tallies(tallies))  # Tally
        | "Plan" >> light(make_plan, AsList(tokenized))  # Plan
    )
    written = (
        plan
        | "List writers" >> beam.FlatMap(lambda plan: plan.tasks)  # WriteTask
        | "Write" >> heavy(write, AsSingleton(corpus))  # Written
    )
    (
        plan
        | "Describe" >> light(describe_dataset, AsList(tokenized), AsList(written))  # Outcome
        | "Commit" >> light(lambda _, outcome: publish(outcome))
    )


class _InPool(beam.DoFn):  # type: ignore[misc]
    """Queues a whole bundle, so that a process takes the next task as soon as it is free.

    Beam's own threads would deal the tasks out in advance, and each costs set-up time under the one GIL.
    """

    def __init__(self, pool: Pool, function: Callable[..., Any], recipe: Recipe) -> None:
        self._pool, self._function, self._recipe = pool, function, recipe

    def start_bundle(self) -> None:
        self._futures: list[Future[Any]] = []

    def process(self, element: Any, *side_inputs: Any) -> None:
        self._futures.append(self._pool.submit(self._function, self._recipe, element, *side_inputs))

    def finish_bundle(self) -> Iterator[Any]:
        for future in self._futures:
            yield GlobalWindows.windowed_value(future.result())


def local_pipeline(flags: list[str]) -> beam.Pipeline:
    """A pipeline on the DirectRunner's Python engine. Plain `DirectRunner` would try to download Prism."""
    try:
        known = PipelineOptions(flags).get_all_options()
        unknown = PipelineOptions(flags).get_all_options(retain_unknown_options=True).keys() - known.keys()
    except (SystemExit, Exception) as error:  # argparse has printed its own complaint before it exits.
        raise ConfigError(f"Beam does not take the options {' '.join(flags)}") from error
    if unknown:
        raise ConfigError(f"Beam has no option --{min(unknown)}; only Beam's options may follow `--`")
    if known["direct_running_mode"] != "in_memory" or known["direct_num_workers"] != 1 or known["runner"]:
        raise ConfigError(
            "shardmill sets Beam's runner, its mode and its workers; use --runner and --workers"
        )
    return beam.Pipeline(FnApiRunner(), PipelineOptions(flags, pipeline_type_check=False))
