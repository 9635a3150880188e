"""torch.distributed.checkpoint, to which the loader is one more Stateful.

torchrun --standalone --nproc-per-node 2 examples/with_distributed_checkpoint.py out/demo --checkpoint out/run
"""

import itertools
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny import arguments, start_ranks, tiny_gpt2
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from shardmill.loader import ShardLoader

if __name__ == "__main__":
    args, device = arguments(__doc__), start_ranks()
    loader = ShardLoader(
        args.data, args.batch_size, num_workers=args.num_workers, endless=True, device=device
    )
    model = tiny_gpt2(args.data).to(device)
    model = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def everything(model: torch.nn.Module, step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments, "loader": loader, "step": step}

    done = 0
    if args.checkpoint and os.path.exists(args.checkpoint):
        saved = everything(model, 0)
        dcp.load(saved, checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["weights"], optim_state_dict=saved["moments"])
        done = saved["step"]

    for step, batch in enumerate(itertools.islice(loader, args.steps - done), done + 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if loader.rank == 0:
            print(f"step {step} loss {loss.item():.3f}")
        if args.checkpoint and step % args.save_every == 0:
            dcp.save(everything(model, step), checkpoint_id=args.checkpoint)
    del model  # If DDP is the last to let go of a gloo group, it can deadlock.
    if dist.is_initialized():
        dist.destroy_process_group()
