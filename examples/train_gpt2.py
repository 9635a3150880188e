"""Train a tiny GPT-2 from shards with plain DDP, resume it on any number of ranks, and evaluate it.

python examples/train_gpt2.py out/demo
torchrun --standalone --nproc-per-node 2 examples/train_gpt2.py out/demo --checkpoint out/run
"""

import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from tiny import arguments, start_ranks, tiny_gpt2
from torch.nn.parallel import DistributedDataParallel

from shardmill.loader import ShardLoader


def main() -> None:
    args, device = arguments(__doc__), start_ranks()
    # The loader takes its rank and the world's size from torch.distributed.
    loader = ShardLoader(
        args.data, args.batch_size, num_workers=args.num_workers, endless=True, device=device
    )
    model = tiny_gpt2(args.data).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    path = args.checkpoint and Path(args.checkpoint, "checkpoint.pt")
    if path and path.exists():
        saved = torch.load(path, map_location=device)
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    for step, batch in enumerate(itertools.islice(loader, args.steps - done), done + 1):
        loss = parallel(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if loader.rank == 0:  # The loader's state is the same on every rank.
            print(f"step {step} loss {loss.item():.3f}", flush=True)
            if path and step % args.save_every == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()} | {"step": step}, f"{path}.new"
                )
                os.replace(f"{path}.new", path)

    if any("validation" in reader.manifest.splits for reader in loader.readers):
        loss = evaluate(
            model, ShardLoader(args.data, args.batch_size, split="validation", device=device, shift=True)
        )
        if loader.rank == 0:
            print(f"validation loss {loss:.6f}")


@torch.no_grad()
def evaluate(model: torch.nn.Module, loader: ShardLoader) -> float:
    """A sum over all targets, divided once. A mean of means would depend on the ranks, or be NaN."""
    model.eval()
    totals = torch.zeros(2, dtype=torch.float64, device=model.device)
    for batch in loader:
        targets = batch.pop("targets").flatten()
        logits = model(**batch).logits.flatten(0, 1)
        totals[0] += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        totals[1] += (targets != -100).sum()
    if dist.is_initialized():
        dist.all_reduce(totals)
    return float(totals[0] / totals[1])


if __name__ == "__main__":
    main()
    # Only once the DDP wrapper is gone: if that is the last to let go of a gloo group, it can deadlock.
    if dist.is_initialized():
        dist.destroy_process_group()
