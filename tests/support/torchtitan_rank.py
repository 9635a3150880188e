"""One rank that uses the example's loader as torchtitan's trainer does, and notes its batches.

torchtitan_rank.py FOLDER DATASET BATCH_SIZE STEPS
"""

import itertools
import json
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan_loader import ShardmillDataLoader

import gloo_exit  # noqa: F401

folder, dataset, batch_size, steps = sys.argv[1:]
dist.init_process_group("gloo")
loader = ShardmillDataLoader.Config(dataset_path=dataset).build(
    dp_world_size=dist.get_world_size(),
    dp_rank=dist.get_rank(),
    tokenizer=None,
    seq_len=16,
    local_batch_size=int(batch_size),
    snapshot_every_n_steps=None,
)
assert isinstance(loader, BaseDataLoader)
checkpoint = Path(folder, "checkpoint")
if checkpoint.exists():
    dcp.load({"dataloader": loader}, checkpoint_id=checkpoint)
batches = [
    {name: rows.tolist() for name, rows in (inputs | {"labels": labels}).items()}
    for inputs, labels in itertools.islice(loader, int(steps))
]
dist.barrier()
dcp.save({"dataloader": loader}, checkpoint_id=checkpoint)
Path(folder, f"batches-{dist.get_rank()}.json").write_text(json.dumps(batches))
dist.destroy_process_group()
