"""Bounded pipelines of threads. Decoders and kernels release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_PIXELS_IN_FLIGHT = 16_000_000


def worker_count(pixels: int) -> int:
    """One for each core this process may use, up to 8, and fewer where frames are large."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, 8, _PIXELS_IN_FLIGHT // pixels))


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """`map` on threads. Item n + workers + 1 is not started until the caller has come back from result n."""
    if workers == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def read_ahead(source: Generator[T, None, None], depth: int) -> Iterator[Iterator[T]]:
    """Run `source` on a thread of its own, starting now, at most `depth` items ahead. Its errors reach the reader."""
    pool = ThreadPoolExecutor(1)
    pending = deque(pool.submit(next, source, None) for _ in range(depth))

    def items() -> Iterator[T]:
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, source, None))
            yield item

    try:
        yield items()
    finally:
        pool.shutdown(cancel_futures=True)
        source.close()
