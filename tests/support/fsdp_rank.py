"""One rank of a job that trains with ShardTrainer under FSDP2, from the last checkpoint if there is one.

fsdp_rank.py OUT DATASET STEPS accelerate|from_pretrained|"seed + rank"
"""

import json
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import gloo_exit  # noqa: F401
from shardmill.loader import ShardLoader, ShardTrainer
from tiny_models import PLAIN_SGD, settings_for, uneven_model

out, data, steps, way = sys.argv[1:]


def allow_fsdp_on_the_cpu():
    """accelerate turns it on only where there are accelerators, and otherwise falls back to DDP."""
    usual = AcceleratorState.__init__

    def initialize(state, *args, fsdp_plugin=None, **options):
        usual(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = initialize


def main():
    allow_fsdp_on_the_cpu()
    settings = settings_for(
        out,
        max_steps=int(steps),
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="steps" if way == "accelerate" else "no",  # Trainer cannot resume the other.
        save_steps=2,
        **({"fsdp": True, "fsdp_config": {"version": 2}} if way == "accelerate" else {}),
        **PLAIN_SGD,
    )
    loader = ShardLoader(data, 2, isolate_documents=True, seed=settings.process_index if "seed" in way else 0)
    model = uneven_model()
    if way == "from_pretrained":
        model = type(model).from_pretrained(
            Path(out, "start"), distributed_config=DistributedConfig(fsdp_size=2)
        )
    optimizer = torch.optim.SGD, {"lr": settings.learning_rate, "momentum": 0.5}
    trainer = ShardTrainer(model, settings, train_dataset=loader, optimizer_cls_and_kwargs=optimizer)
    taken = []
    trainer.model.register_forward_hook(lambda model, *_: taken.append(model.training))
    trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
    shards = trainer.model.state_dict()
    weights = {name: each.full_tensor() for name, each in shards.items()}
    if loader.rank == 0:
        torch.save(weights, Path(out, "weights.pt"))
        found = {
            "is_sharded": all(isinstance(each, DTensor) for each in shards.values()),
            "steps_taken": sum(taken) // 2,
            "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        }
        Path(out, "found.json").write_text(json.dumps(found))


main()
torch.distributed.destroy_process_group()
