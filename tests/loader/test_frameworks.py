"""The frameworks' edges, in one process. tests/test_examples.py trains with each in two."""

import itertools

import lightning
import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from batches import global_steps, numbers, on_ranks, steps
from shardmill.loader import ShardDataset, ShardLoader, ShardReader, ShardTrainer, StreamingTextDataModule
from shardmill.schemas import ConfigError, StateError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def dataset(make_dataset):
    return make_dataset(36, 2, first=1, val_size=4)


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=pytest.mark.integration)])
@pytest.mark.parametrize("dispatch", [True, False])
@pytest.mark.integration
def test_accelerate_may_not_shard_a_sharded_dataset_again(dataset, context, dispatch):
    TrainingArguments(use_cpu=True).device  # noqa: B018  It sets accelerate's state up.
    rows = DataLoader(
        ShardDataset(dataset, rank=0, world_size=2),
        2,
        num_workers=int(bool(context)),
        multiprocessing_context=context,
    )
    prepared = prepare_data_loader(rows, "cpu", 2, 0, put_on_device=True, dispatch_batches=dispatch)
    with pytest.raises(ConfigError, match="a second time"):
        next(iter(prepared))


def test_stateful_dataloader_resumes_on_the_same_workers_only(dataset):
    first = StatefulDataLoader(ShardDataset(dataset), 4, num_workers=2)
    batches = iter(first)
    next(batches)
    state, rest = first.state_dict(), steps(batches)
    second = StatefulDataLoader(ShardDataset(dataset), 4, num_workers=2)
    second.load_state_dict(state)
    assert steps(second) == rest
    other = StatefulDataLoader(ShardDataset(dataset, rank=0, world_size=2), 4, num_workers=2)
    other.load_state_dict(state)
    with pytest.raises(StateError, match="only ShardLoader"):
        steps(other)


def trainer_for(loader, folder, seen, **settings):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=258, n_embd=8, n_layer=1, n_head=1))
    model.register_forward_pre_hook(lambda _, args, batch: seen.append(numbers(batch)), with_kwargs=True)
    settings = TrainingArguments(folder, use_cpu=True, save_steps=3, disable_tqdm=True, **settings)
    return ShardTrainer(model, settings, train_dataset=loader)


@pytest.mark.integration
def test_trainer_counts_epochs_accumulates_and_skips_nothing_on_resume(dataset, tmp_path):
    whole, resumed = [], []
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}
    trainer_for(ShardLoader(dataset, 4), tmp_path, whole, **settings).train()
    assert whole == global_steps(on_ranks(dataset, 1, 4), 16)
    trainer_for(ShardLoader(dataset, 4), tmp_path, resumed, **settings).train(str(tmp_path / "checkpoint-3"))
    assert resumed == whole[6:]

    (tmp_path / "checkpoint-3/shardmill_loader.json").unlink()
    with pytest.raises(StateError, match="would start over"):
        trainer_for(ShardLoader(dataset, 4), tmp_path, []).train(str(tmp_path / "checkpoint-3"))
    with pytest.raises(ConfigError, match="sharded for 2"):
        trainer_for(ShardLoader(dataset, 4, rank=0, world_size=2), tmp_path, [])


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(numbers(batch))
        return self.weight * 1

    def validation_step(self, batch):
        self.validated += numbers(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("endless", [True, False])
@pytest.mark.parametrize("step", [3, 8, 11])
@pytest.mark.integration
def test_lightning_resumes_from_any_step_and_validates(dataset, tmp_path, endless, step):
    def fit(checkpoint=None, batch_size=4):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=20, val_check_interval=4, callbacks=saving, **quiet
        )
        model, data = (
            Recorder(),
            StreamingTextDataModule(dataset, batch_size, val_data=dataset, endless=endless),
        )
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        return model

    whole = fit()
    assert whole.trained == steps(itertools.islice(ShardLoader(dataset, 4, endless=True), 20))
    assert len(set(whole.validated)) == 4
    assert fit(tmp_path / f"step={step}.ckpt").trained == whole.trained[step:]
    if endless:
        assert fit(tmp_path / f"step={step}.ckpt", 2).trained[0] == whole.trained[step][:2]
    else:
        with pytest.raises(StateError, match="pass endless=True"):
            fit(tmp_path / f"step={step}.ckpt", 2)


@pytest.mark.parametrize("endless", [True, False])
def test_lightning_validates_on_each_row_of_a_mixture_once_and_schedules_only_training(
    make_dataset, tmp_path, endless
):
    web, code = make_dataset(36, 2, first=1, val_size=7), make_dataset(36, 2, first=100, val_size=3)
    data = {web: 9, code: 1}
    options = {"weight_schedule": {16 * 12: {web: 1, code: 9}}, "endless": endless}
    stored = {
        path: numbers({"input_ids": np.stack([row["input_ids"] for row in ShardReader(path, "validation")])})
        for path in data
    }

    def fit(val_data, checkpoint=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1
        )
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=8,
            val_check_interval=4,
            num_sanity_val_steps=1,
            callbacks=saving,
            **quiet,
        )
        model, module = Recorder(), StreamingTextDataModule(data, 4, val_data=val_data, **options)
        trainer.fit(model, datamodule=module, ckpt_path=checkpoint)
        return model

    whole = fit(data)
    assert whole.trained == steps(itertools.islice(ShardLoader(data, 4, **options), 8))
    assert whole.trained != steps(itertools.islice(ShardLoader(data, 4), 8))
    sanity, first, second = whole.validated[:4], whole.validated[4:14], whole.validated[14:]
    assert sanity == first[:4]
    assert sorted(first) == sorted(second) == sorted(stored[web] + stored[code])
    resumed = fit(code, tmp_path / "step=2.ckpt")
    assert resumed.trained == whole.trained[2:]
    assert resumed.validated[-3:] == stored[code]
