"""The stages of job.py as plain calls, for a launcher that runs each stage's tasks itself."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from shardmill.pipelines.stages import commit, count, dropped, hold_out, merge, pack, waves, write
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.corpus import Corpus, describe_corpus
from shardmill.pipelines.stages.dedup import drop, rounds, sign
from shardmill.pipelines.stages.task import Result, Task, Total, Work
from shardmill.pipelines.stages.tokenize import tokenize
from shardmill.schemas.manifest import Manifest

SomeTotal = TypeVar("SomeTotal", bound=Total)


class RunTasks(Protocol):
    def __call__(self, stage: str, work: Work[Task, Result], tasks: Iterable[Task]) -> Iterable[Result]:
        """Each task's result, once, in any order."""


def run_in_turn(context: BuildContext, wave: waves.Wave, run: RunTasks) -> Manifest:
    for _ in range(waves.count_waves(context)):
        wave = waves.next_wave(context, wave, run("Tokenize", tokenize, waves.list_tasks(context, wave)))
    corpus = describe_corpus(context, wave)
    del wave
    if context.settings.dedup != "none":
        corpus = _deduplicate(context, corpus, run)
    if dropped.may_drop(context):
        lists = run("List dropped", dropped.write_list, dropped.list_ranges(context, corpus))
        corpus = dropped.add_examples(context, corpus, lists)
    if hold_out.is_wanted(context.settings):
        found = run("Hold out", hold_out.find_candidates, hold_out.list_searches(context, corpus))
        corpus = hold_out.hold_out(context, corpus, _add_up(hold_out.Candidates, found))
    tally = _add_up(count.Tally, run("Count", count.count, count.list_counts(context, corpus)))
    plan = merge.plan_or_resume(context, corpus, tally)
    for number in range(merge.MAX_ROUNDS):
        merged = run(f"Merge {number + 1}", merge.merge, merge.list_merges(context, plan))
        plan = merge.replace_parts(context, plan, merged)
    if context.settings.packing != "concat":
        plan = pack.resize_buckets(context, plan, run("Pack", pack.pack, pack.list_buckets(context, plan)))
    written = _add_up(write.Written, run("Write", write.write, write.list_writers(context, plan)))
    draft = commit.begin_commit(context, plan, written)
    return commit.commit(context, draft, run("Commit", commit.copy_files, commit.list_copies(context, draft)))


def _deduplicate(context: BuildContext, corpus: Corpus, run: RunTasks) -> Corpus:
    matches = rounds.first_matches(
        context, corpus, run("Sign", sign.sign, sign.list_signers(context, corpus))
    )
    while tasks := rounds.list_round(context, matches):
        matches = rounds.end_round(
            context, matches, run(f"Round {matches.round + 1}", rounds.run_round, tasks)
        )
    return drop.use_revised(context, matches, run("Drop", drop.drop, drop.list_drops(context, matches)))


def _add_up(kind: type[SomeTotal], results: Iterable[SomeTotal]) -> SomeTotal:
    total = kind()
    for result in results:
        total.add(result)
    return total
