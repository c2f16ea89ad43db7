"""Compiles and checks the Triton kernel in a process of its own, so that the caller takes no memory on a GPU."""

import os
import subprocess
import sys

import torch

from workflows.core.errors import RunError
from workflows.runtime.attention import qat


def fault(device: str, dtype: str, head_dim: int) -> str | None:
    """Why the kernel cannot be used, or None if it runs and agrees with the PyTorch version."""
    command = [sys.executable, "-P", "-m", __name__, device, dtype, str(head_dim)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode == 0:
        return None
    message = done.stdout.strip() or f"The Triton kernel's check ended with {done.returncode}: {done.stderr[-500:]}"
    return f"{message}\nTriton needs a C compiler, and Python's C headers (python3-dev)."


def _main(device: str, dtype: str, head_dim: str) -> int:
    try:
        qat.checked_triton(torch.device(device), getattr(torch, dtype), int(head_dim))
    except RunError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
