"""JAX, from `ShardStream`. It trains a model that guesses each token from the one before, and needs no torch.

python examples/with_jax.py out/demo --checkpoint out/run

For two processes, start this twice, with 0 and with 1 as N:

python examples/with_jax.py out/demo --coordinator 127.0.0.1:7700 --processes 2 --process N
"""

import argparse
import itertools
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardmill.loader import ShardStream

WIDTH, LEARNING_RATE, IGNORED = 32, 1.0, -1

Weights = dict[str, jax.Array]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder that `shardmill build` wrote, or its URL")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument(
        "--batch-size", type=int, default=1, help="for each process; a multiple of its devices"
    )
    parser.add_argument("--checkpoint", help="a folder to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0)
    return parser.parse_args()


def mean_loss(weights: Weights, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    chances = jax.nn.log_softmax(weights["embedding"][inputs] @ weights["output"])
    chosen = jnp.take_along_axis(chances, targets[..., None], axis=-1)[..., 0]
    return -jnp.mean(chosen, where=targets != IGNORED)


@jax.jit
def train_step(weights: Weights, inputs: jax.Array, targets: jax.Array) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(mean_loss)(weights, inputs, targets)
    return jax.tree.map(lambda weight, gradient: weight - LEARNING_RATE * gradient, weights, gradients), loss


def main() -> None:
    args = arguments()
    if args.coordinator:
        # On Slurm or a TPU pod, `initialize()` can find all this out by itself.
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    # The stream takes its rank and the world's size from jax.distributed. With shift="full" every batch has
    # the shape (batch_size, max_seq_len), so the step is compiled once.
    stream = ShardStream(args.data, args.batch_size, endless=True, shift="full", ignore_index=IGNORED)

    vocab_size, done = stream.reader.manifest.tokenizer.vocab_size, 0
    weights = {
        "embedding": np.random.default_rng(0).standard_normal((vocab_size, WIDTH), np.float32),
        "output": np.zeros((WIDTH, vocab_size), np.float32),
    }
    path = args.checkpoint and Path(args.checkpoint, "checkpoint.npz")
    if path and path.exists():
        with np.load(path) as saved:
            weights, done = {name: saved[name] for name in weights}, int(saved["step"])
            stream.load_state_dict(json.loads(saved["stream"].item()))

    mesh = Mesh(np.array(jax.devices()), "data")
    weights = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec()), weights)
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    for step, batch in enumerate(itertools.islice(stream, args.steps - done), done + 1):
        # Each process gives its own rows, and JAX sees one global batch.
        local = batch["input_ids"].astype(np.int32), batch["targets"].astype(np.int32)
        weights, loss = train_step(weights, *jax.make_array_from_process_local_data(by_rows, local))
        if stream.rank == 0:  # The stream's state is the same in every process.
            print(f"step {step} loss {float(loss):.6f}", flush=True)
            if path and step % args.save_every == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                np.savez(f"{path}.new.npz", **weights, step=step, stream=json.dumps(stream.state_dict()))
                os.replace(f"{path}.new.npz", path)
    jax.block_until_ready(weights)


if __name__ == "__main__":
    main()
