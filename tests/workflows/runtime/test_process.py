"""A run changes settings of the whole process. A notebook that calls it must get its own back."""

import gc
import os
import platform
import signal
import subprocess
import sys
import weakref
from contextlib import suppress

import pytest
import torch

from workflows.core.errors import RunError
from workflows.runtime import process

CPU = torch.device("cpu")
GPU = torch.device("cuda")  # Only flags are set, so none is needed.


def settings():
    return {
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cublas": os.environ.get(process.CUBLAS_VARIABLE),
        "conv": torch.backends.cudnn.conv.fp32_precision,
        "rnn": torch.backends.cudnn.rnn.fp32_precision,
    }


@pytest.mark.parametrize("fails", [False, True])
def test_a_runs_settings_hold_until_it_ends(monkeypatch, fails):
    monkeypatch.delenv(process.CUBLAS_VARIABLE, raising=False)
    before = settings()
    threads = before["threads"] + 1
    with suppress(RunError), process.tuned(GPU, "float32", threads, deterministic=True):
        during = settings()
        allowed_tf32 = torch.backends.cudnn.allow_tf32
        if fails:
            raise RunError("A stage broke.")
    assert (during["threads"], during["deterministic"], during["cublas"]) == (threads, True, ":4096:8")
    assert not allowed_tf32
    assert settings() == before
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_callers_own_choices_come_back(monkeypatch, deterministic):
    monkeypatch.setenv(process.CUBLAS_VARIABLE, ":16:8")
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        before = settings()
        with process.tuned(GPU, "bfloat16", before["threads"], deterministic):
            during = settings()
        assert (during["deterministic"], during["warn_only"]) == (deterministic, False)
        assert (during["cublas"], during["conv"]) == (":16:8", "tf32")
        assert settings() == before
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.allow_tf32 = True


def test_what_the_caller_drops_after_a_run_is_collected():
    model = torch.nn.Identity()
    model.cycle = [model]
    alive = weakref.ref(model)
    with process.tuned(CPU, "float32", torch.get_num_threads()):
        pass
    del model
    gc.collect()
    assert alive() is None


SHARE_GIVEN_BACK = """
import psutil, torch
from workflows.runtime import process

def share_given_back(size=2**28):
    tensor = torch.ones(size, dtype=torch.uint8)
    held = psutil.Process().memory_info().rss
    del tensor
    return (held - psutil.Process().memory_info().rss) / size

with process.tuned(torch.device("cpu"), "float32", torch.get_num_threads()):
    print(share_given_back())
print(share_given_back())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned")
def test_freed_memory_is_kept_in_a_run_and_goes_back_to_the_system_after_it():
    # In this process, the tensor could land in a hole that earlier tests left in the heap, and stay there.
    printed = subprocess.check_output([sys.executable, "-c", SHARE_GIVEN_BACK], text=True)
    during, after = map(float, printed.split())
    assert during < 0.1
    assert after > 0.9


def test_signal_handlers_come_back_after_a_stop():
    before = [signal.getsignal(each) for each in process.STOP_SIGNALS]
    with pytest.raises(KeyboardInterrupt, match="SIGUSR1"), process.stop_at_once():
        with process.stop_when_ready() as asked:
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
    assert asked == ["SIGTERM"]
    assert [signal.getsignal(each) for each in process.STOP_SIGNALS] == before
