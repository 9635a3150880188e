"""The columns of a shard, each declared once. docs/format.md describes them for other readers.

Parts, the shards' writer, the card, `verify` and the loader all read this table.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.schemas.settings import Settings

PARTITIONED_VERSION = 3
IGNORE_INDEX = -100
"""The label of a token that is not trained on."""
TRAINED = 2**31
"""Until a shard is written, this bit of a token is its loss mask, so the two cannot come apart."""


@dataclass(frozen=True)
class Column:
    name: str
    per: Literal["token", "segment", "document"]
    """A segment is the piece of a document that lies in one row. Each repeats its document's values."""
    dtype: str | None
    """None for the type of the tokenizer's ids."""
    meaning: str
    """For the card, which fills in `dtype` and `settings`."""
    version: int = 1
    """The format version of a dataset that has it is at least this."""
    when: Callable[[Settings], bool] = lambda settings: True
    field: str = ""
    """For one per document: the field of a part's entries that holds it."""
    bit: int = 0
    """For a flag per token: the bit of a part's tokens that holds it."""


INPUT_IDS = Column("input_ids", "token", None, "the row's token ids, as `{dtype}`")
LOSS_MASK = Column(
    "loss_mask",
    "token",
    "bool",
    "true where a token is trained on",
    version=2,
    when=lambda settings: settings.has_masks,
    bit=TRAINED,
)
COLUMNS = (
    INPUT_IDS,
    Column(
        "doc_lengths", "segment", "uint32", "the lengths of its segments; what follows their sum is padding"
    ),
    Column(
        "doc_ids",
        "document",
        "uint64",
        "each segment's document; `sources.arrow` leads from it to a file and a record",
        field="doc_id",
    ),
    Column("doc_offsets", "segment", "uint32", "the token of its document at which each segment starts"),
    LOSS_MASK,
)

Values = Mapping[str, NDArray[Any]]
"""By column, those of some rows, end to end."""


def columns_for(settings: Settings) -> list[Column]:
    return [column for column in COLUMNS if column.when(settings)]


def format_version(settings: Settings) -> int:
    # A reader of version 2 looks for masks only in conversations.
    least = PARTITIONED_VERSION if settings.partition_by or settings.labels else 1
    return max(least, *(column.version for column in columns_for(settings)))


def part_dtype(columns: Sequence[Column], dtype: str) -> np.dtype[np.unsignedinteger]:
    """Of the tokens in parts, which need room for the flags. `dtype` is the tokenizer's."""
    return np.dtype("uint32" if any(column.bit for column in columns) else dtype)


def shard_schema(settings: Settings, dtype: str, fingerprint: str, path: str) -> pa.Schema:
    """The schema of the shard at `path`. Its metadata exposes a foreign shard, and two swapped ones."""
    fields = []
    for column in columns_for(settings):
        size = settings.max_seq_len if column.per == "token" else -1
        fields.append((column.name, pa.list_(pa.type_for_alias(column.dtype or dtype), size)))
    version = str(format_version(settings))
    return pa.schema(fields, metadata={"format_version": version, "fingerprint": fingerprint, "path": path})


def count_values(values: Values, max_seq_len: int) -> dict[str, int]:
    """What these rows add to a split's counts in the manifest."""
    lengths, offsets = values["doc_lengths"], values["doc_offsets"]
    counts = {
        "documents": int((offsets == 0).sum()),
        "tokens": int(lengths.sum()),
        "segments": len(lengths),
        # Of a document's later segments, only the second starts within a row's length.
        "cut_documents": int(((offsets > 0) & (offsets <= max_seq_len)).sum()),
    }
    if LOSS_MASK.name in values:
        counts["trained_tokens"] = int(np.count_nonzero(values[LOSS_MASK.name]))
    return counts
