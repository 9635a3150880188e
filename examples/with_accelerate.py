"""accelerate.

torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py out/demo --checkpoint out/run
"""

import itertools
import os

import torch
from accelerate import Accelerator
from tiny import arguments, tiny_gpt2

from shardmill.loader import ShardLoader

if __name__ == "__main__":
    args = arguments(__doc__)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = tiny_gpt2(args.data)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)
    loader = ShardLoader(
        args.data, args.batch_size, num_workers=args.num_workers, endless=True, device=accelerator.device
    )
    # `prepare` leaves the loader as it is, so nothing shards it again. It needs no `skip_first_batches`.
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(schedule, loader)
    if args.checkpoint and os.path.exists(args.checkpoint):
        accelerator.load_state(args.checkpoint)

    for batch in itertools.islice(loader, args.steps - schedule.last_epoch):
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        accelerator.print(f"step {schedule.last_epoch} loss {loss.item():.3f}")
        if args.checkpoint and schedule.last_epoch % args.save_every == 0:
            accelerator.save_state(args.checkpoint)
    accelerator.end_training()
