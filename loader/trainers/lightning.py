"""A Lightning data module that keeps the loader's state in the checkpoint."""

import collections
import math
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer

from shardmill.loader.batch import Batch
from shardmill.loader.loader import ShardLoader
from shardmill.schemas.errors import StateError

_TRAINING_ONLY = (
    "shuffle",
    "drop_last",
    "lanes",
    "endless",
    "repeats",
    "weight_schedule",
    "max_tokens",
    "max_repeats",
)


class _Feed:
    """The loader, with the state of the last batch trained on.

    Lightning fetches one ahead, and may drop it.
    """

    def __init__(self, loader: ShardLoader) -> None:
        self._loader = loader
        self._fetched: collections.deque[dict[str, Any]] = collections.deque()
        self.trained = loader.state_dict()
        self.steps_per_epoch = None if loader.endless or loader.max_tokens else len(loader)

    def __len__(self) -> int:
        if self.steps_per_epoch is None:
            raise TypeError("this loader does not stop after an epoch, so it has no len for Lightning")
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        self._loader.load_state_dict(self.trained)
        self._fetched.clear()
        for _ in range(2):  # The first pass is empty where the state is at an epoch's end.
            is_empty = True
            for batch in self._loader:
                is_empty = False
                self._fetched.append(self._loader.state_dict())
                yield batch
            if not is_empty:
                return

    def count_batch(self) -> None:
        self.trained = self._fetched.popleft()

    def has_reached_max_tokens(self) -> bool:
        return bool(self._loader.max_tokens) and not (self._fetched or self._loader.steps_left(0))


def _most_batches(trainer: Trainer, in_epoch: int) -> float:
    """Of the whole run. Lightning's own estimate would ask for the loader that is being made."""
    limit, epochs = trainer.limit_train_batches, trainer.max_epochs or -1
    in_epoch = min(limit, in_epoch) if isinstance(limit, int) else int(limit * in_epoch)
    limits = (epochs * in_epoch, trainer.max_steps * trainer.accumulate_grad_batches)
    return min((each for each in limits if each >= 0), default=math.inf)


class StreamingTextDataModule(LightningDataModule):
    """`data`, `batch_size` and the options are `ShardLoader`'s.

    `val_data` is a dataset with a `validation` split, or a mixture of such, which gives every row once; it
    may be `data` again. The loaders are made once Lightning has started its processes, and take their
    ranks from it unless the options name them.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        val_data: Any = None,
        allow_source_change: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._data, self._batch_size, self._val_data, self._options = data, batch_size, val_data, options
        self._allow_source_change = allow_source_change
        self._feed: _Feed | None = None
        self._loaded: dict[str, Any] | None = None
        if val_data is not None:  # Lightning validates whenever this hook is defined.
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]

    def train_dataloader(self) -> _Feed:
        loader = ShardLoader(self._data, self._batch_size, **self._ranks() | self._options)
        if state := self.state_dict():
            loader.load_state_dict(state, self._allow_source_change)
        feed = _Feed(loader)
        if state and feed.steps_per_epoch not in (None, state.get("steps_per_epoch")):
            raise StateError(
                "the global batch size or the repeats give an epoch another number of steps than in the "
                "checkpoint, so Lightning's count of them would be wrong; keep them, or pass endless=True "
                "and set max_steps, or pass max_tokens"
            )
        if self.trainer and feed.steps_per_epoch:
            loader.require_max_repeats(_most_batches(self.trainer, feed.steps_per_epoch) / len(feed))
        self._feed, self._loaded = feed, None
        self._stop_at_max_tokens()
        return self._feed

    def _stop_at_max_tokens(self) -> None:
        """Lightning would go on through empty epochs."""
        if self.trainer and self._feed is not None and self._feed.has_reached_max_tokens():
            self.trainer.should_stop = True

    def _val_dataloader(self) -> ShardLoader:
        options = {name: value for name, value in self._options.items() if name not in _TRAINING_ONLY}
        options["split"] = "validation"
        return ShardLoader(self._val_data, self._batch_size, **self._ranks() | options)

    def _ranks(self) -> dict[str, Any]:
        settings = getattr(self.trainer, "distributed_sampler_kwargs", None)
        return {"rank": settings["rank"], "world_size": settings["num_replicas"]} if settings else {}

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        assert self.trainer
        if self._feed is not None and self.trainer.training:
            self._feed.count_batch()
            self._stop_at_max_tokens()
        # Lightning calls this hook in place of the model's.
        return self.trainer.lightning_module.on_before_batch_transfer(batch, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self._feed is None:
            return self._loaded or {}
        return self._feed.trained | {"steps_per_epoch": self._feed.steps_per_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
