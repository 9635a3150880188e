"""The job, stage by stage. Beam carries small descriptions and counts; tokens travel through storage."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from shardmill.pipelines.sources.base import Listing
from shardmill.pipelines.stages import parts
from shardmill.pipelines.stages.buckets import count_rows, list_buckets, resize_buckets
from shardmill.pipelines.stages.commit import commit
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Corpus, number_parts
from shardmill.pipelines.stages.count import count, list_counts
from shardmill.pipelines.stages.hold_out import find_candidates, hold_out, list_searches
from shardmill.pipelines.stages.merge import (
    MAX_ROUNDS,
    count_rounds,
    fan_in,
    list_merges,
    merge,
    replace_parts,
)
from shardmill.pipelines.stages.plan import make_plan
from shardmill.pipelines.stages.prefix import tokenize_in_waves
from shardmill.pipelines.stages.stage import Stage
from shardmill.pipelines.stages.tokenize import Tokenized, TokenizeTask, tokenize
from shardmill.pipelines.stages.write import list_writers, write

# Text compresses about fourfold, and the byte tokenizer stores two bytes for each of its own.
_MOST_PART_BYTES_PER_SOURCE_BYTE = 8


class Runner(Protocol):
    def run(self, context: BuildContext, stages: Sequence[Stage], state: Any) -> Any:
        """Pass `state` through the stages, and return what comes out."""


def run_job(runner: Runner, context: BuildContext, listing: Listing) -> None:
    if context.settings.max_samples or context.settings.max_tokens:
        wave = [Stage("Tokenize", _begin, tokenize, _as_list)]
        done = tokenize_in_waves(context, listing.tasks, lambda tasks: runner.run(context, wave, tasks))
        corpus = number_parts(context, done)
        runner.run(context, _stages(context, len(corpus.parts))[1:], corpus)
    else:
        tasks = [TokenizeTask.of(*numbered) for numbered in enumerate(listing.tasks)]
        runner.run(context, _stages(context, _most_parts(listing, len(tasks))), tasks)


def _stages(context: BuildContext, most_parts: int | None) -> list[Stage]:
    # A Beam graph cannot loop, so it has each round that might be needed. One that is not has no tasks.
    rounds = MAX_ROUNDS if most_parts is None else count_rounds(most_parts, fan_in(context))
    holds_out = [Stage("Hold out", list_searches, find_candidates, hold_out)]
    packs = [Stage("Pack", list_buckets, count_rows, resize_buckets)]
    return [
        Stage("Tokenize", _begin, tokenize, _number),  # list[TokenizeTask] -> Corpus
        *(holds_out if context.settings.val_size else []),  # Corpus -> Corpus
        Stage("Count", list_counts, count, make_plan),  # Corpus -> Plan
        *(Stage(f"Merge {n + 1}", list_merges, merge, replace_parts) for n in range(rounds)),  # Plan -> Plan
        *(packs if context.settings.packing != "concat" else []),  # Plan -> Plan
        Stage("Write", list_writers, write, commit, ends_job=True),  # Plan -> the dataset
    ]


def _most_parts(listing: Listing, tasks: int) -> int | None:
    if listing.size is None:
        return None
    return tasks + listing.size * _MOST_PART_BYTES_PER_SOURCE_BYTE // parts.PART_BYTES


def _begin(context: BuildContext, tasks: list[TokenizeTask]) -> list[TokenizeTask]:
    # Only now, so that a job that is refused or never starts ends no other.
    context.workspace.take_over()
    # The largest go first, so that none of them is left to run alone at the end.
    return sorted(tasks, key=lambda task: -task.size)


def _number(context: BuildContext, tasks: list[TokenizeTask], results: Iterable[Tokenized]) -> Corpus:
    return number_parts(context, _as_list(context, tasks, results))


def _as_list(
    context: BuildContext, tasks: list[TokenizeTask], results: Iterable[Tokenized]
) -> list[Tokenized]:
    """In the corpus's order. Every later count starts from these, so no other check would miss one."""
    done = sorted(results, key=lambda result: result.number)
    if [result.number for result in done] != [task.number for task in tasks]:
        raise AssertionError("the runner lost or repeated a task's result")
    return done
