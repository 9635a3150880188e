"""ShardTrainer with each of the loader's options, and what it refuses."""

import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer

from shardmill.loader import ShardLoader, ShardTrainer
from shardmill.schemas import ConfigError
from tiny_models import PLAIN_SGD, settings_for, tiny_model, token_losses, uneven_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("args", "options"), [([list], {}), ([], {"data_collator": list})])
def test_a_data_collator_is_refused_unless_another_dataset_needs_it(ragged, tmp_path, args, options):
    given, loader = (tiny_model(), settings_for(tmp_path), *args), ShardLoader(ragged[0], 2)
    with pytest.raises(ConfigError, match="data_collator would not be used"):
        ShardTrainer(*given, train_dataset=loader, **options)
    assert ShardTrainer(*given, train_dataset=loader, eval_dataset=[{}], **options).data_collator is list


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("use", ["train", "evaluate", "predict"])
def test_a_plain_trainer_is_told_of_shard_trainer(ragged, tmp_path, use, endless):
    loader = ShardLoader(ragged[0], 2, endless=endless)
    trainer = Trainer(tiny_model(), settings_for(tmp_path), train_dataset=loader)
    with pytest.raises(TypeError, match="ShardTrainer"):
        getattr(trainer, use)(*[] if use == "train" else [loader])


def test_ids_reach_compute_loss_and_not_the_model_across_a_schedule_and_a_resume(ragged, tmp_path):
    web, code = ragged
    options = {"seq_len": 16, "isolate_documents": True, "flatten": True, "with_ids": True}

    def loader(**more):
        return ShardLoader({web: 9, code: 1}, 4, **options | more)

    def ids(batch):
        return batch["source_ids"].tolist(), batch["row_ids"].tolist()

    def train(checkpoint=None):
        seen, calls, model = [], [], tiny_model()

        class Logging(ShardTrainer):
            def compute_loss(self, model, inputs, **options):
                loss = super().compute_loss(model, inputs, **options)
                seen.append(ids(inputs))
                return loss

        model.register_forward_pre_hook(lambda _, args, batch: calls.append(batch), with_kwargs=True)
        settings = settings_for(tmp_path, max_steps=8, save_strategy="steps", save_steps=2)
        Logging(model, settings, train_dataset=loader(**schedule)).train(checkpoint)
        assert not {"source_ids", "row_ids"} & {name for batch in calls for name in batch}
        assert calls[-1]["input_ids"].shape == (1, 64)
        return seen

    schedule = {"weight_schedule": {4 * 64: {web: 1, code: 9}}}
    whole = train()
    assert whole == list(map(ids, itertools.islice(loader(**schedule), 8)))
    assert whole != list(map(ids, itertools.islice(loader(), 8)))
    assert train(str(tmp_path / "checkpoint-2")) == whole[2:]


@pytest.mark.parametrize("options", [{"shift": True}, {"shift": "full"}, {"ignore_index": -1}])
@pytest.mark.parametrize("role", ["train_dataset", "eval_dataset"])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["bare", "compiled"])
def test_labels_that_the_models_loss_would_misread_are_refused(ragged, tmp_path, options, role, wrap):
    with pytest.raises(ConfigError, match=rf"has {next(iter(options))}=.*Llama.*compute_loss_func"):
        ShardTrainer(
            wrap(tiny_model()), settings_for(tmp_path), **{role: ShardLoader(ragged[0], 2, **options)}
        )


@pytest.mark.parametrize(
    "options",
    [{"shift": True}, {"shift": "full", "ignore_index": -1}, {"ignore_index": -1}],
    ids=lambda options: "-".join(options),
)
def test_a_users_loss_function_takes_the_same_steps_as_the_usual_loss(ragged, tmp_path, options):
    def loss(outputs, labels, num_items_in_batch):
        logits, labels = (
            (outputs.logits, labels) if "shift" in options else (outputs.logits[:, :-1], labels[:, 1:])
        )
        total = cross_entropy(
            logits.mT, labels, ignore_index=options.get("ignore_index", -100), reduction="sum"
        )
        return total / num_items_in_batch

    model, expected = uneven_model(), uneven_model()
    settings = settings_for(tmp_path, gradient_accumulation_steps=2, **PLAIN_SGD)
    loader = ShardLoader(ragged[0], 3, **options)
    trainer = ShardTrainer(model, settings, train_dataset=loader, compute_loss_func=loss)
    trainer.train()

    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for batch in itertools.islice(ShardLoader(ragged[0], 6, lanes=1), 2):
        expected(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)

    losses = token_losses(model, ragged[:1])
    found = trainer.evaluate(ShardLoader(ragged[0], 5, split="validation", **options))
    assert found["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


class OwnLoss(ShardTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = inputs.pop("targets")
        outputs = model(**inputs)
        loss = cross_entropy(outputs.logits.mT, targets)
        return (loss, outputs) if return_outputs else loss


class TakesTargets(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, targets):
        return {"loss": cross_entropy(self.inner(input_ids, attention_mask).logits.mT, targets)}


@pytest.mark.parametrize(("kind", "wrap"), [(OwnLoss, lambda model: model), (ShardTrainer, TakesTargets)])
def test_a_subclass_or_a_users_model_may_take_shifted_targets(ragged, tmp_path, kind, wrap):
    model, loader = uneven_model(), ShardLoader(ragged[0], 2, shift=True)
    trainer = kind(wrap(model), settings_for(tmp_path), train_dataset=loader)
    assert trainer.train().global_step == 2
    losses = token_losses(model, ragged[:1])
    found = trainer.evaluate(ShardLoader(ragged[0], 5, split="validation", shift=True))
    assert found["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_training_needs_a_loader(tmp_path):
    with pytest.raises(ConfigError, match="takes a ShardLoader"):
        ShardTrainer(tiny_model(), settings_for(tmp_path), train_dataset=[{"input_ids": [1]}])
    with pytest.raises(ConfigError, match="takes a ShardLoader"):
        ShardTrainer(tiny_model(), settings_for(tmp_path)).train()
