#!/bin/bash
# Slurm: run a sweep as a job array, with one GPU for each trial.
# This script has not been tested on a cluster.
#
#   bash slurm_sweep.sh sft --config my_run.yaml --grid learning_rate=1e-4,3e-4,1e-3
#
# The script checks the trials' settings with a dry run on this machine. It then submits the trials, and one more job
# that ranks them. To resume an interrupted sweep, run the same command again.
#SBATCH --job-name=sweep
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

case ${1:-} in
  --task) exec recipes sweep "${@:2}" --trial "$SLURM_ARRAY_TASK_ID" ;;
  --rank) exec recipes sweep "${@:2}" --overwrite_output_dir false ;;
esac

count=$(recipes sweep "$@" --dry_run | sed -n 's/^That was the first of \([0-9]*\) trials.*/\1/p' | tail -n 1)
array=$(sbatch --parsable --array "0-$((count - 1))" "$0" --task "$@")
sbatch --dependency "afterany:${array%%;*}" "$0" --rank "$@"
