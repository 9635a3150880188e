"""From stored rows to the arrays that a model takes: labels, masks and positions."""

import functools
import numbers
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardmill.loader.gather import Rows
from shardmill.loader.order.options import whole_number
from shardmill.loader.order.row_keys import source_and_row
from shardmill.schemas.columns import IGNORE_INDEX
from shardmill.schemas.errors import ConfigError
from shardmill.schemas.shard import unpack_bits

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
    source_ids: tuple[int, ...] = (0,)
    """For each source that is read, its place in `data`."""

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
        # glibc gives freed memory back to the system beyond twice the largest block that it has freed.
        # Without this one, which is never touched, each batch may get new pages, and take four times as long.
        np.empty(2**24, np.uint8)

    def collate(self, rows: Rows) -> Batch:
        shape, input_ids = rows.input_ids.shape, rows.input_ids.astype(np.int64)
        labels, pieces = input_ids.copy(), shape[1] // self.seq_len
        if rows.loss_mask is not None:
            np.putmask(labels, ~unpack_bits(rows.loss_mask, shape[1]), self.ignore_index)
        if rows.segment_ends is None:
            mask = np.empty(shape, np.int64)
            mask.fill(1)  # Quicker than np.ones.
            batch = {"input_ids": input_ids, "attention_mask": mask, "labels": labels}
        else:
            # No attention_mask: transformers tells documents apart by position_ids only without one.
            bounds = np.concatenate(([0], rows.segment_ends))
            if pieces > 1:
                bounds = np.union1d(bounds, np.arange(0, labels.size, self.seq_len))
            labels.put(bounds[:-1], self.ignore_index)
            positions = _positions(bounds).reshape(shape)
            batch = {"input_ids": input_ids, "position_ids": positions, "labels": labels}
        if min(rows.filled) < shape[1]:
            self._mask_padding(batch, rows.filled)
        if pieces > 1:
            batch = {name: values.reshape(-1, self.seq_len) for name, values in batch.items()}
        if self.shift:
            batch = self._shifted(batch)
        if self.flatten:
            batch = {name: values.reshape(1, -1) for name, values in batch.items()}
        if rows.segment_ends is not None:
            batch |= self._segment_lengths(bounds)
        if self.with_ids:
            batch |= _ids(rows.keys, pieces, self.source_ids)
        return batch

    def _mask_padding(self, batch: Batch, filled: list[int]) -> None:
        labels, mask = batch["labels"], batch.get("attention_mask")
        for row, tokens in enumerate(filled):
            labels[row, tokens:] = self.ignore_index
            if mask is not None:
                mask[row, tokens:] = 0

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
        lengths = bounds[1:] - bounds[:-1]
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


def _positions(bounds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each token's place in its segment."""
    starts = bounds[:-1].repeat(bounds[1:] - bounds[:-1])
    return np.subtract(_counting(len(starts)), starts, out=starts)


@functools.lru_cache(maxsize=4)
def _counting(stop: int) -> NDArray[np.int64]:
    return np.arange(stop, dtype=np.int64)


def _ids(keys: list[int], pieces: int, source_ids: tuple[int, ...]) -> Batch:
    """A row of padding, which stands in for an empty batch, has -1."""
    sources, rows = source_and_row(np.array(keys, np.int64)) if keys else np.full((2, 1), -1, np.int64)
    return {
        "source_ids": np.array([*source_ids, -1], np.int64)[sources].repeat(pieces),
        "row_ids": rows.repeat(pieces),
    }
