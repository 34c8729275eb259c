#!/bin/bash
# Slurm: train on several nodes, and requeue the job if it is preempted or runs out of time.
# This script has been tested on one node only, and not on a cluster.
#
#   sbatch --nodes 2 slurm.sh fsdp2.yaml sft --config my_run.yaml
#
# All nodes must see the same output folder. A requeued job runs the same command again, which resumes the run.
#SBATCH --job-name=finetune
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-gpu=64G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

# srun, below, starts this script again on each node with --on-node. This part starts that node's workers.
if [ "${1:-}" = --on-node ]; then
  config=$2 recipe=$3
  shift 3
  # Preemption also signals the launcher. By default it would kill its workers 30 seconds later, even during a save.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-86400}
  trap '' USR1  # The launcher inherits this, and so ignores USR1. The workers set their own handler.
  accelerate launch --config_file "$config" --num_machines "$SLURM_NNODES" --machine_rank "$SLURM_NODEID" \
    --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) --main_process_ip "$MASTER_ADDR" \
    --main_process_port "$MASTER_PORT" --deepspeed_multinode_launcher standard -m "recipes.$recipe" "$@" &
  launcher=$!
  trap 'pkill -USR1 -P $launcher || true' USR1 TERM
  while kill -0 $launcher 2>/dev/null; do wait $launcher || true; done
  wait $launcher
  exit
fi

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}  # Jobs may share a node.
# In a job array, one task's job id is also the id of the array. Using that id would signal and requeue all tasks.
job=$SLURM_JOB_ID
if [ -n "${SLURM_ARRAY_JOB_ID:-}" ]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi
stopped=
trap 'stopped=yes; scancel --signal=USR1 "$job.0"' USR1
trap 'scancel --signal=USR1 "$job.0"' TERM
# The script is passed as text, because Slurm's copy of it exists only on the first node.
# Since Slurm 22.05, srun doesn't inherit the job's --cpus-per-task.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit bash -c "$(cat "$0")" slurm.sh --on-node "$@" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step || true; done
status=0
wait $step || status=$?
# Requeue explicitly. Before version 24.05, Slurm doesn't requeue a preempted job that ends within its grace time.
if [ $status -ne 0 ] && [[ -n $stopped || $(scontrol show job "$job") =~ JobState=RUNNING.*\ PreemptTime=[0-9] ]]; then
  scontrol requeue "$job"
fi
exit $status
