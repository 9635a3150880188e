"""The steps that every record passes, in order. A new filter is a `Step` that launch/steps.py lists."""

import copy
import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, cast

from pydantic import BaseModel

from shardmill.pipelines.curation.benchmarks import Benchmarks
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.fields import is_missing
from shardmill.schemas.records import CORPUS_COLUMN, FILE_COLUMN, Fields, RecordStatus, Skip, first_text

if TYPE_CHECKING:  # It imports Jinja, which the workers of a plain build are spared.
    from shardmill.pipelines.curation.filters import PartitionBy

LABELS = "\0labels"
"""The field that has them ready, in a record that has passed the steps before."""
CONTAMINATED = Skip(RecordStatus.CONTAMINATED, step="--decontaminate")
# Of each batch, the records that pass the transforms twice.
_REPEATED_AT_FIRST, _REPEATED_ONE_IN = 32, 100
_MOST_UNUSED_NAMES = 100
# A folder gives a column only to the records that lack it.
_ALWAYS_FROM_PATH = (CORPUS_COLUMN, FILE_COLUMN)
_NO_LABELS: Fields = {}

Labelled = tuple[str | Skip, Fields]
"""A document, and the columns that will name its partition."""


class Step(Protocol):
    """It is pickled and sent to workers, and must give the same result for the same record on each."""

    @property
    def columns(self) -> Sequence[str]:
        """Those that it looks at. Readers fetch no others."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever its results may. It is part of the token cache's key."""

    def __call__(self, fields: Fields) -> Fields | Skip:
        """The record, or why it is dropped."""


class HasPath(Protocol):
    def path_columns(self, member: str | None = None) -> Fields: ...


@dataclass(frozen=True)
class TakeText:
    """It leaves the one field `text`, a string."""

    columns: Sequence[str]
    """The text is in the first of them that is filled."""

    @property
    def fingerprint(self) -> str:
        return f"the text in {list(self.columns)}"

    def __call__(self, fields: Fields) -> Fields | Skip:
        text = first_text(fields, self.columns)
        return {"text": text} if isinstance(text, str) else text


class StepStats(BaseModel):
    """What the steps saw, for the messages of a build that keeps nothing or names a wrong column."""

    found: set[str] = set()
    """Of the columns that expressions name, those that some record has."""
    lacking: dict[str, str] = {}
    """For each that some record lacks, which columns that record has."""
    dropped: dict[str, int] = {}
    """By step, as are the next two."""
    causes: dict[str, str] = {}
    """The first that a step gave."""
    errors: dict[str, int] = {}
    unused: set[str] = set()
    """The first few columns and keys that a step took for metadata, and left as the field `unused`."""
    transformed: int = 0
    """The records that have been given to a transform, of which a sample is given twice."""

    def add(self, later: "StepStats") -> None:
        self.found |= later.found
        self.note_unused(later.unused)
        self.lacking, self.causes = later.lacking | self.lacking, later.causes | self.causes
        for ours, theirs in ((self.dropped, later.dropped), (self.errors, later.errors)):
            ours |= {step: ours.get(step, 0) + count for step, count in theirs.items()}

    def note_unused(self, names: set[str]) -> None:
        if not names <= self.unused:
            self.unused = set(sorted(self.unused | names)[:_MOST_UNUSED_NAMES])

    def unknown_columns(self) -> list[str]:
        """For each that no record has, which columns there are."""
        return [cause for column, cause in self.lacking.items() if column not in self.found]

    def describe_drops(self) -> str:
        """A line for each step, after a line break."""
        causes = {step: f", as in: {cause}" for step, cause in self.causes.items()}
        return "".join(f"\n  {step} dropped {n:,}{causes.get(step, '')}" for step, n in self.dropped.items())

    def look_for(self, columns: Sequence[str], fields: Fields) -> None:
        for column in columns:
            if is_missing(fields[column]):
                self.lacking.setdefault(column, cast(Skip, fields[column]).cause)
            else:
                self.found.add(column)

    def count(self, skip: Skip) -> None:
        self.dropped[skip.step] = self.dropped.get(skip.step, 0) + 1
        if skip.is_error:
            if skip.step not in self.errors:
                self.causes[skip.step] = skip.cause
            self.errors[skip.step] = self.errors.get(skip.step, 0) + 1
        elif skip.cause:
            self.causes.setdefault(skip.step, skip.cause)


