"""What torchrun tells its ranks."""

import os


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def local_ranks(nproc: int) -> int:
    """How many of a run's `nproc` ranks are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun() else nproc
