"""ShardTrainer's test of whether a model keeps documents apart. docs/trainers.md lists these models."""

import pickle
import random

import numpy as np
import pytest
import torch

from shardmill.loader import ShardLoader, ShardTrainer
from shardmill.loader.batch import Collator
from shardmill.loader.trainers.isolation import mixes_documents
from shardmill.schemas import ConfigError
from tiny_models import settings_for, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

CPU = torch.device("cpu")
APART = [
    *("falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "gptj", "granite", "llama"),
    *("mistral", "mixtral", "olmo2", "olmoe", "opt", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe"),
    *("smollm3", "starcoder2"),
]
MIXED = ["bloom", "lfm2", "mamba", "mamba2", "mpt"]


def gradient_crosses_documents(model, batch):
    """Exact, where the probe has to allow for rounding."""
    embedded = []
    hook = model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[-1]))
    second = int(batch["cu_seq_lens_q"][1])
    later = model.eval()(**batch).logits[0, second:]
    hook.remove()
    return bool(torch.autograd.grad(later.square().sum(), embedded[0])[0][0, :second].any())


@pytest.mark.parametrize("kind", APART + MIXED)
def test_the_probe_agrees_with_the_gradients(ragged, kind):
    model, loader = tiny_model(kind), ShardLoader(ragged[0], 2, isolate_documents=True)
    batch = next(batch for batch in loader if batch["labels"][0, batch["cu_seq_lens_q"][1] :].ge(0).any())
    assert gradient_crosses_documents(model, batch) == (kind in MIXED)
    for dtype in (torch.float32, torch.bfloat16):
        assert mixes_documents(model.to(dtype), loader.collator, 258, CPU) == (kind in MIXED)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
def test_a_model_that_needs_kernels_for_packed_rows_is_told_of_flat_rows(ragged, tmp_path, kind):
    loader = ShardLoader(ragged[0], 2, isolate_documents=True)
    with pytest.raises(ConfigError, match=r"(?s)flash-linear-attention.*flatten=True"):
        ShardTrainer(tiny_model(kind), settings_for(tmp_path), train_dataset=loader).train()


@pytest.mark.parametrize("seq_len", [3, 8, 4096])
@pytest.mark.parametrize("options", [{"flatten": True}, {"shift": True, "with_ids": True}])
def test_the_probe_works_with_any_batches(seq_len, options):
    collator = Collator(seq_len, isolate_documents=True, **options)
    assert not mixes_documents(tiny_model("gpt2", n_positions=seq_len), collator, 258, CPU)
    assert mixes_documents(tiny_model("mpt"), collator, 258, CPU)


def test_the_probe_leaves_generators_weights_modes_and_gradients_alone():
    model = tiny_model("gpt2").train()
    model(input_ids=(ids := torch.arange(8)[None]), labels=ids).loss.backward()
    model.transformer.h[0].eval()
    drawn = []
    model.register_forward_pre_hook(
        lambda *_: drawn.append((torch.rand(1), random.random(), np.random.rand()))
    )

    def everything():
        return (
            (torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(np.random.get_state())),
            [(each.tolist(), each.grad.tolist()) for each in model.parameters()],
            [module.training for module in model.modules()],
        )

    before = everything()
    mixes_documents(model, Collator(32, isolate_documents=True), 258, CPU)
    assert len(drawn) == 2
    assert everything() == before


@pytest.mark.parametrize("use", ["train", "evaluate"])
def test_a_model_that_mixes_is_refused_unless_that_is_asked_for(ragged, tmp_path, use):
    def run(**options):
        loader = ShardLoader(ragged[0], 2, **options)
        return getattr(ShardTrainer(tiny_model("mpt"), settings_for(tmp_path), **{role: loader}), use)()

    role = "train_dataset" if use == "train" else "eval_dataset"
    with pytest.raises(ConfigError, match=r"MptForCausalLM lets.*--packing pad.*isolate_documents=False"):
        run(isolate_documents=True)
    assert run(isolate_documents=False)


def test_a_model_that_cannot_be_tested_needs_the_users_word(ragged, tmp_path):
    class LossOnly(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_model()

        def forward(self, labels, **batch):
            return {"loss": self.inner(labels=labels, **batch).loss}

    loader = ShardLoader(ragged[0], 2, isolate_documents=True)
    with pytest.raises(ConfigError, match=r"could not test whether LossOnly.*check_isolation=False"):
        ShardTrainer(LossOnly(), settings_for(tmp_path), train_dataset=loader).train()
    trainer = ShardTrainer(LossOnly(), settings_for(tmp_path), train_dataset=loader, check_isolation=False)
    assert trainer.train().global_step == 2
