"""How many threads a rank gets. OpenMP's threads wait for each other, so one too many slows a step several times."""

import os
import sys
import time
from pathlib import Path

import psutil

from workflows.core.logs import counted

CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")
LEAST_SECONDS = 0.2
# A core that others use for less than this share of the time counts as free.
IDLE_SHARE = 0.25


class Load:
    """What other processes make of this one's cores, from now on."""

    def __init__(self) -> None:
        self.cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        self._since, self._before = time.monotonic(), self._used_by_others()

    def busy(self) -> float:
        time.sleep(max(self._since + LEAST_SECONDS - time.monotonic(), 0))
        return max(self._used_by_others() - self._before, 0) / (time.monotonic() - self._since)

    def _used_by_others(self) -> float:
        times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in self.cores)
        return float(sum(each.user + each.nice + each.system for each in times) - sum(os.times()[:4]))


def choose(load: Load, ranks: int, kept: int | None) -> tuple[int, str]:
    """The count for each of this machine's `ranks`, and a sentence that says why. `kept` is the root's."""
    import torch

    most = min(torch.get_num_threads(), _quota())
    if os.environ.get("OMP_NUM_THREADS"):
        count = torch.get_num_threads()
        why = "OMP_NUM_THREADS is set"
    elif kept and kept <= max(most // ranks, 1):
        count = kept
        why = "the root's run began so. OMP_NUM_THREADS changes it"
    else:
        free = max(int(len(load.cores) - load.busy() + IDLE_SHARE), 0)
        count = max(min(free, most) // ranks, 1)
        why = f"{free} of {len(load.cores)} cores are free. OMP_NUM_THREADS changes it"
    each = " for each rank" if ranks > 1 else ""
    return count, f"Using {counted(count, 'thread')}{each}: {why}."


def _quota() -> int:
    """How many cores a container may keep busy."""
    text = CGROUP_QUOTA.read_text() if CGROUP_QUOTA.exists() else ""
    quota, _, period = text.partition(" ")
    return int(quota) // int(period) if quota.isdigit() else sys.maxsize
