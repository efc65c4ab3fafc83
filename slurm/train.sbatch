#!/usr/bin/env bash
# Train on one node or many. The arguments are those of `bundlerec train`.
#
#   sbatch --account=A --partition=P --nodes=4 --gpus-per-node=8 slurm/train.sbatch data=youshu out=runs/a
#
# Before the time limit, or when preempted, the job saves a checkpoint, is requeued, and goes on from it.
#SBATCH --job-name=bundlerec
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
source "${BUNDLEREC_HOME:-$SLURM_SUBMIT_DIR}/slurm/job.sh"

on_nodes train "$@"
