"""Refuse each kind of parallelism under which `ShardTrainer` has not been shown to be right."""

from typing import Any

from shardmill.schemas.errors import ConfigError

_SPLITS = {"tp": "tensor", "cp": "context", "sp": "sequence", "pp": "pipeline", "ep": "expert"}


def require_data_parallel(trainer: Any) -> None:
    """That is one process, DDP or FSDP2."""
    if (gpus := trainer.args.n_gpu) > 1:
        raise ConfigError(
            f"Trainer would split each batch over {gpus} GPUs with DataParallel, which scales the loss "
            f"wrongly or loses rows; start it with torchrun --nproc-per-node {gpus}, or choose one GPU with "
            "CUDA_VISIBLE_DEVICES"
        )
    if kind := _other_kind(trainer):
        raise ConfigError(
            f"ShardTrainer does not run with {kind}, where it cannot vouch that each row is trained on once "
            'and documents stay apart. Use DDP, or FSDP2 (fsdp_config={"version": 2}); or write your own '
            "loop, and give ShardLoader the data-parallel rank and world_size"
        )


def _other_kind(trainer: Any) -> str | None:
    state, model = trainer.accelerator.state, trainer.model
    plans = (
        getattr(state, "parallelism_config", None),
        getattr(getattr(model, "config", None), "distributed_config", None),
    )
    for short, name in _SPLITS.items():
        sizes = [getattr(plan, f"{short}_size", None) for plan in plans]
        sizes += [getattr(model, f"_{short}_size", None), getattr(trainer, f"get_{short}_size", int)()]
        if max(size or 1 for size in sizes) > 1:
            return f"{name} parallelism"
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_enabled and not state.is_fsdp2:
        return "FSDP1"
    kind = state.distributed_type.value
    return None if kind in ("NO", "FSDP") or kind.startswith("MULTI_") else str(kind)
