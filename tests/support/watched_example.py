"""Run an example unchanged, and note which process maps which file and which rows each rank receives.

watched_example.py LOG_FOLDER EXAMPLE [ARGUMENTS]
"""

import itertools
import json
import os
import runpy
import signal
import sys

import torch
from transformers import GPT2LMHeadModel

import gloo_exit  # noqa: F401
from batches import numbers
from shardmill.loader import reader

_, folder, *sys.argv = sys.argv


def note(kind, text):
    with open(f"{folder}/{kind}-{os.getpid()}.log", "a") as file:
        print(text, file=file)


class WatchedShard(reader.Shard):
    def __init__(self, data, path, file, schema):
        note("files", file.path)
        super().__init__(data, path, file, schema)


reader.Shard = WatchedShard


def watch_model(module, args, kwargs, output):
    """What the model trains on, whatever a framework did to the batches on their way."""
    if isinstance(module, GPT2LMHeadModel) and module.training:
        note(f"rows-{os.environ.get('RANK', 0)}", json.dumps(numbers({"input_ids": kwargs["input_ids"]})))
        if next(steps) == int(os.environ.get("KILL_AT_STEP", 0)):
            os.kill(os.getpid(), signal.SIGKILL)


steps = itertools.count(1)
torch.nn.modules.module.register_module_forward_hook(watch_model, with_kwargs=True)
runpy.run_path(sys.argv[0], run_name="__main__")
