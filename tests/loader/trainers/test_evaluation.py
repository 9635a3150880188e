"""ShardTrainer's loss on a loader is the mean over its tokens, however the rows fall into batches."""

import json
import os
import subprocess
import sys
from statistics import fmean

import pytest
from transformers import Trainer

from corpora import ROOT
from shardmill.loader import ShardDataset, ShardLoader, ShardReader, ShardTrainer
from shardmill.schemas import ConfigError
from tiny_models import settings_for, token_losses, uneven_model

pytestmark = pytest.mark.filterwarnings("ignore")


def mean_loss(model, paths, **options):
    return pytest.approx(fmean(token_losses(model, paths, **options)), rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("batch_size", "cuts", "options"),
    [
        (1, {}, {}),
        (5, {}, {"with_ids": True}),
        (3, {"isolate_documents": True}, {}),
        (8, {"seq_len": 8}, {}),
        (6, {"seq_len": 16, "isolate_documents": True}, {"flatten": True}),
    ],
)
def test_the_loss_is_the_mean_over_all_tokens(ragged, tmp_path, kind, batch_size, cuts, options):
    model = uneven_model(kind)
    loader = ShardLoader(dict.fromkeys(ragged, 1), batch_size, split="validation", **cuts, **options)
    trainer = ShardTrainer(model, settings_for(tmp_path), eval_dataset=loader)
    assert (
        trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"] == mean_loss(model, ragged, **cuts)
    )


def test_one_loader_gives_a_loss_for_each_source(ragged, tmp_path):
    model, loader = uneven_model(), ShardLoader(list(ragged), 5, split="validation")
    found = ShardTrainer(model, settings_for(tmp_path)).evaluate(loader)
    assert {name: value for name, value in found.items() if name.endswith("loss")} == {
        "eval_loss": mean_loss(model, ragged),
        **{f"eval_{path}_loss": mean_loss(model, [path]) for path in ragged},
    }


def test_a_dict_may_hold_loaders_and_other_datasets(ragged, tmp_path):
    model, (web, code) = uneven_model(), ragged
    held_out = {
        "web": ShardLoader(web, 5, split="validation"),
        "rows": ShardDataset(code, split="validation", rank=0, world_size=1),
        "code": ShardLoader(code, 2, split="validation"),
    }
    trainer = ShardTrainer(model, settings_for(tmp_path), eval_dataset=held_out)
    usual = Trainer(model, settings_for(tmp_path)).evaluate(held_out["rows"])["eval_loss"]
    for found in (trainer.evaluate(), trainer.evaluate(held_out)):
        assert found["eval_web_loss"] == mean_loss(model, [web])
        assert found["eval_rows_loss"] == usual
        assert found["eval_code_loss"] == mean_loss(model, [code])


def test_evaluating_does_not_change_the_training(ragged, tmp_path):
    def train(**settings):
        model = uneven_model("gpt2")  # It has dropout.
        ShardTrainer(
            model,
            settings_for(tmp_path, max_steps=3, **settings),
            train_dataset=ShardLoader(ragged[0], 2),
            eval_dataset=ShardLoader(ragged[1], 2, split="validation", isolate_documents=True),
        ).train()
        return [each.tolist() for each in model.parameters()]

    assert train(eval_strategy="steps", eval_steps=1, eval_on_start=True) == train()


def test_a_train_split_is_evaluated_whole_from_its_start(ragged, tmp_path):
    model, loader = uneven_model(), ShardLoader(ragged[0], len(ShardReader(ragged[0])) // 2 - 1)
    next(iter(loader))
    trainer, state = ShardTrainer(model, settings_for(tmp_path)), loader.state_dict()
    for _ in range(2):
        assert trainer.evaluate(loader)["eval_loss"] == mean_loss(model, ragged[:1], split="train")
    assert loader.state_dict() == state


def test_predict_gives_every_row_and_batch_metrics_are_told_of_the_last_batch(ragged, tmp_path):
    loader, ends = ShardLoader(ragged[0], 5, split="validation"), []
    found = ShardTrainer(uneven_model(), settings_for(tmp_path)).predict(loader)
    assert found.label_ids.tolist() == [row for batch in loader for row in batch["labels"].tolist()]
    assert found.predictions.shape == (len(loader.reader), 32, 258)

    def metrics(found, compute_result):
        ends.append(compute_result)
        return {"batches": len(ends)}

    settings = settings_for(tmp_path, batch_eval_metrics=True)
    assert (
        ShardTrainer(uneven_model(), settings, compute_metrics=metrics).evaluate(loader)["eval_batches"] == 3
    )
    assert ends == [False, False, True]


def test_loaders_that_cannot_be_evaluated_are_refused_before_training(ragged, tmp_path):
    loader = ShardLoader(ragged[0], 2)
    for held_out, message in [
        (loader, "make a second ShardLoader"),
        ({"mixed": ShardLoader(dict.fromkeys(ragged, 1), 2)}, 'never ends.*split="validation"'),
        (ShardLoader(ragged[0], 2, split="validation", rank=0, world_size=2), "sharded for 2"),
    ]:
        with pytest.raises(ConfigError, match=message):
            ShardTrainer(uneven_model(), settings_for(tmp_path), train_dataset=loader, eval_dataset=held_out)


@pytest.mark.integration
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_on_the_true_loss_and_stay_in_step_through_the_probe(ragged, tmp_path, ranks):
    launch = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [sys.executable, *launch, ROOT / "tests/support/evaluating_rank.py", tmp_path, *ragged],
        capture_output=True,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 0, done.stderr
    assert "documents apart" not in done.stderr
    model, rows = uneven_model(), [len(ShardReader(path, "validation")) for path in ragged]
    assert rows[0] % ranks, "in the last step a rank should have no row"
    expected = {
        "eval_lone_loss": mean_loss(model, ragged[:1]),
        "eval_lone_rows": rows[0],
        "eval_lone_labels": ShardReader(ragged[0], "validation").split.tokens,
        "eval_mixed_loss": mean_loss(model, ragged),
        f"eval_mixed_{ragged[1]}_loss": mean_loss(model, ragged[1:]),
        "eval_mixed_rows": sum(rows),
        "eval_flat_loss": mean_loss(model, ragged[:1], seq_len=16, isolate_documents=True),
        "llama": False,
        "mpt": True,
    }
    for rank in range(ranks):
        found = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert {name: found[name] for name in expected} == expected
