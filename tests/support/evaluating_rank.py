"""One rank of a job that trains and evaluates with ShardTrainer, and then probes a sharded model.

evaluating_rank.py OUT DATASET DATASET
"""

import json
import sys
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gloo_exit  # noqa: F401
from shardmill.loader import ShardLoader, ShardTrainer
from shardmill.loader.trainers.isolation import mixes_documents
from tiny_models import settings_for, tiny_model, uneven_model

out, first, second = sys.argv[1:]


def count_rows(found):
    assert len(found.predictions) == len(found.label_ids)
    return {"rows": len(found.label_ids), "labels": int((found.label_ids != -100).sum())}


def main():
    settings = settings_for(out, learning_rate=0.0, eval_strategy="steps", eval_steps=2)
    held_out = {
        "lone": ShardLoader(first, 1, split="validation"),
        "mixed": ShardLoader({first: 9, second: 1}, 3, split="validation", with_ids=True),
        "flat": ShardLoader(first, 4, split="validation", seq_len=16, isolate_documents=True, flatten=True),
    }
    loader = ShardLoader(first, 2, isolate_documents=True)
    trainer = ShardTrainer(
        uneven_model(), settings, train_dataset=loader, eval_dataset=held_out, compute_metrics=count_rows
    )
    trainer.train()
    found = {name: value for entry in trainer.state.log_history for name, value in entry.items()}

    mesh = init_device_mesh("cpu", (loader.world_size,))
    for kind in ("llama", "mpt"):
        model = fully_shard(tiny_model(kind), mesh=mesh)
        found[kind] = mixes_documents(model, loader.collator, 258, torch.device("cpu"))
        model(**next(iter(loader))).loss.backward()
    Path(out, f"rank-{loader.rank}.json").write_text(json.dumps(found))


main()
torch.distributed.destroy_process_group()
