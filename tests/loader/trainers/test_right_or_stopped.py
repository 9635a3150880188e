"""Runs of ShardTrainer that would exit 0 with the wrong rows, loss, tokens or figures."""

import itertools
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from chats import assistant, user, write_records
from corpora import ROOT, write
from reference import GPT2
from shardmill.loader import ShardLoader, ShardTrainer
from shardmill.schemas import ConfigError
from stages import Stages
from tiny_models import PLAIN_SGD, settings_for, tiny_model, uneven_model

pytestmark = pytest.mark.filterwarnings("ignore")


def trainer_for(data, folder, model=None, options=None, **settings):
    model, loader = model or uneven_model(), ShardLoader(data, 2)
    return ShardTrainer(model, settings_for(folder, **settings), train_dataset=loader, **options or {})


def test_several_gpus_in_one_process_are_refused(ragged, tmp_path):
    trainer = trainer_for(ragged[0], tmp_path)
    trainer.args._n_gpu = 8
    with pytest.raises(ConfigError, match=r"DataParallel.*torchrun --nproc-per-node 8"):
        trainer.train()


@pytest.mark.parametrize(
    ("kind", "sizes"), [("tensor", {"tp_size": 2}), ("context", {"cp_size": 2}), ("sequence", {"sp_size": 2})]
)
def test_parallelism_within_a_row_is_refused(ragged, tmp_path, monkeypatch, kind, sizes):
    trainer = trainer_for(ragged[0], tmp_path)
    plan = SimpleNamespace(**dict.fromkeys(("tp_size", "cp_size", "sp_size"), 1) | sizes)
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", plan)
    with pytest.raises(ConfigError, match=f"does not run with {kind} parallelism"):
        trainer.train()


@pytest.mark.parametrize(
    ("kind", "flag"), [("DeepSpeed", "is_deepspeed_enabled"), ("FSDP1", "is_fsdp_enabled")]
)
def test_other_sharding_than_fsdp2_is_refused(ragged, tmp_path, kind, flag):
    setattr(trainer := trainer_for(ragged[0], tmp_path), flag, True)
    with pytest.raises(ConfigError, match=f"does not run with {kind}"):
        trainer.train()


@pytest.mark.parametrize("moment", ["on_step_begin", "on_substep_end", "on_optimizer_step"])
@pytest.mark.integration
def test_a_checkpoint_on_sigterm_has_the_state_of_the_last_finished_step(ragged, tmp_path, moment):
    settings = {"max_steps": 5, "gradient_accumulation_steps": 2, **PLAIN_SGD}
    whole = trainer_for(ragged[0], tmp_path / "whole", **settings)
    whole.train()

    stopped = trainer_for(ragged[0], tmp_path, enable_jit_checkpoint=True, **settings)
    manager = next(
        each.jit_manager for each in stopped.callback_handler.callbacks if hasattr(each, "jit_manager")
    )
    manager.kill_wait = 0

    def terminate(self, args, state, control, **options):
        if state.global_step == 2:
            before = set(threading.enumerate())
            signal.raise_signal(signal.SIGTERM)
            for timer in set(threading.enumerate()) - before:
                timer.join()

    stopped.callback_handler.callbacks.insert(0, type("Terminate", (TrainerCallback,), {moment: terminate})())
    assert stopped.train().global_step < 5
    resumed = trainer_for(ragged[0], tmp_path, **settings)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("max_steps", [1, 2])
def test_resuming_a_finished_run_trains_nothing(ragged, tmp_path, max_steps):
    first = trainer_for(ragged[0], tmp_path, save_strategy="steps", save_steps=2, **PLAIN_SGD)
    first.train()
    again = trainer_for(ragged[0], tmp_path, max_steps=max_steps, **PLAIN_SGD)
    assert again.train(resume_from_checkpoint=True).global_step == 2
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)


def test_the_log_has_the_true_epoch_and_rows_a_second(ragged, tmp_path):
    trainer = trainer_for(ragged[0], tmp_path, max_steps=-1, num_train_epochs=2, logging_steps=1)
    metrics, steps = trainer.train().metrics, len(trainer.train_dataset)
    epochs = [entry["epoch"] for entry in trainer.state.log_history]
    assert epochs == pytest.approx([*(step / steps for step in range(1, 2 * steps + 1)), 2])
    assert metrics["train_samples_per_second"] == pytest.approx(
        2 * metrics["train_steps_per_second"], abs=0.002
    )


