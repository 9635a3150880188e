"""What a manifest says of each split, and of each partition."""

from typing import Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, model_validator

from shardmill.schemas.files import ShardFile, moved
from shardmill.schemas.hashing import fingerprint_of


def length_edges(max_seq_len: int) -> list[int]:
    """Two to each doubling, with `max_seq_len` among them, and past any document's length."""
    edges = {max_seq_len * factor * 2**power // 2**25 for factor in (2, 3) for power in range(60)}
    return sorted(edge for edge in edges if 0 < edge <= 2**35)


class LengthBin(BaseModel):
    """The documents that are longer than the edge before `up_to`, before any truncation."""

    up_to: PositiveInt
    documents: PositiveInt
    tokens: PositiveInt


class Split(BaseModel):
    documents: PositiveInt
    tokens: PositiveInt
    padding: NonNegativeInt
    rows: PositiveInt
    rows_per_shard: PositiveInt
    num_shards: PositiveInt
    segments: NonNegativeInt | None = None
    cut_documents: NonNegativeInt | None = None
    """Those in more than one segment."""
    trained_tokens: NonNegativeInt | None = None
    """Those whose `loss_mask` is true, in a dataset that has one."""
    lengths: list[LengthBin] = []
    files: list[ShardFile]
    """The shards in order, then the tail if there is one."""

    @model_validator(mode="after")
    def _rows_add_up(self) -> Self:
        rows = [file.rows for file in self.files]
        if (
            sum(rows) != self.rows
            or len(rows) - self.num_shards not in (0, 1)
            or set(rows[: self.num_shards]) != {self.rows_per_shard}
        ):
            raise ValueError("the files do not add up to rows, rows_per_shard and num_shards")
        return self

    def find_row(self, index: int) -> tuple[int, int]:
        """The number of the file that holds a row, and the row's place there."""
        number = min(index // self.rows_per_shard, self.num_shards)
        return number, index - number * self.rows_per_shard


class Partition(BaseModel):
    """Its counts are its share of the manifest's `counts`."""

    fingerprint: str
    repaired: NonNegativeInt
    with_special_tokens: NonNegativeInt
    truncated_documents: NonNegativeInt
    truncated_tokens: NonNegativeInt
    splits: dict[str, Split]

    def seen_from(self, start: str) -> "Partition":
        """With the paths that its files have in the folder `start`, which ends in a slash."""
        splits = {
            name: split.model_copy(
                update={"files": [moved(file, file.path.removeprefix(start)) for file in split.files]}
            )
            for name, split in self.splits.items()
        }
        return self.model_copy(update={"splits": splits})


def fingerprint_of_partition(whole: str, name: str) -> str:
    return fingerprint_of([whole, name]) if name else whole
