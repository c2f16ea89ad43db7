#!/bin/bash
# From the checkout, after `make install`: sbatch docs/distil.sbatch +recipe=kandinsky5 scale=full [KEY=VALUE ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Each GPU gets a task of Slurm's, which is one rank. They meet on the first node, where rank 0 is.
export LOCAL_WORLD_SIZE=$SLURM_GPUS_ON_NODE
export WORLD_SIZE=$((SLURM_JOB_NUM_NODES * LOCAL_WORLD_SIZE))
MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_ADDR MASTER_PORT=${PORT:-29500}
cores=$((SLURM_CPUS_PER_TASK / LOCAL_WORLD_SIZE))
export SLURM_CPUS_PER_TASK=$((cores > 0 ? cores : 1))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}

# scancel signals the running step, and not this script. srun itself would answer SIGTERM by killing the step.
out_of_time=
trap 'out_of_time=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Rank 0 writes the verdict after the others have left, so their leaving must not end it.
srun --ntasks="$WORLD_SIZE" --ntasks-per-node="$LOCAL_WORLD_SIZE" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  --distribution=block --kill-on-bad-exit=0 --wait=0 \
  bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' rank \
  "${PYTHON:-.venv/bin/python}" -m workflows.e2e resume=true distributed.shard_size="$LOCAL_WORLD_SIZE" "$@" &
step=$!

wait $step
status=$?
if [ -n "$out_of_time" ]; then
  wait $step  # The signal cut the first wait short.
  status=$?
  [ $status -le 2 ] || exec scontrol requeue "$SLURM_JOB_ID"  # Up to 2, the run had come to its end.
fi
exit $status
