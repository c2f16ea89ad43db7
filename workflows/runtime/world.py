"""The processes of a run. One process is a world of size 1, so callers never branch on it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from workflows.core.errors import RunError
from workflows.core.torchrun import under_torchrun

T = TypeVar("T")

# Ranks wait this long while rank 0 works alone: downloading, exporting or sampling a real model takes hours.
SOLO_WORK_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.host_group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. An error that we can name is raised on every rank, so that none is left waiting."""
        outcome: T | RunError | OSError
        try:
            outcome = work()
        except (RunError, OSError) as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, RunError | OSError):
                raise result
            results.append(result)
        return results

    def disband(self) -> "World":
        """All ranks must call this together: NCCL lets none leave before the last. Each is then a world of its own."""
        if self.size > 1 and dist.is_initialized():
            self.barrier()
            dist.destroy_process_group()
        return World(self.device)

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its error."""
        return self.on_all(lambda: [work()] if self.is_main else [])[0][0]


@contextmanager
def join(device_type: str) -> Iterator[World]:
    """Join torchrun's process group if there is one: NCCL for tensors on GPUs, gloo for all else."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if under_torchrun():  # A process that only starts the ranks must not take memory on a GPU.
            torch.cuda.set_device(device)
    if not under_torchrun() or int(os.environ["WORLD_SIZE"]) == 1:
        yield World(device)
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo")
    yield World(
        device, dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=SOLO_WORK_TIMEOUT)
    )
    # Not in a `finally`: tearing the group down after an error can wait for ranks that are stuck in a collective.
    if dist.is_initialized():
        dist.destroy_process_group()
