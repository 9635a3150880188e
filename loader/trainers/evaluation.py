"""One pass of `Trainer`'s evaluation loop over a `ShardLoader`."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply

from shardmill.loader.batch import Batch
from shardmill.loader.loader import ShardLoader


class Evaluation(DataLoaderStateMixin):  # type: ignore[misc]
    """Stands where Trainer expects a `DataLoader`, and sums the loss over the tokens.

    Trainer's own figure is a mean of the batches' means, which depends on how the rows fall into batches.
    The mixin tells it which batch is the last, for `batch_eval_metrics`.
    """

    def __init__(
        self, loader: ShardLoader, accelerator: Accelerator, prepare: Callable[[ShardLoader, Batch], Batch]
    ) -> None:
        self.loader, self._accelerator, self._prepare = loader, accelerator, prepare
        self.gradient_state, self.batch_size = accelerator.gradient_state, loader.batch_size
        self.rows = 0
        """Of all ranks, so far."""
        self.targets = 0
        """The tokens that this batch has the model predict."""
        self._is_stand_in = False
        self._loss_sum, self._targets_sum = 0.0, 0

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        loader, position = self.loader, 0
        # On `train` a loader goes on where it was, and asking for its present epoch does not rewind it.
        loader.set_epoch(loader.epoch + 1)
        loader.set_epoch(0)
        self.begin()
        try:
            for step, batch in enumerate(loader, 1):
                before, position = position, loader.state_dict()["position"]
                self._is_stand_in = loader.rank >= position - before
                self.rows = position * loader.reader.max_seq_len // loader.seq_len
                targets = batch["targets"] if loader.collator.shift else batch["labels"][:, 1:]
                self.targets = int((targets != loader.collator.ignore_index).sum())
                self.end_of_dataloader = step == len(self)
                if self.end_of_dataloader and loader.rank == 0 and min(loader.passes().values()) < 1:
                    logging.getLogger("shardmill").warning(
                        f"the evaluation leaves out the last rows of {loader.reader.folder.location}, so its "
                        "loss depends on the batch size and the ranks; give its ShardLoader drop_last=False"
                    )
                yield self._prepare(loader, batch)
        finally:
            self.end()

    def add(self, mean_loss: torch.Tensor) -> None:
        """Count this batch. Without targets its mean may be NaN, and means nothing."""
        if self.targets:
            self._loss_sum += float(mean_loss) * self.targets
            self._targets_sum += self.targets

    def mean_loss(self) -> float:
        """Per token, over all ranks. Call it on each."""
        own = torch.tensor([[self._loss_sum, self._targets_sum]], device=self._accelerator.device)
        loss, targets = map(sum, zip(*self._accelerator.gather(own).tolist(), strict=True))
        return float(loss / targets) if targets else math.nan

    def gather(self, tensors: Any) -> Any:
        """All ranks' rows. In the last step ranks differ in their number, and some have only a stand-in."""

        def gather_rows(tensor: torch.Tensor) -> torch.Tensor:
            accelerator, tensor = self._accelerator, torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
            own = torch.tensor([0 if self._is_stand_in else len(tensor)], device=tensor.device)
            counts = accelerator.gather(own).tolist()
            padded = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(counts))
            return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])

        return recursively_apply(gather_rows, tensors)
