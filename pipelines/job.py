"""The Beam job. It carries small descriptions and counts; tokens travel through storage."""

from collections.abc import Callable
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.pvalue import AsList, AsSingleton
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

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

# Beam deals elements to its threads in advance and never rebalances. With more threads than
# processes, a thread that drew a long task leaves no process idle.
_THREADS_PER_WORKER = 3


def add_stages(
    pipeline: beam.Pipeline, recipe: Recipe, tasks: list[Task], pool: Pool, publish: Callable[[Outcome], None]
) -> None:
    heavy, light = pool.run, pool.run_here
    # The largest tasks go first, so that none of them is left to run alone at the end.
    numbered = sorted(enumerate(tasks), key=lambda pair: -sum(piece.size for piece in pair[1]))

    def commit(*args: Any) -> None:
        publish(describe_dataset(recipe, *args))

    tokenized = (
        pipeline
        | "List tasks" >> beam.Create(numbered)  # (number, Task); Create spreads them itself.
        | "Tokenize" >> beam.MapTuple(lambda number, task: heavy(tokenize, recipe, number, task))  # Tokenized
    )
    corpus = (
        tokenized
        | "Gather tasks" >> beam.combiners.ToList()
        | "Number" >> beam.Map(lambda tasks: light(number_parts, recipe, tasks))  # Corpus
    )
    plan = (
        corpus
        | "List parts" >> beam.FlatMap(lambda corpus: count_tasks(corpus))  # range
        | "Spread parts" >> beam.Reshuffle()
        | "Count" >> beam.Map(lambda parts, corpus: heavy(count, corpus, parts), AsSingleton(corpus))  # Tally
        | "Add up" >> beam.CombineGlobally(lambda tallies: add_tallies(tallies))
        | "Plan" >> beam.Map(lambda *args: light(make_plan, recipe, *args), AsList(tokenized))  # Plan
    )
    written = (
        plan
        | "List writers" >> beam.FlatMap(lambda plan: plan.tasks)  # WriteTask
        | "Spread writers" >> beam.Reshuffle()
        | "Write" >> beam.Map(lambda task, corpus: heavy(write, recipe, corpus, task), AsSingleton(corpus))
    )  # Written
    plan | "Commit" >> beam.Map(lambda *args: light(commit, *args), AsList(tokenized), AsList(written))


def local_pipeline(flags: list[str], workers: int) -> beam.Pipeline:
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
    options = PipelineOptions(flags, direct_num_workers=workers * _THREADS_PER_WORKER)
    return beam.Pipeline(FnApiRunner(), options)
