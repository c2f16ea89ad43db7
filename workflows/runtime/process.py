"""What is set for the whole process: speed, exactness, and what a signal from a pre-empted machine does."""

import ctypes
import gc
import os
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from workflows.core.environment import changed_environment

RESUME = "Run the same command with resume=true to continue."
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
CUBLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4


@contextmanager
def tuned(device: torch.device, dtype: str, threads: int, deterministic: bool = False) -> Iterator[None]:
    """Set the process up for a run, and afterwards give the caller its own settings back."""
    with ExitStack() as stack:
        stack.enter_context(_existing_objects_frozen())
        stack.enter_context(_threads(threads))
        stack.enter_context(_determinism(deterministic))
        if device.type == "cuda":
            # TF32 has ten bits of mantissa, and the mini VAE needs the rest. A bfloat16 run has no such need.
            stack.enter_context(_cudnn_tf32(allowed=dtype != "float32"))
        elif platform.libc_ver()[0] == "glibc":
            stack.enter_context(_freed_memory_kept())
        yield


@contextmanager
def _existing_objects_frozen() -> Iterator[None]:
    """Every release of a model collects garbage, which would walk a million objects of the libraries each time."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _determinism(enabled: bool) -> Iterator[None]:
    was_enabled = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    if not enabled and not was_enabled:  # Setting the flag imports torch's compiler, which takes seconds.
        yield
        return
    variables = {}
    if enabled and CUBLAS_VARIABLE not in os.environ:
        variables[CUBLAS_VARIABLE] = ":4096:8"  # cuBLAS reads it at its first call.
    with changed_environment(variables):
        torch.use_deterministic_algorithms(enabled)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_enabled, warn_only=only_warned)


@contextmanager
def _cudnn_tf32(allowed: bool) -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    # `allow_tf32` sets both of these. Reading it raises if the caller has set them apart.
    conv = cudnn.conv.fp32_precision
    rnn = cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        cudnn.allow_tf32 = conv == "tf32"
        cudnn.conv.fp32_precision = conv
        cudnn.rnn.fp32_precision = rnn


@contextmanager
def _freed_memory_kept() -> Iterator[None]:
    """By default glibc hands every freed activation back to the kernel, which has to zero it again at the next step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(M_MMAP_MAX, 0)
    try:
        yield
    finally:
        # glibc cannot report its settings, and stops adapting its thresholds once any is set. So it gets its default
        # count, and the highest thresholds that it would reach by itself.
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)


def now(device: torch.device) -> float:
    """A clock in seconds that waits for the device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pageable memory, a copy would first wait for all that the GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def stop_signals() -> list[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    return [each for each in STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]


@contextmanager
def _handling(action: Callable[[str], None]) -> Iterator[None]:
    """Call `action` with the name of each stop signal that comes."""

    def handle(number: int, frame: object) -> None:
        action(signal.Signals(number).name)

    previous = {}
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler.
        for each in stop_signals():
            previous[each] = signal.signal(each, handle)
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


def free_on_device(device: torch.device) -> int | None:
    """Bytes. A CPU has no memory apart from the host's."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
