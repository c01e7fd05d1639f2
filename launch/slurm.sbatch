#!/bin/bash
# Submit it from any folder, with the environment that has ds-dflash active:
#   sbatch [--nodes=N ...] slurm.sbatch --config RUN.yaml [section.key=value ...]
# Five minutes before the time limit, and on pre-emption, the job saves and is requeued. On scancel it saves and ends.
#SBATCH --job-name=ds-dflash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Slurm sends SIGTERM to each node's task and to this script, whose end would have the ranks killed as they save.
trap : TERM

srun --kill-on-bad-exit=0 --cpu-bind=none ds-dflash train "$@"
status=$?

# A job that was cancelled, or that Slurm requeues by itself, is no longer in the state RUNNING.
if [ $status -eq 143 ] && [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