def test_another_tokenizer_than_the_shards_is_refused(ragged, tmp_path):
    own, other = AutoTokenizer.from_pretrained(ragged[0] / "tokenizer"), AutoTokenizer.from_pretrained(GPT2)
    for name, tokenizer in {"own": own, "other": other, "none": None}.items():
        tiny_model("gpt2").save_pretrained(tmp_path / name)
        if tokenizer:
            tokenizer.save_pretrained(tmp_path / name)

    def check(name, **options):
        return trainer_for(
            ragged[0], tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path / name), options
        )

    assert check("own", processing_class=own)
    assert check("none")
    assert check("other", check_tokenizer=False)
    with pytest.raises(ConfigError, match=r"other has another tokenizer.*id 0 is.*check_tokenizer=False"):
        check("other")
    with pytest.raises(ConfigError, match="processing_class is another tokenizer"):
        check("own", processing_class=other)
    with pytest.raises(ConfigError, match=r"200 embeddings.*resize_token_embeddings\(258\)"):
        trainer_for(ragged[0], tmp_path, tiny_model(vocab_size=200))


@pytest.mark.integration
def test_a_base_model_learns_to_stop_at_the_end_of_its_turn(tmp_path, out):
    # The turn ends in the token that is this tokenizer's BOS, and not its EOS.
    template = (
        "{% for m in messages %}<|endoftext|>{{ m.role[0] }}:{{ m.content }}<|startoftext|>{% endfor %}"
    )
    template += "{% if add_generation_prompt %}<|endoftext|>a:{% endif %}"
    settings = {
        "tokenizer_path": "bytes",
        "chat": True,
        "chat_template": write(tmp_path / "t", template.encode()),
    }
    source = write_records(tmp_path / "a.jsonl", [{"messages": [user("q"), assistant("yes")]}] * 16)
    Stages(tmp_path / "frozen", **settings).run(source, out, max_seq_len=32)
    tokenizer = AutoTokenizer.from_pretrained(out / "tokenizer")
    model, options = tiny_model(eos_token_id=tokenizer.eos_token_id), {"processing_class": tokenizer}
    trainer = trainer_for(out, tmp_path / "model", model, options, max_steps=60, learning_rate=0.02)
    trainer.train()
    trainer.save_model()

    prompt = tokenizer.apply_chat_template([user("q")], add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(tmp_path / "model").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]) == "yes<|startoftext|>"


def torchrun(script, *arguments):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, ROOT / "tests/support" / script, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )


@pytest.mark.integration
@pytest.mark.parametrize(("way", "stops"), [("accelerate", (2, 4)), ("from_pretrained", (4,))])
def test_fsdp2_takes_the_steps_of_one_process_across_a_save_and_a_resume(ragged, tmp_path, way, stops):
    uneven_model().save_pretrained(tmp_path / "start")
    for steps in stops:
        done = torchrun("fsdp_rank.py", tmp_path, ragged[0], steps, way)
        assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert (found["is_sharded"], found["steps_taken"]) == (True, 4 // len(stops))

    model, losses = uneven_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=PLAIN_SGD["learning_rate"], momentum=0.5)
    batches = iter(ShardLoader(ragged[0], 2, lanes=2, isolate_documents=True))
    for _ in range(4):
        step = list(itertools.islice(batches, 4))  # Two ranks, and two batches on each.
        targets = sum((batch["labels"][:, 1:] != -100).sum() for batch in step)
        loss = sum(model(**batch, num_items_in_batch=targets).loss for batch in step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert found["losses"] == pytest.approx(losses, abs=1e-3)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), model.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.integration
def test_ranks_with_different_seeds_are_refused(ragged, tmp_path):
    done = torchrun("fsdp_rank.py", tmp_path, ragged[0], 1, "seed + rank")
    assert done.returncode
    assert "Give every rank the same seed" in done.stderr


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_example_starts_a_new_end_of_turn_as_the_base_models_eos(is_tied):
    model, ids = tiny_model(tie_word_embeddings=is_tied), torch.arange(5)[None]
    before = model(ids).logits
    runpy.run_path(ROOT / "examples/fine_tune.py")["prepare_base_model"](model, range(260), [259, 2])
    after = model(ids).logits
    torch.testing.assert_close(after[..., :258], before)
    torch.testing.assert_close(after[..., 259], before[..., 2])
