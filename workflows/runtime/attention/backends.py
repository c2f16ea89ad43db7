"""The table of backends. Each entry returns its kernel for a target, or says why it cannot run there."""

import functools
import importlib
import importlib.metadata
import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from packaging.version import Version

from workflows.core.errors import Refusal, suggest
from workflows.runtime.attention import external, qat
from workflows.runtime.attention.external import Attend

TRITON = "the Triton kernel"
HALF_PRECISION = (torch.bfloat16, torch.float16)
CONSUMER_BLACKWELL = (120, 121)
DATACENTRE_BLACKWELL = (100, 103)


class Unavailable(Exception):
    """The message is a clause that completes "it is unavailable: ..."."""


@dataclass(frozen=True)
class Kernel:
    attend: Attend
    description: str  # completes "it runs ..."
    uses_triton: bool = False


@dataclass(frozen=True)
class Target:
    """The device, dtype and head size that a kernel must support."""

    device_type: str
    sm: int | None  # 90 on an H100; None on anything but an NVIDIA GPU
    dtype: torch.dtype
    head_dim: int

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype, head_dim: int) -> "Target":
        if device.type != "cuda":
            return cls(device.type, None, dtype, head_dim)
        if torch.version.hip:
            return cls("an AMD GPU", None, dtype, head_dim)
        major, minor = torch.cuda.get_device_capability(device)
        return cls("cuda", 10 * major + minor, dtype, head_dim)

    @property
    def device(self) -> str:
        return f"sm_{self.sm}" if self.sm else self.device_type

    def need_ampere(self) -> None:
        if self.sm is None or self.sm < 80:
            raise Unavailable(f"it needs an NVIDIA GPU of sm_80 or later, and the device is {self.device}")

    def need_one_of(self, architectures: Collection[int]) -> None:
        if self.sm not in architectures:
            listed = ", ".join(f"sm_{sm}" for sm in architectures)
            raise Unavailable(f"it runs only on {listed}, and the device is {self.device}")

    def need_half_precision(self) -> None:
        if self.dtype not in HALF_PRECISION:
            raise Unavailable(f"it needs bfloat16 or float16, and the model computes in {self.dtype}")

    def need_head_dim(self, supported: Collection[int]) -> None:
        if self.head_dim not in supported:
            raise Unavailable(f"it has no kernel for head size {self.head_dim}")


def _require_import(module: str, name: str, package: str, at_least: str | None = None) -> Any:
    """`module.name`. `package` is the distribution that provides it, and `at_least` its lowest usable version."""
    try:
        found = getattr(importlib.import_module(module), name)
        version = importlib.metadata.version(package) if at_least else ""
    except Exception as error:  # An extension built for another torch fails in many ways.
        # Only the module or one of its parents counts. A missing dependency means a broken install.
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise Unavailable(f"{package} is not installed") from error
        raise Unavailable(f"{package} does not import ({type(error).__name__}: {error})") from error
    if at_least and Version(version) < Version(at_least):
        raise Unavailable(f"it needs {package} {at_least} or later, and {version} is installed")
    return found


def _sdpa(target: Target) -> Kernel:
    return Kernel(external.through_diffusers("native"), "PyTorch's scaled_dot_product_attention")


def _flash(target: Target) -> Kernel:
    target.need_ampere()
    target.need_half_precision()
    target.need_head_dim(range(1, 257))
    _require_import("flash_attn", "flash_attn_func", "flash-attn", at_least="2.6.3")
    return Kernel(external.through_diffusers("flash"), "flash-attn")


def _sage(target: Target) -> Kernel:
    target.need_one_of((80, 86, 89, 90, *CONSUMER_BLACKWELL))
    target.need_half_precision()
    target.need_head_dim(range(1, 129))
    _require_import("sageattention", "sageattn", "sageattention", at_least="2.1.1")
    return Kernel(external.through_diffusers("sage"), "sageattention")


def _sage_three(target: Target) -> Kernel:
    target.need_one_of(CONSUMER_BLACKWELL)
    target.need_half_precision()
    target.need_head_dim((64, 128))
    _require_import("sageattn3", "sageattn3_blackwell", "sageattn3")
    return Kernel(external.sage_three, "sageattn3")


def _qat_train(target: Target) -> Kernel:
    wanted = os.environ.get(qat.KERNEL_VARIABLE, "").strip().lower()
    if wanted and wanted not in qat.KERNELS:
        raise Refusal(f"{qat.KERNEL_VARIABLE}={wanted} is not a kernel. {suggest(wanted, qat.KERNELS)}")
    if wanted == "torch":
        return Kernel(qat.attend, f"the PyTorch version, as {qat.KERNEL_VARIABLE} asks")
    try:
        target.need_ampere()
        target.need_head_dim((16, 32, 64, 128, 256))
        _require_import("triton", "jit", "triton")
    except Unavailable as cause:
        if wanted:
            raise Unavailable(f"{qat.KERNEL_VARIABLE} asks for the Triton kernel, but {cause}") from cause
        return Kernel(qat.attend, f"the PyTorch version (no Triton kernel: {cause})")
    return Kernel(functools.partial(qat.attend, kernel="triton"), TRITON, uses_triton=True)


def _qat_infer(target: Target) -> Kernel:
    # The device comes first: wheels carry the sm_120 extension to machines that cannot run it.
    target.need_one_of((*DATACENTRE_BLACKWELL, *CONSUMER_BLACKWELL))
    target.need_half_precision()
    target.need_head_dim((64, 128))
    if target.sm in CONSUMER_BLACKWELL:
        _require_import("attn_qat_infer", "sageattn_blackwell", "fastvideo-kernel's attn_qat_infer")
        return Kernel(external.fp4_on_sm12x, "attn_qat_infer, with Q, K, P and V in FP4")
    forward = _require_import("flash_attn.cute.interface", "_flash_attn_fwd", "flash-attention-fp4")
    if "mSFQ" not in inspect.signature(forward).parameters:
        raise Unavailable("the installed flash_attn.cute has no FP4 kernel, which flash-attention-fp4 adds")
    _require_import("flashinfer", "nvfp4_quantize", "flashinfer-python")
    return Kernel(external.fp4_on_sm10x, "flash-attention-fp4, with Q and K in FP4")


@dataclass(frozen=True)
class Entry:
    kernel_for: Callable[[Target], Kernel]
    has_backward: bool
    falls_back: bool = True  # to `auto`, when it is unavailable for sampling


BACKENDS = {
    "TORCH_SDPA": Entry(_sdpa, has_backward=True),
    "FLASH_ATTN": Entry(_flash, has_backward=True),
    "SAGE_ATTN": Entry(_sage, has_backward=False),
    "SAGE_ATTN_THREE": Entry(_sage_three, has_backward=False),
    "ATTN_QAT_TRAIN": Entry(_qat_train, has_backward=True, falls_back=False),
    "ATTN_QAT_INFER": Entry(_qat_infer, has_backward=False),
}
NAMES = tuple(BACKENDS)
