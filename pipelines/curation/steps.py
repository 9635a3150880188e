"""The steps that every record passes, in order. A new filter is a `Step` that `steps_for` lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from shardmill.schemas.config import DataConfig
from shardmill.schemas.records import Fields, Skip, text_of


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


@dataclass(frozen=True)
class TakeText:
    """The last step. It leaves the one field `text`, a string."""

    column: str

    @property
    def columns(self) -> Sequence[str]:
        return [self.column]

    @property
    def fingerprint(self) -> str:
        return f"the text in {self.column}"

    def __call__(self, fields: Fields) -> Fields | Skip:
        text = text_of(fields, self.column)
        return {"text": text} if isinstance(text, str) else text


@dataclass(frozen=True)
class Steps:
    steps: Sequence[Step]

    @property
    def columns(self) -> list[str]:
        """The text's comes first."""
        return list(dict.fromkeys(column for step in reversed(self.steps) for column in step.columns))

    @property
    def fingerprints(self) -> list[str]:
        return [step.fingerprint for step in self.steps]

    def document_of(self, fields: Fields | Skip) -> str | Skip:
        for step in self.steps:
            if isinstance(fields, Skip):
                break
            fields = step(fields)
        return fields if isinstance(fields, Skip) else cast(str, fields["text"])


def steps_for(config: DataConfig, text_column: str) -> Steps:
    """`text_column` is the source's, which a plug-in may choose for itself."""
    return Steps([TakeText(text_column)])
