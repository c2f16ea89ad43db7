"""What is set for the whole process: speed, exactness, and what a signal from a pre-empted machine does."""

import ctypes
import gc
import os
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

RESUME = "Run the same command with resume=true to continue."
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@cache
def _set_imports_aside() -> None:
    """Every release of a model collects garbage, which would walk a million objects of the libraries each time."""
    gc.collect()
    gc.freeze()


def tune(device: torch.device, dtype: str, threads: int, deterministic: bool = False) -> None:
    _set_imports_aside()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first call.
    if deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    if device.type == "cuda":
        # TF32 has ten bits of mantissa, and the mini VAE needs the rest. A bfloat16 run has no such need.
        torch.backends.cudnn.allow_tf32 = dtype != "float32"
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc hands every freed activation back to the kernel, which has to zero it again at the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_MAX, 0)


def now(device: torch.device) -> float:
    """A clock in seconds that waits for the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pageable memory, a copy would first wait for all that the GPU has queued."""
    is_upload = device.type == "cuda" and tensor.is_cpu
    return (tensor.pin_memory() if is_upload else tensor).to(device, non_blocking=is_upload)


def stop_signals() -> list[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    return [each for each in STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]


@contextmanager
def _handling(action: Callable[[str], None]) -> Iterator[None]:
    handled = stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {each: signal.signal(each, lambda number, _: action(signal.Signals(number).name)) for each in handled}
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


@contextmanager
def stop_at_once() -> Iterator[None]:
    def stop(name: str) -> None:
        # Not an Exception, which a library on the way up could take for a failure of its own.
        raise KeyboardInterrupt(name)

    with _handling(stop):
        yield


@contextmanager
def stop_when_ready() -> Iterator[list[str]]:
    """The names of the signals that have come."""
    asked: list[str] = []
    with _handling(asked.append):
        yield asked
