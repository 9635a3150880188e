"""What a kind of document is: how a record becomes a document, what cleaning compares, and its tokens.

Until it is encoded, a document is a string or bytes. Equal ones are equal documents.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from numpy.typing import ArrayLike

from shardmill.pipelines.curation.minhash import Signatures, signatures_of
from shardmill.pipelines.curation.steps import Step
from shardmill.pipelines.curation.words import Words
from shardmill.pipelines.tokenizer import Encoded, FrozenTokenizer, SpecialTokenSample
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.files import StoredFile
from shardmill.schemas.manifest import TokenizerIdentity
from shardmill.schemas.records import MOST_LOST_SHARE, Document, Skip
from shardmill.schemas.settings import Settings

# A small corpus may hold out this many more than is asked, by chance or as copies.
_CHANCE_EXCESS = 50


class SavedTokenizer(NamedTuple):
    identity: TokenizerIdentity
    named_tokens: dict[str, str]
    """Such as `eos_token`."""
    adds_bos: bool
    read: Callable[[StoredFile], bytes]
    """Gives one of `identity.files`."""


@dataclass(frozen=True)
class EncodedDocuments:
    tokens: Encoded
    """Of those that are not skipped, with the bits of any flags, such as `TRAINED`."""
    skips: Mapping[int, Skip] = field(default_factory=dict)
    """By their places among the documents."""
    fields: Mapping[str, ArrayLike] = field(default_factory=dict)
    """For a part's entries, with a value for each that is not skipped."""
    remarks: frozenset[str] = frozenset()
    """For the summary."""


class DocumentEncoder(Protocol):
    @property
    def sample(self) -> SpecialTokenSample:
        """Of the documents so far."""

    def encode(self, documents: Sequence[Document]) -> EncodedDocuments: ...


class Kind(abc.ABC):
    """It is sent with every task. The defaults are those of plain text."""

    noun: ClassVar[str] = "document"
    keeps_whole = False
    """Whether some documents must lie in one row. --too-long then says what becomes of a longer one."""
    has_own_markers: ClassVar[bool] = False
    """Whether its encoder spells the special tokens, so that the build adds no BOS or EOS."""
    encodes_text: ClassVar[bool] = True
    """Whether its encoder needs an engine."""
    may_skip: ClassVar[bool] = False
    """Whether its encoder may."""
    signature_parts: ClassVar[int] = 1
    """Near duplicates have to be alike in each."""

    def __init__(self, settings: Settings, tokenizer: SavedTokenizer) -> None:
        self.settings = settings
        self.fingerprint = ""
        """Of all that decides a document's tokens, besides the tokenizer. The cache's key holds it."""
        self.has_held_out = False
        """Whether its encoder marks some documents as `held_out`, for validation."""
        self.may_repeat_held_out = False
        """Whether a copy of such a document may come unmarked, as from another dataset."""

    @classmethod
    def decide_markers(cls, settings: Settings, tokenizer: FrozenTokenizer) -> Settings:
        """`settings` as the manifest has them."""
        unmarked = {"bos": False, "eos": False} if cls.has_own_markers else {}
        return tokenizer.decide_markers(settings.model_copy(update=unmarked))

    @property
    def fitting(self) -> tuple[str, int] | None:
        """A document that must stay whole is too long unless this field of its entry is at most this."""
        if not self.keeps_whole:
            return None
        if self.settings.too_long == "drop":
            return "whole_length", self.settings.max_seq_len
        return "first_trained", self.settings.max_seq_len - 1  # Truncated, it has to keep a trained token.

    @property
    def truncates(self) -> bool:
        """Whether a stored document loses what does not fit in a row."""
        return self.keeps_whole or self.settings.packing == "pad"

    @abc.abstractmethod
    def take_step(self, text_columns: Sequence[str], filtered_by: Sequence[str]) -> Step:
        """The step that leaves a record's document, in the field `text`. --where names `filtered_by`."""

    @abc.abstractmethod
    def encoder(self, tokenizer: FrozenTokenizer, folder: str) -> DocumentEncoder:
        """`folder` has the frozen tokenizer."""

    @abc.abstractmethod
    def reference(self, auto_tokenizer: Any, saved: SavedTokenizer) -> Callable[[Document], list[int]]:
        """For `verify --source`: a document's tokens by transformers, or none if it is skipped."""

    def compared_text(self, document: str) -> str:
        """What is searched for benchmarks."""
        return document

    def signatures(self, documents: Sequence[Document], words: Callable[[], Words]) -> Signatures:
        """For --dedup near. `words` gives those of their compared texts."""
        return signatures_of(words())

    def exact_forms(self, documents: Sequence[Document]) -> dict[int, Document]:
        """For --dedup: by their places, those that have several spellings, in the one that is compared."""
        return {}

    def validation_keys(self, documents: Sequence[Document]) -> Sequence[Document] | None:
        """Documents with the same key go to the same split. None makes each document its own key."""
        return None

    def check_held_out(self, asked: int, held_out: int, documents: int) -> None:
        """Thousands of conversations may open with one greeting or instruction, and all go where one does."""
        most = 2 * asked + max(_CHANCE_EXCESS, documents * MOST_LOST_SHARE)
        if self.keeps_whole and not self.has_held_out and held_out > most:
            flag = "--val-size" if self.settings.val_size else "--val-fraction"
            raise ConfigError(
                f"{flag} asks for {asked:,} conversations, but {held_out:,} of {documents:,} would be "
                "kept out of training, since those with the same first question stay together. Lower it; or "
                "leave it out, and build your own validation file as a second dataset"
            )

    def stop_ids(self, tokenizer: FrozenTokenizer, folder: str) -> list[int] | None:
        """For the manifest: the tokens at which a model has to stop generating, if they are not EOS."""
        return None
