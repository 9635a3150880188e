"""What every task needs to know about the build. It is small, since each task is sent a copy."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.pipelines.curation.steps import Steps, TakeText
from shardmill.pipelines.kinds.base import Kind
from shardmill.pipelines.output.card import Origin
from shardmill.pipelines.output.folder import OutputFolder
from shardmill.pipelines.output.workspace import Workspace
from shardmill.pipelines.parts.cache import TokenCache
from shardmill.pipelines.parts.dedup_index import EarlierDataset
from shardmill.pipelines.parts.merging import fan_in_for, most_rounds
from shardmill.pipelines.tokenizer import FrozenTokenizer, SpecialTokenSample, check_special_tokens
from shardmill.schemas.columns import Column, columns_for, part_dtype
from shardmill.schemas.manifest import RecipeStep
from shardmill.schemas.settings import Settings


@dataclass(frozen=True)
class BuildContext:
    settings: Settings
    kind: Kind
    steps: Steps
    tokenizer: FrozenTokenizer
    source_kind: str
    source_fingerprint: str
    output: OutputFolder
    cache: TokenCache
    started: datetime.datetime
    origin: Origin
    """What the card says of the corpus and the command."""
    remove_cache: bool = False
    recipe: Sequence[RecipeStep] = ()
    """What the manifest says of the steps."""
    special_tokens_chosen: bool = False
    """Whether the user gave --special-tokens."""
    corpus_bytes: int | None = None
    most_tasks: int = 1
    """About how many Tokenize has."""
    may_drop_long: bool = False
    """Whether the user has said what becomes of documents that do not fit in a row."""
    has_single_use_tokens: bool = False
    """Whether users' code makes them, with inputs that we cannot see. Then they serve only a restart."""
    earlier_build: str | None = None
    """Names the build of the dataset that the output folder held when this one began."""
    dedup_against: Sequence[EarlierDataset] = ()
    workers: int | None = None
    """How many tasks run at once, if that is known. It shapes the tasks, and never the dataset."""

    @property
    def only_compares(self) -> bool:
        """Whether what is built is compared with that dataset, and not published."""
        return self.earlier_build is not None and not self.output.overwrite

    @property
    def workspace(self) -> Workspace:
        return self.output.workspace

    @property
    def fan_in(self) -> int:
        """The most parts that one task reads from."""
        return fan_in_for(self.cache.location, self.output.location)

    @property
    def needs_merging(self) -> bool:
        """Whether a bucket is spread over all the parts."""
        return self.settings.shuffle or bool(self.settings.partition_by)

    @property
    def follows_earlier_splits(self) -> bool:
        """Whether a document that is no copy may still have the validation key of an earlier dataset's."""
        return bool(self.dedup_against) and self.settings.has_masks

    @property
    def most_merge_rounds(self) -> int:
        return most_rounds(self.corpus_bytes, self.most_tasks, self.fan_in) if self.needs_merging else 0

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(self.tokenizer.identity.dtype)

    @property
    def columns(self) -> list[Column]:
        return columns_for(self.settings)

    @property
    def part_dtype(self) -> np.dtype[np.unsignedinteger]:
        return part_dtype(self.columns, self.tokenizer.identity.dtype)

    @property
    def markers(self) -> int:
        return self.settings.markers

    def check_special_tokens(self, sample: SpecialTokenSample, files: Sequence[str]) -> None:
        """Raises if those in this sample of these files would not be stored as they are meant."""
        columns = next((step.columns for step in self.steps.steps if isinstance(step, TakeText)), ())
        check_special_tokens(
            sample, files, columns, self.tokenizer, self.settings, self.special_tokens_chosen
        )
