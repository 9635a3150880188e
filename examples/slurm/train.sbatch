#!/usr/bin/env bash
# Run a Python training script with one rank for each task, in the environment that torchrun would give it.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 \
#       examples/slurm/train.sbatch examples/train_gpt2.py out/web --steps 1000 --checkpoint out/run
#
# The arguments are those of `python`. Submit it with shardmill's environment active.
#
#SBATCH --job-name=shardmill-train
#SBATCH --cpus-per-task=3
#SBATCH --mem-per-cpu=4G
#SBATCH --time=4:00:00
set -euo pipefail

# This script runs on the job's first node, as rank 0 will. A free port lets jobs share that node.
MASTER_ADDR=$(hostname)
MASTER_PORT=$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
export MASTER_ADDR MASTER_PORT
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

run_rank() {
    local tasks_on_this_node=(${SLURM_GTIDS//,/ })
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_STEP_NUM_TASKS
    export LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=${#tasks_on_this_node[@]}
    exec python "$@"
}
export -f run_rank

# If one rank fails, the others would wait for it. Some versions of srun do not inherit --cpus-per-task.
srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'run_rank "$@"' bash "$@"
