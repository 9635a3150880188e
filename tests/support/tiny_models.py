"""Tiny transformers models with random weights, and their loss worked out the slow way."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

from shardmill.loader import ShardReader

PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}

_SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = {"head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_OWN_SIZES = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "qwen3"), _HEADS),
    **dict.fromkeys(("olmoe", "qwen3_moe"), _EXPERTS),
    "gpt_oss": _HEADS | {"num_local_experts": 4},
    "gptj": {"rotary_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8, "state_size": 8},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "qwen3_5_text": _HEADS | _LINEAR,
    "qwen3_next": _HEADS | _EXPERTS | _LINEAR,
}


def tiny_model(kind="llama", attention=None, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **_SIZES | _OWN_SIZES.get(kind, {}) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def uneven_model(kind="llama"):
    """Its loss differs widely from token to token, so that a wrongly weighted mean shows."""
    return tiny_model(kind, initializer_range=0.5)


def settings_for(folder, **settings):
    usual = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no", "max_steps": 2}
    return TrainingArguments(str(folder), **usual | settings)


@torch.no_grad()
def token_losses(model, paths, split="validation", seq_len=None, isolate_documents=False):
    """Of every predicted token, from one call of the model for each row, or for each piece of a document."""
    losses = []
    for row in (row for path in paths for row in ShardReader(path, split)):
        ids, ends = row["input_ids"].astype(np.int64), np.cumsum(row["doc_lengths"]).tolist()
        cuts = {*range(0, ends[-1], seq_len or len(ids)), *(ends if isolate_documents else ends[-1:])}
        for piece in np.split(ids, sorted(cuts))[1:-1]:
            piece = torch.from_numpy(piece).to(model.device)
            chances = model.eval()(input_ids=piece[None]).logits[0].double().log_softmax(-1)
            losses += [-chances[place, token].item() for place, token in enumerate(piece[1:])]
    return losses
