"""Run the CUDA tests, then measure the share of each training step that the GPU waits for data.

make gpu
make gpu ARGS=--device=cpu    # a rehearsal with a tiny model, which says nothing about a GPU
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from random_shards import write_random_shards
from shardmill.loader import ShardLoader

ROOT = Path(__file__).parent.parent
AIM, WARM_UP_STEPS = 0.01, 10

Batch = dict[str, Any]


class Size(NamedTuple):
    layers: int
    heads: int
    vocab_size: int
    seq_len: int
    batch_size: int
    steps: int


# The loader looks up 1,024 rows at a time, so these steps include two of those pauses.
SIZES = {"cuda": Size(12, 12, 32_000, 1024, 8, 256), "cpu": Size(1, 1, 256, 16, 2, 5)}


class Timing(NamedTuple):
    step_ms: float
    """The mean."""
    waiting: float
    """As a share of all the time."""
    longest_wait_ms: float


class HostEvent:
    """A CUDA event's stand-in for the CPU, where work is done once it has been asked for."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later._seconds - self._seconds)


def time_steps(
    batches: Iterable[Batch], train: Callable[[Batch], None], steps: int, new_event: Callable[[], Any]
) -> Timing:
    """A wait runs from the end of one step's work to when the next batch is usable, both on the GPU's clock.

    The host's clock would mislead: the host runs ahead, so its time in the loader may cost the GPU nothing,
    and a copy that it only queued may cost much. Nothing here makes the host wait before the end.
    """
    coming = iter(batches)
    for batch in itertools.islice(coming, WARM_UP_STEPS):
        train(batch)
    ready, done = [new_event() for _ in range(steps)], [new_event() for _ in range(steps + 1)]
    done[0].record()
    for step in range(steps):
        batch = next(coming)
        ready[step].record()
        train(batch)
        done[step + 1].record()
    done[-1].synchronize()
    waits = [before.elapsed_time(after) for before, after in zip(done, ready, strict=False)]
    total = done[0].elapsed_time(done[-1])
    return Timing(total / steps, sum(waits) / total, max(waits))


def measure(data: Path, device: torch.device, size: Size) -> None:
    config = LlamaConfig(
        vocab_size=size.vocab_size,
        hidden_size=64 * size.heads,
        intermediate_size=192 * size.heads,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        use_cache=False,
    )
    on_gpu, model = device.type == "cuda", LlamaForCausalLM(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=on_gpu)
    in_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    new_event = (lambda: torch.cuda.Event(enable_timing=True)) if on_gpu else HostEvent

    def train(batch: Batch) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def loader(**options: Any) -> ShardLoader:
        return ShardLoader(data, size.batch_size, rank=0, world_size=1, endless=True, **options)

    def moved(batch: Batch) -> Batch:
        return {name: rows.to(device) for name, rows in batch.items()}

    feeds = {
        "one batch, kept there": lambda: itertools.repeat(moved(next(iter(loader())))),
        "with device=": lambda: loader(device=device),
        "without, then .to()": lambda: map(moved, loader()),
    }
    # Reading the loss stops the host until the step is done, so the GPU then waits for all that follows.
    steps = {"no": train, "yes": lambda batch: train(batch).item()}
    print(
        f"{torch.cuda.get_device_name(device) if on_gpu else 'A rehearsal on the CPU'}, torch "
        f"{torch.__version__}: {model.num_parameters():,} parameters, "
        f"{'bfloat16' if in_bfloat16 else 'float32'}, "
        f"{size.steps} steps of {size.batch_size} x {size.seq_len:,} tokens\n\n"
        f"{'Batches':<24}{'Reads the loss':>14}{'Step, ms':>11}{'Waiting':>10}{'Longest wait, ms':>19}"
    )
    worst = 0.0
    for (reads_loss, step), (name, feed) in itertools.product(steps.items(), feeds.items()):
        step_ms, waiting, longest = time_steps(feed(), step, size.steps, new_event)
        print(f"{name:<24}{reads_loss:>14}{step_ms:>11.2f}{waiting:>10.2%}{longest:>19.2f}", flush=True)
        if name == "with device=":
            worst = max(worst, waiting)
    if on_gpu:
        verdict = "met" if worst < AIM else "MISSED"
        print(f"\nWith device=, the GPU waits {worst:.2%} of the time. The aim, {AIM:.0%}, is {verdict}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--batch-size", type=int, help="lower it if the GPU runs out of memory")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} in {sys.executable} finds no CUDA device; name another Python, as in "
            "`make gpu PYTHON=python3.12`, or rehearse with `make gpu ARGS=--device=cpu`"
        )
    size = SIZES[args.device]
    size = size._replace(batch_size=args.batch_size or size.batch_size)

    # tests/conftest.py imports the builder, and pyproject.toml sets an option of pytest-timeout.
    pytest = ["-m", "pytest", "-q", "--noconftest", "-W", "ignore:Unknown config option", "tests/gpu"]
    variables = {"SHARDMILL_TEST_DEVICE": args.device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    tests = subprocess.run([sys.executable, *pytest], cwd=ROOT, env=os.environ | variables)
    with tempfile.TemporaryDirectory() as folder:
        data = write_random_shards(Path(folder), 8, 1024, size.seq_len, size.vocab_size)
        measure(data, torch.device(args.device), size)
    if tests.returncode:
        sys.exit("The tests above failed.")


if __name__ == "__main__":
    main()
