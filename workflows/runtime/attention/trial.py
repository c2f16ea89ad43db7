"""Compiles and checks the Triton kernel in a process of its own, so that the caller takes no memory on a GPU."""

import os
import subprocess
import sys

import torch

from workflows.core.errors import RunError
from workflows.runtime.attention import qat


def fault(device: str, dtype: str, head_dim: int) -> str | None:
    command = [sys.executable, "-P", "-m", __name__, device, dtype, str(head_dim)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    if not done.returncode:
        return None
    said = done.stdout.strip() or f"The Triton kernel's check ended with {done.returncode}: {done.stderr[-500:]}"
    return f"{said}\nTriton needs a C compiler, and Python's C headers (python3-dev)."


if __name__ == "__main__":
    try:
        qat.checked_triton(torch.device(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3]))
    except RunError as error:
        print(error)
        sys.exit(1)
