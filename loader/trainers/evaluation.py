"""One pass of `Trainer`'s evaluation loop over a `ShardLoader`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply

from shardmill.loader.batch import Batch
from shardmill.loader.loader import ShardLoader


class Evaluation(DataLoaderStateMixin):  # type: ignore[misc]
    """Stands where Trainer expects a `DataLoader`, and sums the loss over the tokens of each source.

    Trainer's own figure is a mean of the batches' means, which depends on how the rows fall into batches.
    The mixin tells it which batch is the last, for `batch_eval_metrics`.
    """

    def __init__(
        self, loader: ShardLoader, accelerator: Accelerator, prepare: Callable[[ShardLoader, Batch], Batch]
    ) -> None:
        self.loader, self._accelerator, self._prepare = loader, accelerator, prepare
        self._steps = loader.source_steps()
        self.gradient_state, self.batch_size = accelerator.gradient_state, loader.batch_size
        self.rows = 0
        """Of all ranks, so far."""
        self.targets = 0
        """The tokens that this batch has the model predict."""
        self._is_stand_in = False
        self._source_id = 0
        self._sums = [[0.0, 0.0] for _ in loader.source_names]
        """Of each source: its loss and its targets."""

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        loader, self.rows = self.loader, 0
        self.begin()
        try:
            batches = zip(self._steps, loader.source_by_source(), strict=True)
            for step, ((self._source_id, rows), batch) in enumerate(batches, 1):
                self._is_stand_in = loader.rank >= rows
                self.rows += rows * loader.reader.max_seq_len // loader.seq_len
                targets = batch["targets"] if loader.collator.shift else batch["labels"][:, 1:]
                self.targets = int((targets != loader.collator.ignore_index).sum())
                self.end_of_dataloader = step == len(self)
                yield self._prepare(loader, batch)
        finally:
            self.end()

    def add(self, mean_loss: torch.Tensor) -> None:
        """Count this batch. Without targets its mean may be NaN, and means nothing."""
        if self.targets:
            self._sums[self._source_id][0] += float(mean_loss) * self.targets
            self._sums[self._source_id][1] += self.targets

    def losses(self) -> dict[str, float]:
        """Per token, over all ranks: `loss`, and of a mixture `NAME_loss` for each source. Call it on all."""
        own = torch.tensor([self._sums], device=self._accelerator.device)
        sums = self._accelerator.gather(own).cpu().double().sum(dim=0)
        by_name = {"loss": sums.sum(dim=0)}
        if len(names := self.loader.source_names) > 1:
            by_name |= {
                f"{names[step.source_id]}_loss": sums[step.source_id] for step in dict.fromkeys(self._steps)
            }
        return {name: float(loss / targets) for name, (loss, targets) in by_name.items()}

    def gather(self, tensors: Any) -> Any:
        """All ranks' rows. In the last step ranks differ in their number, and some have only a stand-in."""

        def gather_rows(tensor: torch.Tensor) -> torch.Tensor:
            accelerator, tensor = self._accelerator, torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
            own = torch.tensor([0 if self._is_stand_in else len(tensor)], device=tensor.device)
            counts = accelerator.gather(own).tolist()
            padded = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(counts))
            return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])

        return recursively_apply(gather_rows, tensors)
