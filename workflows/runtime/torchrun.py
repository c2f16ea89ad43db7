"""What torchrun tells its ranks. It imports no torch, so composing a config stays quick."""

import os


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ
