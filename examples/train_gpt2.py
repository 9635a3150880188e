"""Train a tiny GPT-2 from shards.

python examples/train_gpt2.py out/demo
torchrun --standalone --nproc-per-node 2 examples/train_gpt2.py out/demo
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

from shardmill.loader import ShardLoader


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny GPT-2 from shards.")
    parser.add_argument("data", help="the folder that `shardmill build` wrote")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--num-workers", type=int, default=2)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    # The loader takes its rank and the world's size from torch.distributed.
    loader = ShardLoader(args.data, args.batch_size, num_workers=args.num_workers, pin_memory=True)
    manifest = loader.reader.manifest

    torch.manual_seed(0)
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
    model = GPT2LMHeadModel(config).to(device)
    model.loss_type = "ForCausalLM"
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    step = 0
    while step < args.steps:
        for batch in loader:  # Each pass is a new epoch, in a new order.
            loss = model(**{name: value.to(device, non_blocking=True) for name, value in batch.items()}).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if not dist.is_initialized() or dist.get_rank() == 0:
                print(f"step {step} loss {loss.item():.3f}", flush=True)
            if step == args.steps:
                break

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
