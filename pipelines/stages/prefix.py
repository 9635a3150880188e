"""The longest start of the corpus that is within the limits, and how to find it with little reading."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from shardmill.pipelines.sources.base import Task
from shardmill.pipelines.stages.budget import Budget
from shardmill.pipelines.stages.context import BuildContext
from shardmill.pipelines.stages.parts import RECORD_WEIGHT, Part, read_entries
from shardmill.pipelines.stages.tokenize import Stored, Tokenized, TokenizeTask
from shardmill.schemas.errors import SourceError
from shardmill.schemas.records import RecordStatus

# The first tasks may be unlike the rest, so a wave reads at most this many times what was read before.
_MAX_GROWTH = 32


class Prefix:
    """Takes the tasks' results in the corpus's order, and numbers their parts."""

    def __init__(self, context: BuildContext) -> None:
        self._markers, self._shuffle = context.markers, context.settings.shuffle
        self._limits = Budget.of(context.settings)
        self.parts: list[Part] = []
        self.records = self.documents = self.tokens = self.reused_documents = 0
        self.is_complete = False

    @property
    def budget(self) -> Budget:
        return self._limits.less(self.documents, self.tokens)

    def extend(self, task: Tokenized) -> None:
        """An error past the limits is ignored: whether a task got that far is chance."""
        for stored in task.parts:
            if not self.is_complete:
                self._add(stored)
        if task.failure and not self.is_complete:
            raise SourceError(task.failure)

    def _add(self, stored: Stored) -> None:
        part, documents = stored.part, stored.documents
        records, tokens = part.records, part.tokens + documents * self._markers
        if self.budget.less(documents, tokens).is_spent:
            self.is_complete = True
            records, documents, tokens = self._start_of(part)
        if not self._shuffle:
            low = self.parts[-1].high if self.parts else 0
            part = part._replace(
                low=low, high=low + part.tokens + part.records * RECORD_WEIGHT, by_place=True
            )
        self.parts.append(part._replace(first_doc_id=self.records))
        self.records += records
        self.documents += documents
        self.tokens += tokens
        self.reused_documents += documents * stored.is_reused

    def _start_of(self, part: Part) -> tuple[int, int, int]:
        """The records, documents and tokens before the budget is spent, or a document does not fit."""
        entries = read_entries([part]).entries
        sizes = np.zeros(part.records, np.int64)
        sizes[entries["doc_id"]] = np.where(
            entries["status"] == RecordStatus.STORED, entries["length"] + self._markers, 0
        )
        documents, tokens = np.cumsum(sizes > 0), np.cumsum(sizes)
        last = int(np.argmax((documents >= self.budget.documents) | (tokens >= self.budget.tokens)))
        records = last + int(tokens[last] <= self.budget.tokens)
        return records, int(np.count_nonzero(sizes[:records])), int(sizes[:records].sum())


def tokenize_in_waves(
    context: BuildContext, tasks: Iterator[Task], run_wave: Callable[[list[TokenizeTask]], list[Tokenized]]
) -> list[Tokenized]:
    """Tokenize until the limits are reached. A Beam graph cannot loop, so each wave is a job of its own."""
    prefix, numbered = Prefix(context), enumerate(tasks)
    done: list[Tokenized] = []
    read, wanted = 0, 1.0
    while not prefix.is_complete:
        wave, goal = [], read + wanted
        while read < goal and (task := next(numbered, None)):
            wave.append(TokenizeTask.of(*task, prefix.budget))
            read += 1 + wave[-1].size
        if not wave:
            break
        for result in run_wave(wave):
            prefix.extend(result)
            done.append(result)
        left = prefix.budget
        pairs = ((left.documents, prefix.documents), (left.tokens, prefix.tokens))
        wanted = read * min(_MAX_GROWTH, *(rest / got if got else math.inf for rest, got in pairs))
    return done
