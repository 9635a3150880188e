"""The settings that a manifest holds. They are a part of `DataConfig`, and all of it that the stages see."""

import datetime
import json
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from shardmill.schemas.quantities import parse_count, parse_size

MAX_VAL_SIZE = 10_000_000
MAX_SHARD_BYTES = 2**31
"""Most bytes of token ids in one shard, which is a single Arrow record batch."""


def _from_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("write it as JSON, such as '{\"enable_thinking\": false}'") from None


def _template_kwargs(values: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if reserved := values.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise ValueError(f"{min(reserved)} is no setting of a template, since each record decides it")
    return values


def _iso_date(value: object) -> str:
    try:
        return datetime.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("write it like 2025-01-31") from None


Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
Count = Annotated[int, BeforeValidator(parse_count), Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    """The settings that turn given documents into given bytes. The manifest and its fingerprint hold all."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    max_seq_len: int = Field(default=2048, gt=0, le=2**24)
    """The length of a row, in tokens."""
    packing: Literal["concat", "best-fit", "pad"] = "concat"
    """concat joins documents end to end. best-fit, which --chat chooses, splits only those that are longer
    than a row. pad puts one in each row, and truncates it."""
    special_tokens: Literal["text", "parse"] = "text"
    """How to encode <|endoftext|> and the like in the corpus: as ordinary text, or parse it as that token."""
    bos: bool | None = None
    """Start each document with BOS. By default, only where the tokenizer itself would."""
    eos: bool = True
    """End each document with EOS."""
    eos_token: str | None = Field(default=None, min_length=1)
    """The token that ends each document, in place of the tokenizer's EOS, such as <|endoftext|>."""
    num_shards: int | None = Field(default=None, gt=0, le=1_000_000)
    """Number of shards. By default a number that divides evenly over common GPU counts."""
    shard_size: Size | None = None
    """The largest size of a shard's token ids, such as 64MB."""
    shuffle: bool = True
    """Shuffle documents across the whole corpus."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seed of the shuffle."""
    max_samples: Annotated[Count, Field(gt=0)] | None = None
    """Read only this many documents, from the start of the corpus."""
    max_tokens: Annotated[Count, Field(gt=0)] | None = None
    """Stop before this many tokens, such as 100M or 10B."""
    val_size: Annotated[Count, Field(le=MAX_VAL_SIZE)] = 0
    """The number of documents to hold out for validation, from each partition if there are several."""
    val_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The share of documents to hold out for validation, such as 0.001."""
    dedup: Literal["none", "exact", "near"] = "none"
    """exact removes copies of earlier documents; near removes near copies too; none keeps all."""
    partition_by: str | None = Field(default=None, min_length=1)
    """Sort the documents into datasets in --out, named by a Jinja template: '{{ _corpus }}/{{ lang }}'."""
    on_error: Literal["fail", "skip"] = "fail"
    """fail stops at a bad record; skip counts it and goes on."""
    chat: bool = False
    """Read the records as conversations, and store them with loss masks."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """What to train on: assistant (each of its turns), last (its last turn), or all (every token)."""
    too_long: Literal["drop", "truncate"] = "drop"
    """Whether to drop or truncate a conversation that is longer than a row."""
    chat_template_kwargs: Annotated[
        dict[str, JsonValue], BeforeValidator(_from_json), AfterValidator(_template_kwargs)
    ] = {}
    """Settings of the chat template, such as '{"enable_thinking": false}'."""
    chat_date: Annotated[str, BeforeValidator(_iso_date)] = "2025-01-01"
    """The date given to a chat template that asks for today's."""
    pretokenized: bool = False
    """Read token ids: Megatron's files, flat .npy and .bin files, or a column input_ids. It needs
    --tokenizer."""
    labels: bool | None = None
    """Store the column labels as loss masks, or ignore it. By default they are stored if the first records
    have a label of -100."""

    @property
    def kind(self) -> Literal["text", "chat", "tokens"]:
        """Of its documents. The builder's kinds/ has a class for each."""
        return "tokens" if self.pretokenized else "chat" if self.chat else "text"

    @property
    def markers(self) -> int:
        """Tokens that each document gains: BOS and EOS."""
        return bool(self.bos) + self.eos

    @property
    def has_masks(self) -> bool:
        return self.chat or bool(self.labels)

    @property
    def document_form(self) -> str:
        """For the card."""
        if self.chat:
            return "one conversation, as the chat template renders it"
        if self.pretokenized:
            return "the ids that its source had"
        return f"`{'[BOS] ' if self.bos else ''}ids{' [EOS]' if self.eos else ''}`"

    @property
    def kind_summary(self) -> str | None:
        """For a kind that has no BOS and EOS to tell of."""
        if self.pretokenized:
            ending = f"; {self.eos_token} ends each document that had no labels" if self.eos_token else ""
            return f"the ids{' and masks' if self.labels else ''} are the source's{ending}"
        if not self.chat:
            return None
        kwargs = f" and {json.dumps(self.chat_template_kwargs)}" if self.chat_template_kwargs else ""
        given = f"the template was given the date {self.chat_date}{kwargs}"
        return f"conversations, with --train-on {self.train_on}; {given}"
