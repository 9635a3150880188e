"""From a batch's arrays to tensors, on the CPU or on a GPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardmill.loader.batch import Batch
from shardmill.schemas.errors import ConfigError


class Device:
    def __init__(self, device: torch.device | str | int | None = None, pin_memory: bool = False) -> None:
        self._device = torch.device("cpu" if device is None else device)
        self._type = self._device.type
        if self._type == "cuda" and not torch.cuda.is_available():
            raise ConfigError(f"device is {device}, but torch finds no CUDA device; leave device out")
        self._pins = self._type == "cuda" or (pin_memory and torch.accelerator.is_available())

    def deliver(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return self._a_step_ahead(batches) if self._type == "cuda" else map(self.tensors, batches)

    def tensors(self, batch: Batch) -> Batch:
        send = torch.from_numpy if self._type == "cpu" and not self._pins else self._send
        return {
            name: send(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()
        }

    def _send(self, array: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        # Only a copy from pinned memory lets the host go on meanwhile.
        return (tensor.pin_memory() if self._pins else tensor).to(self._device, non_blocking=self._pins)

    def _a_step_ahead(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Each batch is copied on a stream of its own, while the GPU works on the one before."""
        side = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

        def start() -> tuple[Batch, torch.cuda.Event] | None:
            if (arrays := next(batches, None)) is None:
                return None
            with torch.cuda.stream(side):
                return self.tensors(arrays), side.record_event()

        coming = start()
        while coming:
            (batch, ready), coming = coming, start()
            trainer = torch.cuda.current_stream(self._device)
            trainer.wait_event(ready)
            for tensor in filter(torch.is_tensor, batch.values()):
                tensor.record_stream(trainer)  # Or its memory could be reused while the trainer reads it.
            yield batch
