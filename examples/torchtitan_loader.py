"""A data loader for torchtitan 0.3, which resumes on any data-parallel size.

Put this file beside your torchtitan configuration, and there set

    config.dataloader = ShardmillDataLoader.Config(dataset_path="out/demo")
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.dataloader import BaseDataLoader

from shardmill.loader import ShardLoader


class ShardmillDataLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """`dataset_path` is the folder that `shardmill build` wrote, or its URL."""

        seed: int = 0
        num_workers: int = 0

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        seq_len: int,
        local_batch_size: int,
        **unused: Any,  # The tokenizer, and how often to take a snapshot.
    ) -> None:
        if not config.dataset_path:
            raise ValueError(
                "dataloader.dataset_path is not set; give the folder that `shardmill build` wrote"
            )
        self._loader = ShardLoader(
            config.dataset_path,
            local_batch_size,
            rank=dp_rank,
            world_size=dp_world_size,
            seq_len=seq_len,
            seed=config.seed,
            num_workers=config.num_workers,
            endless=True,
            shift="full",
            isolate_documents=True,  # For the positions, which restart with each document.
        )

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        for batch in self._loader:
            yield {"input": batch["input_ids"], "positions": batch["position_ids"]}, batch["targets"]

    def state_dict(self) -> dict[str, Any]:
        # Every rank has the same key and value, so the checkpoint keeps one copy, which any rank can load.
        return {"shardmill": json.dumps(self._loader.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loader.load_state_dict(json.loads(state_dict["shardmill"]))
