"""What torchrun, or docs/distil.sbatch, tells its ranks."""

import os

from workflows.core.errors import Refusal


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def local_ranks(nproc: int) -> int:
    """How many of a run's `nproc` ranks are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun() else nproc


def refuse_lone_tasks() -> None:
    """Each task of `srun python` or `mpirun python` would take itself for the whole run."""
    # A batch script has SLURM_NTASKS too, and may well start a single process.
    counts = [os.environ.get(name, "") for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")]
    is_one_of_several = any(count not in ("", "1") for count in counts) or os.environ.get("SLURM_PROCID", "0") != "0"
    if is_one_of_several and not under_torchrun():
        raise Refusal(
            "This is one of several tasks that were started without torchrun, and each would run the whole job.\n"
            "Start one task with distributed.nproc=N, or one torchrun a node: see Slurm in docs/memory.md."
        )
