"""torchdata's StatefulDataLoader, which resumes on the same numbers of ranks and workers.

torchrun --standalone --nproc-per-node 2 examples/with_torchdata.py out/demo --checkpoint out/run
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from tiny import arguments, start_ranks, tiny_gpt2
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

from shardmill.loader import ShardDataset

if __name__ == "__main__":
    args, device = arguments(__doc__), start_ranks()
    dataset = ShardDataset(args.data)
    loader = StatefulDataLoader(dataset, args.batch_size, num_workers=args.num_workers, drop_last=True)
    model = tiny_gpt2(args.data).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts, step, epoch = {"model": model, "optimizer": optimizer, "loader": loader}, 0, 0
    path = args.checkpoint and Path(args.checkpoint, f"rank-{os.environ.get('RANK', 0)}.pt")
    if path and path.exists():
        saved = torch.load(path, map_location="cpu")
        step, epoch = saved["at"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    while step < args.steps:
        dataset.set_epoch(epoch)
        for batch in loader:
            loss = parallel(**{name: value.to(device) for name, value in batch.items()}).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if os.environ.get("RANK", "0") == "0":
                print(f"step {step} loss {loss.item():.3f}")
            if path and step % args.save_every == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()} | {"at": (step, epoch)}, path
                )
            if step == args.steps:
                break
        epoch += 1
    del parallel  # If DDP is the last to let go of a gloo group, it can deadlock.
    if dist.is_initialized():
        dist.destroy_process_group()