@dataclass(frozen=True)
class Steps:
    steps: Sequence[Step]
    transforms: Step | None = None
    """It comes first, and is given whole records. The other steps read the columns of what it returns."""
    named_columns: Sequence[str] = ()
    """Of those that the expressions name, the ones that are misspelt unless some record has them."""
    benchmarks: Benchmarks | None = None
    """They come last, and are looked for in a whole batch of documents at once."""
    text_columns: Sequence[str] = ("text",)
    partition_by: "PartitionBy | None" = None
    expression_columns: Sequence[str] = ()
    """All that the expressions read. A record's path may give some."""

    @functools.cached_property
    def columns(self) -> list[str]:
        """What a reader fetches. The text's comes first."""
        return list(self.transforms.columns) if self.transforms else columns_of(self.steps, self.partition_by)

    @property
    def fingerprints(self) -> list[str]:
        steps = (self.transforms, *self.steps, self.benchmarks, self.partition_by)
        return [step.fingerprint for step in steps if step]

    def from_path(self, piece: HasPath, member: str | None = None) -> Fields:
        """The columns of its path that the expressions read, as they spell them."""
        columns = piece.path_columns(member) if self.expression_columns else {}
        return {
            name: columns[name.casefold()] for name in self.expression_columns if name.casefold() in columns
        }

    def columns_beside(self, from_path: Fields) -> list[str]:
        """For a file whose path gives some. Those come last, since a table's header is found by the first."""
        own = [name for name in self.columns if not (name in from_path and name in _ALWAYS_FROM_PATH)]
        return sorted(own or self.text_columns, key=from_path.__contains__)

    def document_of(self, fields: Fields | Skip, stats: StepStats, from_path: Fields) -> Labelled:
        if not self.transforms or isinstance(fields, Skip):
            return self._document_of(fields, stats, from_path)
        stats.transformed += 1
        if stats.transformed > _REPEATED_AT_FIRST and stats.transformed % _REPEATED_ONE_IN:
            return self._document_of(fields, stats, from_path)
        # A transform may change its record.
        first = self._document_of(copy.deepcopy(fields), StepStats(), from_path)
        second = self._document_of(fields, stats, from_path)
        _require_same(first, second)
        return second

    def _document_of(self, fields: Fields | Skip, stats: StepStats, from_path: Fields) -> Labelled:
        if self.transforms and not isinstance(fields, Skip):
            fields = self.transforms(fields)
        labels = _NO_LABELS
        if not isinstance(fields, Skip):
            for name, value in from_path.items():
                if name in _ALWAYS_FROM_PATH or is_missing(fields[name]):
                    fields[name] = value
            if len(stats.found) < len(self.named_columns):
                stats.look_for(self.named_columns, fields)
            if LABELS in fields:
                labels = cast(Fields, fields[LABELS])
            elif self.partition_by:
                labels = {name: fields.get(name) for name in self.partition_by.columns}
        for step in self.steps:
            if isinstance(fields, Skip):
                break
            fields = step(fields)
        if not isinstance(fields, Skip):
            if "unused" in fields:
                stats.note_unused(cast(set[str], fields["unused"]))
            return cast(str, fields["text"]), labels
        if fields.step:
            stats.count(fields)
        return fields, _NO_LABELS


def _require_same(first: Labelled, second: Labelled) -> None:
    texts = [
        f"(dropped as {each.status.reason})" if isinstance(each, Skip) else f"{each}{labels or ''}"
        for each, labels in (first, second)
    ]
    if texts[0] != texts[1]:
        start = max(0, sum(itertools.takewhile(bool, map(operator.eq, *texts))) - 30)
        shown = " and then ".join(repr(text[start : start + 80]) for text in texts)
        raise ConfigError(
            f"--transform gave {shown} for the same record. Its result must depend on the record alone, or "
            "copies are missed, validation leaks into training, and a restart gives other rows. For random "
            'choices use random.Random(record["text"]); to drop copies, --dedup; for a sample, --fraction'
        )


def columns_of(steps: Sequence[Step], partition_by: "PartitionBy | None" = None) -> list[str]:
    readers: list[Step | PartitionBy] = [*reversed(steps), *([partition_by] if partition_by else [])]
    return list(dict.fromkeys(column for each in readers for column in each.columns))
