"""A `transformers.Trainer` that trains from a `ShardLoader`, and resumes it exactly."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from shardmill.loader.batch import Batch
from shardmill.loader.loader import ShardLoader
from shardmill.schemas.errors import ConfigError, StateError

STATE_FILE = "shardmill_loader.json"


class _Steps:
    """Has no `len` and no `set_epoch`.

    Trainer would work out an epoch from its step, wrongly on new hardware.
    """

    def __init__(self, loader: ShardLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield from self._loader


class ShardTrainer(Trainer):  # type: ignore[misc]
    """Give the loader as `train_dataset`. Its batches go to the model, and its state into checkpoints.

    Training is counted in steps: `num_train_epochs` is turned into `max_steps`.
    """

    def __init__(self, *args: Any, allow_source_change: bool = False, **options: Any) -> None:
        super().__init__(*args, **options)
        loader, settings = self.train_dataset, self.args
        if not isinstance(loader, ShardLoader):
            raise ConfigError("ShardTrainer takes a ShardLoader as its train_dataset")
        ranks = self.get_total_train_batch_size(settings) // (
            settings.train_batch_size * settings.gradient_accumulation_steps
        )
        if loader.world_size != ranks:
            raise ConfigError(
                f"the loader is sharded for {loader.world_size} rank(s), and Trainer has {ranks} "
                "data-parallel ones; give ShardLoader their rank and world_size"
            )
        if "epoch" in (settings.save_strategy, settings.eval_strategy, settings.logging_strategy):
            raise ConfigError(
                'ShardTrainer counts steps, so set the save, eval and logging strategies to "steps"'
            )
        if settings.max_steps <= 0:
            steps = settings.num_train_epochs * len(loader) / settings.gradient_accumulation_steps
            settings.max_steps = max(1, math.floor(steps))
        settings.ignore_data_skip = True  # Or Trainer would skip batches on top of the loader's own resume.
        self._allow_source_change = allow_source_change

    def get_train_dataloader(self) -> _Steps:
        return _Steps(self.train_dataset)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            path = Path(str(folder), STATE_FILE)
            if not path.exists():
                raise StateError(
                    f"{path} does not exist, so the data would start over; ShardTrainer writes it"
                )
            self.train_dataset.load_state_dict(json.loads(path.read_bytes()), self._allow_source_change)
        return super().train(resume_from_checkpoint, *args, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Before the rest, since Trainer then deletes older checkpoints, and uploads this one.
        if self.args.should_save:
            folder = Path(
                self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            )
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(self.train_dataset.state_dict()))
        super()._save_checkpoint(model, trial)
