"""From stored rows to the tensors that a model takes."""

import numpy as np
import torch

from shardmill.loader.reader import Rows

IGNORED_LABEL = -100

Batch = dict[str, torch.Tensor]


def widen(rows: Rows, pin_memory: bool = False) -> Batch:
    """int64 `input_ids`, `attention_mask` and `labels`. Labels are unshifted, and ignored on padding."""
    batch = {
        name: torch.empty(rows.input_ids.shape, dtype=torch.int64, device="cpu", pin_memory=pin_memory)
        for name in ("input_ids", "attention_mask", "labels")
    }
    # NumPy does the filling, because torch would wake its thread pool for it.
    input_ids, attention_mask, labels = (tensor.numpy() for tensor in batch.values())
    input_ids[:] = rows.input_ids
    labels[:] = rows.input_ids
    attention_mask.fill(1)
    for row in np.flatnonzero(rows.filled < input_ids.shape[1]):
        attention_mask[row, rows.filled[row] :] = 0
        labels[row, rows.filled[row] :] = IGNORED_LABEL
    return batch
