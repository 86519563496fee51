#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --time=10
# Add --nodes and --gpus-per-node as usual. Submit from the folder that holds ddp.py.

MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_ADDR MASTER_PORT=29500

srun whyidle run --out "run-$SLURM_JOB_ID" ddp.py "$@"
