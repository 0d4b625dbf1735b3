#!/usr/bin/env bash
# Train on several nodes:  sbatch --nodes=4 examples/slurm.sbatch CONFIG parallel.ep=8 ...
# Submit it from the project's environment. run.dir must be on storage that all nodes share.
# Ten minutes before its time limit the job saves and ends. The same command resumes, also on another number of nodes.
#SBATCH --job-name=ernie
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=B:USR1@600
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The warning goes to this node's ranks, which tell the others. torchrun itself would give them only 30 s to save.
warn_ranks() {
  pkill -USR1 --parent "$(pgrep -d, --full -- "--rdzv-id=$SLURM_JOB_ID ")" --full -- "-u -m megatron_ernie" || true
}
trap warn_ranks USR1

# One torchrun for each node, which starts one rank for each GPU. Ranks 0 to 7 are then on one node, and so on.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" \
  -m megatron_ernie train "$@" &

# The warning ends the first wait early.
wait $! || wait $!
