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

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600  # The ranks' time to finish their step and save.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
gpus=$SLURM_GPUS_ON_NODE

# scancel signals the running step, and not this script. srun itself would answer SIGTERM by killing the step.
out_of_time=
trap 'out_of_time=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun "${PYTHON:-.venv/bin/python}" -m torch.distributed.run --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$gpus" \
  --rdzv-backend=c10d --rdzv-endpoint="$head:${PORT:-29500}" --rdzv-id="$SLURM_JOB_ID" \
  -m workflows.e2e resume=true distributed.shard_size="$gpus" "$@" &
step=$!

wait $step
status=$?
if [ -n "$out_of_time" ]; then
  wait $step || exec scontrol requeue "$SLURM_JOB_ID"  # The signal cut the first wait short.
  status=0
fi
exit $status
