#!/bin/bash
# An example, which has not been run under Slurm. Submit it from the repository's root, with the environment active:
#   sbatch launch/slurm.sbatch --config RUN.yaml [section.key=value ...]
# Five minutes before the time limit the job saves and exits. Submitting it again resumes.
#SBATCH --job-name=ds-dflash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
set -euo pipefail

hostfile="$PWD/slurm-$SLURM_JOB_ID.hostfile"
trap 'rm -f "$hostfile"' EXIT
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
printf "%s slots=$SLURM_GPUS_ON_NODE\n" "${hosts[@]}" > "$hostfile"

# Slurm signals each host's task, so that is a shell which passes the signal on to the ranks: the launcher's
# grandchildren. If the launcher died of it, Slurm would end the ranks before they had saved.
srun --kill-on-bad-exit=0 bash -c '
  (trap "" USR1; exec deepspeed --node_rank "$SLURM_NODEID" "$@") &
  runner=$!
  stop() { kill -USR1 $(pgrep --parent "$(pgrep --parent $runner)"); }
  trap stop USR1
  until wait $runner; do
    status=$?
    kill -0 $runner 2> /dev/null || exit $status
  done
' task --hostfile "$hostfile" --no_ssh --master_addr "${hosts[0]}" --master_port $((20000 + SLURM_JOB_ID % 10000)) \
  launch/train.py "$@"
