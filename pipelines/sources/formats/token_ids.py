"""What the readers of --pretokenized corpora are asked for, and what they give."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.schemas.fields import fields_in
from shardmill.schemas.records import Fields, Skip

PADDING_RUN = 16
"""So many pad or EOS tokens in a row, at the edge of a document, can only be padding."""
SHARD_COLUMN = "doc_offsets"
"""Only our own shards have it, whose records are rows, and not documents."""
SHARD_REMEDY = (
    "these are rows that shardmill has packed; name their dataset's folder, which has manifest.json"
)


class IdsColumn(str):
    """A column of whole numbers, which a reader may give as an array.

    Files are listed before the tokenizer is known, so it also brings what a file of bare ids needs of that.
    """

    eos_id: int | None = None
    pad_id: int | None = None
    vocab_size = 2**31


class StoredIds(NamedTuple):
    """A document of a dataset that shardmill built. It needs no check, and no EOS."""

    ids: NDArray[Any]
    mask: NDArray[np.bool_] | None
    is_held_out: bool


class OnlyIds:
    """Makes the fields of records that have nothing but their ids, and perhaps the same `others`."""

    def __init__(self, columns: tuple[str, ...], **others: object) -> None:
        self.column = next((each for each in columns if isinstance(each, IdsColumn)), IdsColumn(columns[0]))
        fields = fields_in({self.column: None, **others}, columns)
        assert not isinstance(fields, Skip)
        self._fields = fields

    def __call__(self, ids: object) -> Fields:
        return self._fields | {self.column: ids}


def outside_vocabulary(ids: NDArray[Any], vocab_size: int) -> int | None:
    """The place of the first id that the tokenizer does not have."""
    if not len(ids) or (ids.max() < vocab_size and (ids.dtype.kind == "u" or ids.min() >= 0)):
        return None
    return int(((ids >= vocab_size) | (ids < 0)).argmax())
