"""From stored rows to the tensors that a model takes, on the CPU or on a GPU."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from shardmill.loader.gather import Rows
from shardmill.schemas.errors import ConfigError

IGNORED_LABEL = -100

Batch = dict[str, Any]


@dataclass(frozen=True)
class Widener:
    """Only the narrow ids and a few lengths go to `device`. The rest is worked out there, with no wait."""

    shift: bool
    device: torch.device
    pin_memory: bool

    @classmethod
    def make(
        cls, shift: bool, device: torch.device | str | int | None, pin_memory: bool, length: int
    ) -> Self:
        if shift and length < 2:
            raise ConfigError("shift=True needs rows of at least two tokens")
        device = torch.device("cpu" if device is None else device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ConfigError(f"device is {device}, but torch finds no CUDA device; leave device out")
        return cls(shift, device, pin_memory and torch.accelerator.is_available())

    @functools.cached_property
    def _is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def batches(self, fetched: Iterator[Rows]) -> Iterator[Batch]:
        return self._a_step_ahead(fetched) if self.device.type == "cuda" else map(self.widen, fetched)

    def widen(self, rows: Rows) -> Batch:
        input_ids, labels, ones = self._wide_tensors(rows.input_ids)
        length = rows.input_ids.shape[1]
        is_padding, extras = None, {}
        if min(rows.filled) < length:
            filled = self._send(np.array(rows.filled))
            is_padding = torch.arange(length, device=self.device) >= filled[:, None]
            labels.masked_fill_(is_padding, IGNORED_LABEL)
        if rows.segment_ends is None:
            mask = ones if is_padding is None else ones.masked_fill_(is_padding, 0)
            batch = {"input_ids": input_ids, "attention_mask": mask, "labels": labels}
        else:
            # No attention_mask: transformers tells documents apart by position_ids only without one.
            bounds = np.concatenate(([0], rows.segment_ends))
            starts = self._send(bounds[:-1])
            labels.view(-1).index_fill_(0, starts, IGNORED_LABEL)
            positions = self._positions(bounds, starts, ones)
            batch = {"input_ids": input_ids, "position_ids": positions, "labels": labels}
            extras = self._variable_lengths(bounds, length)
        if self.shift:
            # Not called labels, which a Hugging Face model would shift again.
            targets = batch.pop("labels")[:, 1:].contiguous()
            batch = {name: tensor[:, :-1].contiguous() for name, tensor in batch.items()}
            batch["targets"] = targets
        if self.pin_memory and self._is_cpu:
            batch = {name: tensor.pin_memory() for name, tensor in batch.items()}
        batch.update(extras)
        return batch

    def _wide_tensors(self, ids: NDArray[Any]) -> Iterator[torch.Tensor]:
        """The ids twice, and ones."""
        if self._is_cpu:  # torch would wake its threads for each, and often wait for a core.
            ones = np.empty(ids.shape, np.int64)
            ones.fill(1)
            return map(torch.from_numpy, (ids.astype(np.int64), ids.astype(np.int64), ones))
        wide = self._send(ids).long()
        return iter((wide, wide.clone(), torch.ones_like(wide)))

    def _positions(self, bounds: NDArray[np.int64], starts: torch.Tensor, ones: torch.Tensor) -> torch.Tensor:
        """Count up by one, and at each segment's start step back by the length of the one before."""
        back = np.concatenate(([0], 1 + bounds[:-2] - bounds[1:-1]))
        ones.view(-1).index_copy_(0, starts, self._send(back)).cumsum_(0)
        return ones

    def _variable_lengths(self, bounds: NDArray[np.int64], length: int) -> Batch:
        if self.shift:
            bounds = np.unique(bounds - bounds // length)  # Each row has lost its last token.
        cumulative, longest = self._send(bounds.astype(np.int32)), int((bounds[1:] - bounds[:-1]).max())
        return {
            "cu_seq_lens_q": cumulative,
            "cu_seq_lens_k": cumulative,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # With its default cache, a transformers model lets documents see each other.
        }

    def _send(self, array: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._is_cpu:
            return tensor
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _a_step_ahead(self, fetched: Iterator[Rows]) -> Iterator[Batch]:
        side = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

        def start() -> tuple[Batch, torch.cuda.Event] | None:
            if (rows := next(fetched, None)) is None:
                return None
            with torch.cuda.stream(side):
                return self.widen(rows), side.record_event()

        coming = start()
        while coming:
            (batch, ready), coming = coming, start()
            trainer = torch.cuda.current_stream(self.device)
            trainer.wait_event(ready)
            for tensor in filter(torch.is_tensor, batch.values()):
                tensor.record_stream(trainer)  # Or its memory could be reused while the trainer reads it.
            yield batch
