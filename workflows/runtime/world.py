"""The processes of a run. One process is a world of size 1, so callers never branch on it."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from workflows.core.errors import RankLost, RunError, first_line
from workflows.core.torchrun import under_torchrun

T = TypeVar("T")
Item = TypeVar("Item")

# Ranks wait this long while rank 0 works alone: downloading, exporting or sampling a real model takes hours.
SOLO_WORK_TIMEOUT = timedelta(hours=12)

_GROUP_NUMBERS = itertools.count()


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None  # a gloo group of all ranks, for Python objects and checkpoints
    owns_group: bool = True  # False if the default process group was there before this run

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        if self.size > 1:
            with _meeting():
                dist.barrier(self.host_group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with _meeting():
            dist.all_gather_object(values, value, self.host_group)
        return values

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. An error that we can name is raised on every rank, so that none is left waiting."""
        outcome: T | RunError | OSError
        try:
            outcome = work()
        except (RunError, OSError) as error:
            outcome = error
        try:
            outcomes = self.gather(outcome)
        except RankLost:
            if not isinstance(outcome, RunError | OSError):
                raise
            outcomes = [outcome]
        results = []
        for result in outcomes:
            if isinstance(result, RunError | OSError):
                raise result
            results.append(result)
        return results

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its error."""
        by_rank: list[Any] = self.on_all(lambda: work() if self.is_main else None)
        return by_rank[0]

    def share(
        self,
        items: Sequence[Item],
        work: Callable[[Item], T],
        describe: Callable[[Item], str],
        together: int = 1,
        idle: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[Item, T]]:
        """Deal the items out to the ranks. Every rank gets each with its result, in order.

        The ranks meet after each item, so one that dies is missed at once. Each group of `together` neighbours takes
        the same item, and its first gives the result. A rank that is left without one calls `idle`.
        """
        groups, mine = self.size // together, self.rank // together

        def my_part(dealt: Sequence[Item]) -> Any:
            return work(dealt[mine]) if mine < len(dealt) else idle()

        for first in range(0, len(items), groups):
            dealt = items[first : first + groups]
            try:
                results = self.on_all(partial(my_part, dealt))
            except BaseException as error:
                # A rank that is killed says nothing, so the others say what it was at.
                for rank in range(len(dealt) * together if self.size > 1 else 0):
                    error.add_note(f"Rank {rank} was at {describe(dealt[rank // together])}.")
                raise
            yield from zip(dealt, results[::together], strict=False)

    def alone(self) -> "World":
        return World(self.device)

    def disband(self) -> "World":
        """All ranks must call this together: NCCL lets none leave before the last. Each is then a world of its own."""
        if self.size > 1 and dist.is_initialized():
            self.barrier()
            if self.owns_group:
                dist.destroy_process_group()
        return self.alone()


@contextmanager
def _meeting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no class of its own for a closed connection.
        raise RankLost(f"Another rank ended, or cannot be reached: {first_line(error)}") from None


@contextmanager
def join(device_type: str) -> Iterator[World]:
    """Join torchrun's ranks, if there are any. A process group that already exists is used, and left running."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if under_torchrun():  # A process that only starts the ranks must not take memory on a GPU.
            torch.cuda.set_device(device)
    if not under_torchrun() or int(os.environ["WORLD_SIZE"]) == 1:
        yield World(device)
        return
    owns_group = not dist.is_initialized()
    excepthook = sys.excepthook  # torch wraps it each time that it starts a group.
    if owns_group:
        _start_process_group(device_type)
    host_group = dist.new_group(backend="gloo", timeout=SOLO_WORK_TIMEOUT)
    yield World(device, dist.get_rank(), dist.get_world_size(), host_group, owns_group)
    # Not in a `finally`: tearing the group down after an error can wait for ranks that are stuck in a collective.
    if dist.is_initialized():
        dist.destroy_process_group(None if owns_group else host_group)
    sys.excepthook = excepthook


def _start_process_group(device_type: str) -> None:
    """NCCL for tensors on GPUs, and gloo for all else."""
    store, rank, size = _rendezvous()
    # The store outlives a group. Without a prefix of its own, a second group would read the first one's addresses.
    store = dist.PrefixStore(f"distillgate/{next(_GROUP_NUMBERS)}", store)
    if rank == 0:
        store.set("main_is_ready", "")
    store.wait(["main_is_ready"], SOLO_WORK_TIMEOUT)  # Rank 0 may still be finishing the run before.
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


@cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    """The store through which the ranks find each other, this rank, and their number."""
    return next(dist.rendezvous("env://", timeout=dist.default_pg_timeout))
