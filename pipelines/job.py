"""The Beam job. It carries small descriptions and counts; tokens travel through storage."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton

from shardmill.pipelines.runner import LocalRunner
from shardmill.pipelines.sources.base import Task
from shardmill.pipelines.stages.budget import Budget
from shardmill.pipelines.stages.commit import Publish, describe_dataset
from shardmill.pipelines.stages.corpus import number_parts
from shardmill.pipelines.stages.count import add_tallies, count, count_tasks
from shardmill.pipelines.stages.hold_out import find_candidates, hold_out, merge_candidates
from shardmill.pipelines.stages.plan import make_plan
from shardmill.pipelines.stages.prefix import tokenize_in_waves
from shardmill.pipelines.stages.tokenize import Tokenized, tokenize
from shardmill.pipelines.stages.write import write


def run_job(runner: LocalRunner, tasks: Iterator[Task], publish: Publish) -> None:
    heavy, light, settings = runner.heavy, runner.light, runner.recipe.settings
    pipeline = runner.pipeline()
    if settings.max_samples or settings.max_tokens:
        done = tokenize_in_waves(runner.recipe, tasks, lambda wave, budget: _run_wave(runner, wave, budget))
        tokenized = pipeline | "List results" >> beam.Create(done, reshuffle=False)  # Tokenized
    else:
        tokenized = _tokenize(pipeline, runner, list(enumerate(tasks)))  # Tokenized

    corpus = (
        tokenized
        | "Gather tasks" >> beam.combiners.ToList()  # list[Tokenized]
        | "Number" >> light(number_parts)  # Corpus
    )
    parts = corpus | "List parts" >> beam.FlatMap(lambda corpus: count_tasks(corpus))  # range
    if size := settings.val_size:
        corpus = (
            parts
            | "Find candidates" >> heavy(find_candidates, AsSingleton(corpus))  # Candidates
            | "Choose" >> beam.CombineGlobally(lambda groups: merge_candidates(size, groups))  # Candidates
            | "Hold out" >> light(hold_out, AsSingleton(corpus))  # Corpus
        )
    plan = (
        parts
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
        | "Describe" >> light(describe_dataset, AsSingleton(corpus), AsList(tokenized), AsList(written))
        | "Commit" >> light(lambda _, outcome: publish(outcome))
    )
    runner.run(pipeline)


def _tokenize(
    pipeline: beam.Pipeline, runner: LocalRunner, tasks: list[tuple[int, Task]], budget: Budget | None = None
) -> Any:
    # The largest tasks go first, so that none of them is left to run alone at the end.
    tasks = sorted(tasks, key=lambda pair: -sum(piece.size for piece in pair[1]))
    return (
        pipeline
        | "List tasks" >> beam.Create(tasks, reshuffle=False)  # (number, Task)
        | "Tokenize" >> runner.heavy(tokenize, budget)  # Tokenized
    )


def _run_wave(runner: LocalRunner, tasks: list[tuple[int, Task]], budget: Budget) -> list[Tokenized]:
    pipeline = runner.pipeline()
    results: list[Tokenized] = runner.collect(_tokenize(pipeline, runner, tasks, budget))
    return results
