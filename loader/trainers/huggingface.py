"""A `transformers.Trainer` that trains and evaluates from a `ShardLoader`, and resumes it exactly."""

import inspect
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from shardmill.loader.batch import Batch
from shardmill.loader.loader import ShardLoader
from shardmill.loader.trainers.evaluation import Evaluation
from shardmill.loader.trainers.isolation import mixes_documents
from shardmill.loader.trainers.parallelism import require_data_parallel
from shardmill.loader.trainers.run_length import RunLength
from shardmill.loader.trainers.vocabulary import require_same_vocabulary
from shardmill.schemas.columns import IGNORE_INDEX
from shardmill.schemas.errors import ConfigError, StateError
from shardmill.schemas.manifest import stop_ids_of

STATE_FILE = "shardmill_loader.json"
_IDS = ("source_ids", "row_ids")


class _Steps:
    """Has no `len` and no `set_epoch`.

    Trainer would work out an epoch from its step, wrongly on new hardware.
    """

    def __init__(
        self, loader: ShardLoader, prepare: Callable[[ShardLoader, Batch], Batch], count: int | None
    ) -> None:
        self._loader, self._prepare, self._count = loader, prepare, count

    def __iter__(self) -> Iterator[Batch]:
        for batch in itertools.islice(
            itertools.chain.from_iterable(itertools.repeat(self._loader)), self._count
        ):
            yield self._prepare(self._loader, batch)


