"""The longest start of the corpus that is within the limits."""

import numpy as np

from shardmill.pipelines.context import BuildContext
from shardmill.pipelines.parts.cache import ReadStats
from shardmill.pipelines.parts.corpus import Corpus, Placement, bucket_keys_for
from shardmill.pipelines.parts.part_file import LOST, Part, read_entries
from shardmill.pipelines.parts.part_list import PartList
from shardmill.pipelines.stages.tokenize.budget import Budget
from shardmill.pipelines.stages.tokenize.encode import Stored, Tokenized
from shardmill.schemas.errors import SourceError
from shardmill.schemas.records import RecordStatus


class Prefix:
    """Takes the tasks' results in the corpus's order, and numbers their parts."""

    def __init__(self, context: BuildContext) -> None:
        self._markers, self._shuffle = context.markers, context.settings.shuffle
        self._limits = Budget.of(context.settings)
        self.parts: list[Part] = []
        self.stats = ReadStats()
        self.cache_keys: list[str] = []
        self.records = self.documents = self.tokens = self.reused_documents = self.lost_records = 0
        self.is_complete = False

    @property
    def budget(self) -> Budget:
        return self._limits.less(self.documents, self.tokens)

    def extend(self, task: Tokenized) -> None:
        """An error past the limits is ignored: whether a task got that far is chance."""
        self.cache_keys.append(task.key)
        first = self.records
        if not self.is_complete:
            self.stats.add(task.stats)
        for stored in task.parts:
            if not self.is_complete:
                self._add(stored)
        if task.failure and (not self.is_complete or self.records - first > task.records_before_failure):
            raise SourceError(task.failure)

    def _add(self, stored: Stored) -> None:
        part, documents, lost = stored.part, stored.documents, stored.lost_records
        records, tokens = part.records, part.tokens + documents * self._markers
        if self.budget.less(documents, tokens).is_spent:
            self.is_complete = True
            records, documents, tokens, lost = self._start_of(part)
        if not self._shuffle:
            part = part.placed_after(self.parts)
        self.parts.append(part._replace(first_doc_id=self.records))
        self.records += records
        self.documents += documents
        self.tokens += tokens
        self.lost_records += lost
        if stored.is_reused:
            self.reused_documents += documents

    def _start_of(self, part: Part) -> tuple[int, int, int, int]:
        """The records, documents, tokens and lost records that fit in the budget."""
        entries = read_entries([part]).entries
        sizes = np.zeros(part.records, np.int64)
        sizes[entries["doc_id"]] = np.where(
            entries["status"] == RecordStatus.STORED, entries["length"] + self._markers, 0
        )
        documents, tokens = np.cumsum(sizes > 0), np.cumsum(sizes)
        last = int(np.argmax((documents >= self.budget.documents) | (tokens >= self.budget.tokens)))
        records = last + int(tokens[last] <= self.budget.tokens)
        lost = np.count_nonzero((entries["detail"] == LOST) & (entries["doc_id"] < records))
        return records, int(np.count_nonzero(sizes[:records])), int(sizes[:records].sum()), int(lost)


def describe_corpus(context: BuildContext, prefix: Prefix) -> Corpus:
    settings, stats = context.settings, prefix.stats.model_copy()
    if prefix.is_complete:
        stats.records = _first_records(stats.records, prefix.records)
    if causes := stats.steps.unknown_columns():
        raise SourceError(f"an expression or a template names a column that no record has: {causes[0]}")
    if settings.on_error == "fail":
        stats.lost.refuse_many(prefix.lost_records / max(1, prefix.records))
    context.check_special_tokens(stats.special_tokens, list(stats.records))
    widths = bucket_keys_for(settings, prefix.records, prefix.documents, prefix.tokens)
    parts = PartList.store(f"{context.workspace.scratch}/corpus.parts", prefix.parts)
    return Corpus(
        parts,
        prefix.parts[-1].high if prefix.parts else 0,
        Placement(prefix.records, context.markers, settings.shuffle, widths, fitting=context.kind.fitting),
        stats,
        prefix.reused_documents,
        prefix.cache_keys if context.remove_cache else [],
        np.empty(0, np.uint64),
        parts.checksum(),
    )


def _first_records(by_file: dict[str, int], left: int) -> dict[str, int]:
    records = {}
    for name, count in by_file.items():
        if left:
            records[name] = min(left, count)
            left -= records[name]
    return records
