"""Finite mixtures and `max_tokens` in ShardTrainer and Lightning."""

import contextlib
import itertools

import lightning
import pytest
import torch

from batches import flatten, numbers, steps
from shardmill.loader import ShardLoader, ShardTrainer, StreamingTextDataModule
from shardmill.schemas import ConfigError
from tiny_models import PLAIN_SGD, settings_for, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def pair(make_dataset):
    return [make_dataset(24, 2, 1000, val_size=3), make_dataset(12, 2, 2000, val_size=2)]


def train(loader, folder, checkpoint=None, **settings):
    """The batches that the model saw, and the trainer."""
    seen, model = [], tiny_model()
    model.register_forward_pre_hook(lambda _, args, batch: seen.append(numbers(batch)), with_kwargs=True)
    usual = {"max_steps": -1, "save_strategy": "steps", "save_steps": 2, **PLAIN_SGD}
    trainer = ShardTrainer(model, settings_for(folder, **usual | settings), train_dataset=loader)
    trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return seen, trainer


def test_two_epochs_are_exactly_two_with_accumulation_and_on_a_resume_with_another_batch(pair, tmp_path):
    def loader(batch_size=4):
        return ShardLoader(pair, batch_size, repeats={pair[1]: 2}, drop_last=False)

    settings, expected = {"num_train_epochs": 2, "gradient_accumulation_steps": 3}, loader()
    whole, trainer = train(loader(), tmp_path, **settings)
    assert whole == steps(expected) + steps(expected)
    assert (len(whole), trainer.state.global_step, trainer.state.epoch) == (22, 8, 2)
    assert train(loader(), tmp_path, 2, **settings)[0] == whole[6:]
    assert flatten(train(loader(2), tmp_path, 2, **settings)[0]) == flatten(whole[6:])


def test_twice_the_epochs_with_twice_the_batch_are_not_taken_for_the_same_run(pair, tmp_path):
    def loader(batch_size):
        return ShardLoader(pair[1], batch_size)

    first, _ = train(loader(1), tmp_path, num_train_epochs=1, save_steps=10)
    second, _ = train(loader(2), tmp_path, 10, num_train_epochs=2, save_steps=10)
    assert len(first) == 10
    assert sorted(flatten(second)) == sorted(flatten(first))


@pytest.mark.parametrize("is_weighted", [True, False])
def test_max_tokens_decides_the_steps(pair, tmp_path, is_weighted):
    def loader(batch_size=4):
        return ShardLoader(dict.fromkeys(pair, 1) if is_weighted else pair, batch_size, max_tokens=16 * 44)

    whole, trainer = train(loader(), tmp_path, gradient_accumulation_steps=2)
    assert (whole, trainer.state.max_steps) == (steps(loader()), 6)
    assert train(loader(), tmp_path, 6, gradient_accumulation_steps=2)[0] == []
    assert len(flatten(train(loader(2), tmp_path, 2)[0])) == 44 - 16
    assert train(loader(), tmp_path, max_steps=99)[0] == whole
    assert train(loader(), tmp_path, max_steps=3)[0] == whole[:3]


def test_max_repeats_covers_all_of_the_trainers_epochs(pair, tmp_path):
    with pytest.raises(ConfigError, match=r"3 epochs would make more passes .*\(6\)"):
        train(ShardLoader(pair, 4, repeats={pair[1]: 2}, max_repeats=4), tmp_path, num_train_epochs=3)


def test_max_repeats_counts_the_epochs_before_a_resume_with_their_own_repeats(pair, tmp_path):
    def loader(**options):
        return ShardLoader(pair, 1, drop_last=False, **options)

    _, trainer = train(loader(repeats={pair[0]: 0, pair[1]: 3}), tmp_path, num_train_epochs=1, save_steps=30)
    resumed = {"checkpoint": trainer.state.global_step, "num_train_epochs": 3, "save_steps": 1000}
    with pytest.raises(ConfigError, match=r"3 epochs would make more passes .*\(5\)"):
        train(loader(repeats={pair[0]: 0}, max_repeats=4), tmp_path, **resumed)
    assert len(train(loader(repeats={pair[0]: 0}, max_repeats=5), tmp_path, **resumed)[0]) == 20


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.trained, self.validated = torch.nn.Parameter(torch.zeros(())), [], []

    def training_step(self, batch):
        self.trained.append(numbers(batch))
        return self.weight * 1

    def validation_step(self, batch):
        self.validated += batch["source_ids"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize(
    ("length", "batches"),
    [
        ({"max_epochs": 2}, 14),
        ({"max_epochs": 3}, None),
        ({"max_epochs": 3, "limit_train_batches": 2}, 6),
        ({"max_steps": 7, "accumulate_grad_batches": 1}, 7),
        ({"max_steps": 8, "accumulate_grad_batches": 2}, None),
        ({"max_epochs": -1}, None),
    ],
)
def test_max_repeats_covers_all_of_lightnings_run(pair, length, batches):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer, model = lightning.Trainer(accelerator="cpu", **length, **dict.fromkeys(quiet, False)), Recorder()
    with contextlib.nullcontext() if batches else pytest.raises(ConfigError, match="max_repeats is 2"):
        trainer.fit(model, datamodule=StreamingTextDataModule(pair, 4, max_repeats=2))
    assert len(model.trained) == (batches or 0)


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 16 * 80}])
def test_lightning_trains_a_recipe_to_its_end_and_validates_on_each_row_once(pair, tmp_path, limit):
    options = {"repeats": {pair[1]: 2}, "with_ids": True}

    def fit(step=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=-1 if limit else 2,
            num_sanity_val_steps=0,
            callbacks=saving,
            **quiet,
        )
        model, module = Recorder(), StreamingTextDataModule(pair, 4, val_data=pair, **options, **limit)
        trainer.fit(model, datamodule=module, ckpt_path=step and tmp_path / f"step={step}.ckpt")
        return model

    whole = fit()
    assert whole.trained == steps(itertools.islice(ShardLoader(pair, 4, endless=True, **options), 20))
    assert sorted(whole.validated[:5]) == [0, 0, 0, 1, 1]
    for step in (7, 13, 20):
        assert fit(step).trained == whole.trained[step:]