class _FromLoader(TrainerCallback):  # type: ignore[misc]
    """What Trainer cannot know of the data."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, model: Any, **others: Any) -> None:
        """A base model stops only at its own EOS, which need not be what ends a turn."""
        readers = self._trainer.train_dataset.readers
        stop_ids = stop_ids_of(reader.manifest for reader in readers)
        if stop_ids and (generation := getattr(model, "generation_config", None)):
            own = generation.eos_token_id
            own = [own] if isinstance(own, int) else list(own or ())
            if added := [id_ for id_ in stop_ids if id_ not in own]:
                generation.eos_token_id = added + own

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **others: Any) -> None:
        state.epoch = self._trainer.train_dataset.epochs_delivered()


class ShardTrainer(Trainer):  # type: ignore[misc]
    """Give the loader as `train_dataset`. Its batches go to the model, and its state into checkpoints.

    Training is counted in steps: the loader's `max_tokens`, or else `num_train_epochs`, is turned into
    `max_steps`. A loader that is evaluated gives the mean loss per token, whatever the batch size and
    the ranks.
    """

    label_names: list[str]
    gather_function: Callable[[Any], Any]

    def __init__(
        self,
        *args: Any,
        allow_source_change: bool = False,
        check_tokenizer: bool = True,
        check_isolation: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self._allow_source_change = allow_source_change
        self._checks_tokenizer, self._checks_isolation = check_tokenizer, check_isolation
        self._evaluation: Evaluation | None = None
        self._tested_layouts: set[bool] = set()
        self._tested_tokenizers: set[str] = set()
        self._before_step: tuple[int, dict[str, Any]] | None = None
        """The number of the step whose batches were fetched last, and the loader's state before that."""
        self._is_finished = False
        self.callback_handler.callbacks.insert(0, _FromLoader(self))  # Before any that read the epoch.
        loader, settings = self.train_dataset, self.args
        held_out = (
            list(self.eval_dataset.values()) if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        )
        has_collator = options.get("data_collator", args[2] if len(args) > 2 else None) is not None
        if has_collator and all(each is None or isinstance(each, ShardLoader) for each in held_out):
            raise ConfigError(
                "data_collator would not be used, since a ShardLoader makes its own batches; leave it out, "
                "and to change the batches, override compute_loss"
            )
        for each in held_out:
            if isinstance(each, ShardLoader) and not self._overrides("evaluate", "get_eval_dataloader"):
                self._check_evaluated(each)
        if loader is None:
            return
        self._check(loader)
        if "epoch" in (settings.save_strategy, settings.eval_strategy, settings.logging_strategy):
            raise ConfigError(
                'ShardTrainer counts steps, so set the save, eval and logging strategies to "steps"'
            )
        if settings.auto_find_batch_size:
            raise ConfigError("the batch size is the loader's, so leave auto_find_batch_size out")
        self._length = RunLength(loader, settings)
        settings.ignore_data_skip = True  # Or Trainer would skip batches on top of the loader's own resume.

    # Training

    def get_train_dataloader(self) -> _Steps:
        return _Steps(self.train_dataset, self._prepare_batch, self._length.batches)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        self._check(self.train_dataset)
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        self._before_step, saved = None, None
        if folder:
            path = Path(str(folder), STATE_FILE)
            if not path.exists():
                raise StateError(
                    f"{path} does not exist, so the data would start over; ShardTrainer writes it"
                )
            self.train_dataset.load_state_dict(json.loads(path.read_bytes()), self._allow_source_change)
            saved = TrainerState.load_from_json(str(path.with_name(TRAINER_STATE_NAME)))
        self._length.begin(self.train_dataset, self.args, saved)
        self._is_finished = (saved.global_step if saved else 0) >= self.args.max_steps
        return super().train(resume_from_checkpoint, *args, **options)

    def set_initial_training_values(self, *args: Any, **options: Any) -> tuple[Any, ...]:
        """Trainer looks at `max_steps` only after a step, so a finished run has to get no epoch at all."""
        epochs, *others = super().set_initial_training_values(*args, **options)
        return 0 if self._is_finished else epochs, *others

    def get_total_train_batch_size(self, args: Any) -> int:
        if not isinstance(loader := self.train_dataset, ShardLoader):
            return int(super().get_total_train_batch_size(args))
        return int(loader.batch_size * loader.world_size * args.gradient_accumulation_steps)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Before the rest, since Trainer then deletes older checkpoints, and uploads this one.
        if self.args.should_save:
            folder = Path(
                self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            )
            folder.mkdir(parents=True, exist_ok=True)
            # On SIGTERM, Trainer may save between fetching a step's batches and applying that step.
            step, state = self._before_step or (-1, {})
            state = state if step == self.state.global_step else self.train_dataset.state_dict()
            (folder / STATE_FILE).write_text(json.dumps(state))
        self.state.num_train_epochs = self.args.num_train_epochs  # For `RunLength`, on a resume.
        super()._save_checkpoint(model, trial)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """An override finds `source_ids` and `row_ids` in `inputs`. This keeps them from the model."""
        inputs = {name: value for name, value in inputs.items() if name not in _IDS}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        """Trainer counts a step's targets as if the labels were unshifted, and -100 where ignored."""
        self._before_step = self.state.global_step, self.train_dataset.state_dict()
        collator = self.train_dataset.collator
        is_usual = not collator.shift and collator.ignore_index == IGNORE_INDEX
        if is_usual or self._label_name(self.train_dataset) != "labels":
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches = list(itertools.islice(epoch_iterator, num_batches))
        targets = (batch["labels"][:, 0 if collator.shift else 1 :] for batch in batches)
        marks = (torch.where(each == collator.ignore_index, IGNORE_INDEX, 0) for each in targets)
        counted = [{"labels": each, "shift_labels": each} for each in marks]
        return batches, self._get_num_items_in_batch(counted, device)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Any:
        if self._evaluation is not None:  # So that the loss is this batch's own mean.
            return torch.tensor(max(1, self._evaluation.targets), device=device)
        return super()._get_num_items_in_batch(batch_samples, device)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, ShardLoader):
            return self.get_test_dataloader(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, ShardLoader):
            return super().get_test_dataloader(test_dataset)
        self._check_evaluated(test_dataset)
        return Evaluation(test_dataset, self.accelerator, self._prepare_batch)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = (dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(*arguments)
        usual = (self.label_names, self.gather_function, self.args.average_tokens_across_devices)
        self.label_names, self.gather_function = [self._label_name(dataloader.loader)], dataloader.gather
        self._evaluation, self.args.average_tokens_across_devices = dataloader, False
        try:
            output = super().evaluation_loop(*arguments)
        finally:
            self._evaluation = None
            self.label_names, self.gather_function, self.args.average_tokens_across_devices = usual
        output.metrics.update(
            {f"{metric_key_prefix}_{name}": loss for name, loss in dataloader.losses().items()}
        )
        return output._replace(num_samples=dataloader.rows)

    def prediction_step(self, *args: Any, **options: Any) -> Any:
        loss, logits, labels = super().prediction_step(*args, **options)
        if self._evaluation is not None:
            self._evaluation.add(loss)
        return loss, logits, labels

    # What a loader's batches ask of the model

    def _prepare_batch(self, loader: ShardLoader, batch: Batch) -> Batch:
        # Not sooner, since a sharded model can be called only once Trainer has wrapped it.
        is_tested = loader.collator.flatten in self._tested_layouts
        if loader.collator.isolate_documents and self._checks_isolation and not is_tested:
            self._test_isolation(loader)
            self._tested_layouts.add(loader.collator.flatten)
        if loader.collator.shift:
            batch[self._label_name(loader)] = batch.pop("targets")
        return batch

    def _label_name(self, loader: ShardLoader) -> str:
        """Trainer gives `compute_loss_func` what is called labels, and keeps that from the model."""
        if not loader.collator.shift:
            return "labels"
        takes_targets = "targets" in inspect.signature(self._bare_model().forward).parameters
        return "labels" if self.compute_loss_func and not takes_targets else "targets"

    def _test_isolation(self, loader: ShardLoader) -> None:
        name, vocab_size = type(self._bare_model()).__name__, loader.reader.manifest.tokenizer.vocab_size
        flatten = "" if loader.collator.flatten else " If its kernels need one flat row, pass flatten=True."
        try:
            mixes = mixes_documents(self.model, loader.collator, vocab_size, self.args.device)
        except Exception as error:  # A user's own model may take and give anything.
            raise ConfigError(
                f"could not test whether {name} keeps documents apart ({type(error).__name__}: {error}). If "
                f"you know that it does, by position_ids or cu_seq_lens_q, pass check_isolation=False."
                + flatten
            ) from error
        if mixes:
            raise ConfigError(
                f"{name} lets the documents of a row see each other: changing one changed the logits of the "
                "next. Build with --packing pad, which gives each document a row; or, if that is what you "
                f"want, give ShardLoader isolate_documents=False.{flatten}"
            )

    def _check(self, loader: Any) -> None:
        if not isinstance(loader, ShardLoader):
            raise ConfigError("ShardTrainer takes a ShardLoader as its train_dataset")
        require_data_parallel(self)
        if loader.world_size != (ranks := self.args.world_size):
            remedy = "give ShardLoader their rank and world_size"
            if ranks == 1 and self.args.device.type == "cpu" and not self.args.use_cpu:
                remedy = "without a GPU, Trainer joins the others only with TrainingArguments(use_cpu=True)"
            raise ConfigError(
                f"the loader is sharded for {loader.world_size} rank(s), and Trainer has {ranks} "
                f"data-parallel ones; {remedy}"
            )
        tokenizer = loader.reader.manifest.tokenizer.fingerprint
        if self._checks_tokenizer and tokenizer not in self._tested_tokenizers:
            require_same_vocabulary(loader.reader, self._bare_model(), self.processing_class)
            self._tested_tokenizers.add(tokenizer)
        shift, ignore_index = loader.collator.shift, loader.collator.ignore_index
        if (shift or ignore_index != IGNORE_INDEX) and not self._user_computes_loss():
            option = f"shift={shift!r}" if shift else f"ignore_index={ignore_index}"
            raise ConfigError(
                f"the loader has {option}, but {type(self._bare_model()).__name__} computes its loss from "
                f"unshifted labels that are {IGNORE_INDEX} where ignored; leave {option} out, or compute the "
                "loss yourself, with compute_loss_func or by overriding compute_loss"
            )

    def _check_evaluated(self, loader: ShardLoader) -> None:
        self._check(loader)
        if loader is self.train_dataset:
            raise ConfigError(
                "evaluating the training loader would disturb its reading; make a second ShardLoader"
            )
        if loader.endless or loader.max_tokens:
            reason = "never ends" if loader.endless else "is a training run of max_tokens"
            raise ConfigError(
                f"the loader of {loader.reader.folder.location} {reason}, so it cannot be evaluated; leave "
                'endless=True and max_tokens out, and give a mixture split="validation"'
            )

    def _user_computes_loss(self) -> bool:
        own_model = not type(self._bare_model()).forward.__module__.startswith("transformers")
        return bool(self.compute_loss_func) or self._overrides("compute_loss", "training_step") or own_model

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(ShardTrainer, name) for name in methods)

    def _bare_model(self) -> Any:
        """Without the wrappers of DDP, FSDP, torch.compile and PEFT."""
        model = self.model
        for wrapped in ("_orig_mod", "module", "_orig_mod"):
            model = getattr(model, wrapped, model)
        return model.get_base_model() if hasattr(model, "get_base_model") else model
