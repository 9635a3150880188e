"""How many batches `ShardTrainer` trains on, and how many optimizer steps that makes."""

from typing import Any

import transformers
from packaging.version import Version

from shardmill.loader.loader import ShardLoader
from shardmill.schemas.errors import ConfigError

# Of the versions that are tested, the first that applies a step with fewer batches than it accumulates.
_TAKES_SHORT_STEP = Version(transformers.__version__) >= Version("5.27")


class RunLength:
    """It sets `max_steps` in Trainer's `settings`: from the loader's `max_tokens`, or `num_train_epochs`."""

    def __init__(self, loader: ShardLoader, settings: Any) -> None:
        self._given = settings.max_steps
        self._derived: int | None = None
        self.batches: int | None = None
        """That this call of `train` may take. None if `max_steps` alone ends it."""
        self.begin(loader, settings, None)

    def begin(self, loader: ShardLoader, settings: Any, saved: Any) -> None:
        """`saved` is the `TrainerState` that the run resumes from, if any. The loader has resumed already."""
        if settings.max_steps != self._derived:  # The user has set it.
            self._given, self.batches = settings.max_steps, None
        done, epochs = saved.global_step if saved else 0, settings.num_train_epochs
        if not (loader.endless or loader.max_tokens):
            by_steps = self._given * settings.gradient_accumulation_steps
            loader.require_max_repeats(
                (by_steps if by_steps > 0 else int(epochs * len(loader))) / len(loader)
            )
        if loader.max_tokens:
            self.batches = loader.steps_left(epochs)
        elif self._given > 0:
            return
        else:
            whole = int(epochs * len(loader))
            self.batches = max(0, whole - done * settings.gradient_accumulation_steps)
            # Unless both are as they were, the earlier steps may be of another size.
            if saved and (saved.max_steps, saved.num_train_epochs) != (_steps(whole, settings), epochs):
                self.batches = loader.steps_left(epochs)
        steps = done + _steps(self.batches, settings)
        if not steps:
            raise ConfigError(
                "the run is shorter than one optimizer step; lengthen it, or accumulate fewer batches"
            )
        settings.max_steps = self._derived = min(steps, self._given) if self._given > 0 else steps


def _steps(batches: int, settings: Any) -> int:
    whole, rest = divmod(batches, int(settings.gradient_accumulation_steps))
    return whole + bool(rest and _TAKES_SHORT_STEP)
