"""Process-wide settings for speed and exactness."""

import ctypes
import gc
import platform
from functools import cache

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@cache
def _set_imports_aside() -> None:
    """Every release of a model collects garbage, which would walk a million objects of the libraries each time."""
    gc.collect()
    gc.freeze()


def tune(device: torch.device, dtype: str) -> None:
    _set_imports_aside()
    if device.type == "cuda":
        # TF32 has ten bits of mantissa, and the mini VAE needs the rest. A bfloat16 run has no such need.
        torch.backends.cudnn.allow_tf32 = dtype != "float32"
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc hands every freed activation back to the kernel, which has to zero it again at the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_MAX, 0)
