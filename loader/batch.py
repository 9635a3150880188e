"""From stored rows to the arrays that a model takes: labels, masks and positions."""

import numbers
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.gather import Rows
from shardmill.loader.order.options import whole_number
from shardmill.loader.order.row_keys import source_and_row
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.shard import unpack_bits

IGNORE_INDEX = -100

Batch = dict[str, Any]
Shift = bool | Literal["full"]


def stored_rows_per_batch(batch_size: int, seq_len: int, max_seq_len: int) -> int:
    pieces, rest = divmod(max_seq_len, whole_number("seq_len", seq_len, 1))
    if rest:
        raise ConfigError(
            f"seq_len is {seq_len:,}, but must divide the dataset's max_seq_len, {max_seq_len:,}"
        )
    if batch_size % pieces:
        raise ConfigError(
            f"with seq_len={seq_len} each stored row gives {pieces} rows, and a batch is a whole number of "
            f"stored rows; batch_size is {batch_size}, so make it a multiple of {pieces}"
        )
    return batch_size // pieces


@dataclass(frozen=True)
class Collator:
    """The fields are `ShardStream`'s arguments."""

    seq_len: int
    isolate_documents: bool = False
    shift: Shift = False
    ignore_index: int = IGNORE_INDEX
    flatten: bool = False
    with_ids: bool = False

    def __post_init__(self) -> None:
        if self.shift not in (False, True, None, "full"):
            raise ConfigError(f'shift must be False, True or "full", not {self.shift!r}')
        if self.shift and self.seq_len < 2:
            raise ConfigError("shift needs rows of at least two tokens")
        if isinstance(self.ignore_index, bool) or not isinstance(self.ignore_index, numbers.Integral):
            raise ConfigError(f"ignore_index must be a whole number, not {self.ignore_index!r}")
        if not -(2**63) <= self.ignore_index < 2**63:
            raise ConfigError(f"ignore_index must fit in an int64, and {self.ignore_index} does not")
        if self.flatten and not self.isolate_documents:
            raise ConfigError(
                "flatten=True would let the rows see each other; pass isolate_documents=True too"
            )

    def collate(self, rows: Rows) -> Batch:
        stored, shape = rows.input_ids, (-1, self.seq_len)
        batch = {"input_ids": stored.astype(np.int64).reshape(shape)}
        labels = _over_padding(stored.astype(np.int64), rows.filled, self.ignore_index)
        if rows.loss_mask is not None:
            np.putmask(labels, ~unpack_bits(rows.loss_mask, stored.shape[1]), self.ignore_index)
        if rows.segment_ends is None:
            mask = np.empty(stored.shape, np.int64)
            mask.fill(1)  # Quicker than np.ones.
            batch["attention_mask"] = _over_padding(mask, rows.filled, 0).reshape(shape)
        else:
            # No attention_mask: transformers tells documents apart by position_ids only without one.
            bounds = np.union1d(rows.segment_ends, np.arange(0, stored.size, self.seq_len))
            labels.reshape(-1)[bounds[:-1]] = self.ignore_index
            batch["position_ids"] = _positions(bounds).reshape(shape)
        batch["labels"] = labels.reshape(shape)
        if self.shift:
            batch = self._shifted(batch)
        if self.flatten:
            batch = {name: values.reshape(1, -1) for name, values in batch.items()}
        if rows.segment_ends is not None:
            batch |= self._segment_lengths(bounds)
        if self.with_ids:
            batch |= _ids(rows.keys, stored.shape[1] // self.seq_len)
        return batch

    def _shifted(self, batch: Batch) -> Batch:
        """`targets` are not called labels, which a Hugging Face model would shift again."""
        labels = batch.pop("labels")
        if self.shift == "full":
            targets = np.roll(labels, -1)
            targets[:, -1] = self.ignore_index
            return batch | {"targets": targets}
        inputs = {name: values[:, :-1].copy() for name, values in batch.items()}
        return inputs | {"targets": labels[:, 1:].copy()}

    def _segment_lengths(self, bounds: NDArray[np.int64]) -> Batch:
        """Under the names that transformers hands on to its kernels."""
        if self.shift and self.shift != "full":
            bounds = np.unique(bounds - bounds // self.seq_len)  # Each row has lost its last token.
        lengths = np.diff(bounds)
        cumulative, longest = bounds.astype(np.int32), int(lengths.max())
        extras = {
            "cu_seq_lens_q": cumulative,
            "cu_seq_lens_k": cumulative,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # With its default cache, a transformers model lets documents see each other.
        }
        if self.flatten:
            extras["seq_idx"] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None]
        return extras


def _over_padding(values: NDArray[np.int64], filled: list[int], value: int) -> NDArray[np.int64]:
    length = values.shape[1]
    if min(filled) < length:
        for row, tokens in enumerate(filled):
            if tokens < length:
                values[row, tokens:] = value
    return values


def _positions(bounds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each token's place in its segment."""
    positions = np.arange(bounds[-1], dtype=np.int64)
    positions -= bounds[:-1].repeat(np.diff(bounds))
    return positions


def _ids(keys: list[int], pieces: int) -> Batch:
    """A row of padding, which stands in for an empty batch, has -1."""
    sources, rows = source_and_row(np.array(keys, np.int64)) if keys else np.full((2, 1), -1, np.int64)
    return {"source_ids": sources.repeat(pieces), "row_ids": rows.repeat(pieces)}
