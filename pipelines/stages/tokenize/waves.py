"""Which tasks are tokenized together. Without a limit, one *wave* has them all.

Under a limit the first wave keeps every core busy, and each later one has as many tasks as still seem to be
needed. A Beam graph cannot loop, so it has `MAX_WAVES`, of which the last few are usually empty.
"""

import copy
import itertools
import math
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.corpus import Corpus
from shardmill.pipelines.sources.base import ReadTask
from shardmill.pipelines.stages.tokenize.encode import Tokenized, TokenizeTask
from shardmill.pipelines.stages.tokenize.prefix import Prefix, describe_corpus
from shardmill.schemas.errors import BuildError

MAX_WAVES = 8
# The first tasks may be unlike the rest, so a wave reads at most this many times what was read before.
_MAX_GROWTH = 32
_MOST_TASKS = 2**20
# Few corpora need more bytes than these, so the first wave starts no task that would surely be wasted.
_MOST_BYTES_PER_TOKEN, _MOST_BYTES_PER_DOCUMENT = 16, 2**16


@dataclass(frozen=True)
class Wave:
    tasks: list[TokenizeTask]
    """None are left once the corpus or a limit has ended."""
    prefix: Prefix
    """What the earlier waves gave."""
    later: bytes = b""
    """The pickled iterator of the tasks that follow."""
    cores: int = 1
    number: int = 1
    read: int = 0
    """The source's bytes in this wave and those before it, and one for each task."""
    guesses: int = 0
    """How many of those waves were meant to be the last."""


def count_waves(context: BuildContext) -> int:
    return MAX_WAVES if context.settings.max_samples or context.settings.max_tokens else 1


def first_wave(context: BuildContext, tasks: Iterator[ReadTask], cores: int) -> Wave:
    prefix = Prefix(context)
    if count_waves(context) == 1:
        return Wave(list(itertools.starmap(TokenizeTask.of, enumerate(tasks))), prefix)
    budget = prefix.budget
    most_bytes = min(budget.tokens * _MOST_BYTES_PER_TOKEN, budget.documents * _MOST_BYTES_PER_DOCUMENT)
    return _filled(Wave([], prefix, cores=cores), tasks, 0, most_bytes, range(1, cores))


def list_tasks(context: BuildContext, wave: Wave) -> list[TokenizeTask]:
    if wave.number == 1:  # Only now, so that a job that is refused or never starts ends no other.
        context.workspace.take_over()
    # The largest go first, so that none of them is left to run alone at the end.
    return sorted(wave.tasks, key=lambda task: -task.size)


def next_wave(context: BuildContext, wave: Wave, results: Iterable[Tokenized]) -> Wave:
    if not wave.tasks:
        return replace(wave, number=wave.number + 1)
    # Pickled, they take a quarter of the memory.
    done = sorted((result.number, pickle.dumps(result)) for result in results)
    if [number for number, _ in done] != [task.number for task in wave.tasks]:
        raise AssertionError("the runner lost or repeated a task's result")  # No later check would notice.
    prefix = copy.deepcopy(wave.prefix)  # Beam may give the same element to a second attempt.
    done.reverse()
    while done:  # Each makes room for the next.
        prefix.extend(pickle.loads(done.pop()[1]))
    following = replace(wave, tasks=[], prefix=prefix, later=b"", number=wave.number + 1)
    if prefix.is_complete or not wave.later:
        return following
    if wave.number == MAX_WAVES:
        raise BuildError(
            f"over {_MOST_TASKS:,} stretches of the source did not reach the limit; check the source"
        )

    pairs = ((prefix.budget.documents, prefix.documents), (prefix.budget.tokens, prefix.tokens))
    growth = min(rest / got if got else math.inf for rest, got in pairs)
    # After each guess that fell short, a wave takes more than seems to be needed.
    wanted = wave.read * min(_MAX_GROWTH, growth * 2**wave.guesses)
    fewest = wave.cores * 8 ** (wave.guesses - 1) if wave.guesses else 1
    if following.number == MAX_WAVES:
        fewest = _MOST_TASKS
    following = replace(following, guesses=wave.guesses + (growth <= _MAX_GROWTH))
    first = wave.tasks[-1].number + 1
    return _filled(following, pickle.loads(wave.later), first, wanted, range(fewest, _MOST_TASKS))


def end_waves(context: BuildContext, last: Wave) -> Corpus:
    return describe_corpus(context, last.prefix)


def _filled(wave: Wave, tasks: Iterator[ReadTask], first: int, wanted_bytes: float, counts: range) -> Wave:
    """With tasks for `wanted_bytes`, but from `counts.start` to `counts.stop` of them."""
    taken: list[TokenizeTask] = []
    read = 0
    for number, pieces in enumerate(tasks, first):
        taken.append(TokenizeTask.of(number, pieces, wave.prefix.budget))
        read += 1 + taken[-1].size
        if len(taken) >= counts.stop or (len(taken) >= counts.start and read >= wanted_bytes):
            return replace(wave, tasks=taken, later=pickle.dumps(tasks), read=wave.read + read)
    return replace(wave, tasks=taken)
