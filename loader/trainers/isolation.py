"""Test whether a model keeps the documents of an isolated batch apart."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardmill.loader.batch import Collator
from shardmill.loader.device import Device
from shardmill.loader.gather import Rows

_ROWS, _DOCUMENTS, _MOST_TOKENS = 2, 3, 8


def mixes_documents(
    model: torch.nn.Module, collator: Collator, vocab_size: int, device: torch.device
) -> bool:
    """Whether changing a document changes the logits of the next, in batches such as `collator` makes.

    This calls the model twice, with the same two short rows on every rank, so a sharded model's ranks stay
    in step if all call it. It leaves the random generators, the gradients and the modules' modes alone.
    """
    tokens = min(_MOST_TOKENS, collator.seq_len // _DOCUMENTS)
    if not tokens:
        return False
    collator = dataclasses.replace(collator, seq_len=_DOCUMENTS * tokens, shift=False, with_ids=False)
    ids = 40 + np.arange(_ROWS * collator.seq_len, dtype=np.uint32).reshape(_ROWS, _DOCUMENTS, tokens)
    changed = ids.copy()
    changed[:, 1] += 50
    with _undisturbed(model, device):
        before, after = (_logits(model, collator, each % vocab_size, device) for each in (ids, changed))
    moved = (after - before).abs().amax(-1)
    # In a mixture of experts every token's rounding depends on the others. Nothing else can move the
    # first document, so it shows how much of that to expect.
    rounding = 4 * moved[0, 0].max() + 2e-6 * before.abs().max()
    return bool(moved[:, 2, 0].min() > rounding)


def _logits(
    model: torch.nn.Module, collator: Collator, ids: NDArray[Any], device: torch.device
) -> torch.Tensor:
    """`ids` and the result are indexed by row, document and token."""
    ends = np.arange(1, _ROWS * _DOCUMENTS + 1) * ids.shape[2]
    batch = collator.collate(Rows([], ids.reshape(_ROWS, -1), [collator.seq_len] * _ROWS, ends))
    del batch["labels"]
    output = model(**Device(device).tensors(batch))
    logits = output["logits"] if isinstance(output, Mapping) else output
    logits = logits[0] if isinstance(logits, tuple) else logits
    logits = logits[:, -batch["input_ids"].shape[1] :]  # Prompt tuning puts tokens of its own in front.
    return torch.reshape(logits.float(), (*ids.shape, -1))


@contextlib.contextmanager
def _undisturbed(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    # Not inference_mode: a tensor that the model cached there could not be trained with.
    with torch.random.fork_rng(devices, device_type=device.type), torch.no_grad():
        try:
            model.eval()
            yield
        finally:
            for module, mode in modes:
                module.training = mode
            random.setstate(python_state)
            np.random.set_state(numpy_state)
