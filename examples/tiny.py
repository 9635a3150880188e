"""What the training examples share: their arguments, their ranks and a tiny model."""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from shardmill.loader import ShardStream


def arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder that `shardmill build` wrote, its URL, or a recipe")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--checkpoint", help="a folder to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=5)
    return parser.parse_args()


def start_ranks() -> torch.device:
    """Under torchrun, join the others: by NCCL on GPUs, and by gloo on the CPU."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def tiny_gpt2(data: str) -> GPT2LMHeadModel:
    manifest = ShardStream(data, 1, rank=0, world_size=1).reader.manifest
    config = GPT2Config(
        vocab_size=manifest.tokenizer.vocab_size,
        bos_token_id=manifest.tokenizer.bos_id,
        eos_token_id=manifest.tokenizer.eos_id,
        n_positions=manifest.settings.max_seq_len,
        n_embd=64,
        n_layer=2,
        n_head=2,
        attn_pdrop=0.0,
    )
    torch.manual_seed(0)
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model
