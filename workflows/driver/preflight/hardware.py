"""Facts about this machine. Nothing here takes memory on a GPU."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from workflows.core.folder import nearest_existing

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# By CUDA's major version.
LEAST_DRIVER = {"12": 525, "13": 580}
OLDER_TORCH = "An older torch may do: remove .venv, and run make with CONSTRAINTS=.ci/constraints/oldest.txt"


@dataclass(frozen=True)
class Gpu:
    name: str
    total: int
    free: int


@dataclass(frozen=True)
class Disk:
    identity: int
    free: int


def gpus() -> list[Gpu]:
    """Those that PyTorch can use, in its order."""
    if not torch.cuda.is_available():
        return []
    free = _free_by_uuid()
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [Gpu(card.name, card.total_memory, free.get(f"GPU-{card.uuid}", card.total_memory)) for card in cards]


def _free_by_uuid() -> dict[str, int]:
    """Asking torch would leave a context of this process on every card. Without nvidia-smi, cards count as idle."""
    rows = (line.partition(", ") for line in _nvidia_smi("uuid,memory.free"))
    return {uuid: int(mebibytes) * 2**20 for uuid, _, mebibytes in rows if mebibytes.isdigit()}


def _nvidia_smi(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def why_unusable() -> str | None:
    """PyTorch lists a card that is older than all its kernels, and fails only at the first of them."""
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    for index in range(torch.cuda.device_count() if built else 0):
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor < min(built):
            return (
                f"it is sm_{major}{minor}, and torch {torch.__version__} needs sm_{min(built)} or later. {OLDER_TORCH}"
            )
    return None


def why_no_gpu() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return "this build of PyTorch has no CUDA"
    driver = next(iter(_nvidia_smi("driver_version")), "")
    release = driver.partition(".")[0]
    cuda = torch.version.cuda or ""
    least = LEAST_DRIVER.get(cuda.partition(".")[0], 0)
    if release.isdecimal() and int(release) < least:
        return (
            f"the NVIDIA driver is {driver}, and torch {torch.__version__} is built for CUDA {cuda}, which needs "
            f"{least} or later. {OLDER_TORCH}"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"PyTorch finds none with CUDA_VISIBLE_DEVICES={visible!r}"
    return "PyTorch finds none; see what nvidia-smi says"


def host_memory() -> int:
    """The computer's, or its container's if that is less."""
    total: int = psutil.virtual_memory().total
    try:
        return min(total, int(CGROUP_LIMIT.read_text()))
    except (OSError, ValueError):
        return total


def disk(path: Path) -> Disk:
    """The file system that `path` lies on, or would."""
    existing = nearest_existing(path.resolve())
    return Disk(existing.stat().st_dev, shutil.disk_usage(existing).free)
