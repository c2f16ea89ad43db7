"""ATTN_QAT_TRAIN: attention through NVFP4 round trips, with a straight-through backward.

With phi the NVFP4 round trip with no tensor scale, and Q, K, V already passed through phi along the head dimension:

    S  = Q K^T / sqrt(d)
    P~ = exp(S - m), with m the row's running maximum over tiles of 32 keys
    W  = phi(P~) / sum(P~), phi along keys, each tile rescaled to the final maximum
    O  = W V

    P  = softmax(S),   dS = P (dO V^T - rowsum(dO (P V)))
    dQ = dS K / sqrt(d),   dK = dS^T Q / sqrt(d),   dV = W^T dO

dV uses the forward's own weights W. phi(P) would not do: phi zeroes a block whose largest value is 6/1024 or less,
which is nearly every block of a softmax over thousands of keys.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from workflows.core.errors import RunError
from workflows.runtime.attention import qat_torch
from workflows.runtime.quantisers import nvfp4

KERNEL_VARIABLE = "DISTILLGATE_QAT_KERNEL"
KERNELS = ("triton", "torch")

# Relative L2 error. bfloat16 rounding gives about 0.005, and leaving P~ unquantised about 0.09.
SELF_CHECK_TOLERANCE = 0.02


def attend(q: Tensor, k: Tensor, v: Tensor, *, kernel: str = "torch") -> Tensor:
    """Tensors are [batch, tokens, heads, dim]. The result has the dtype of `v`."""
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return _StraightThrough.apply(q, k, v, kernel, training)


def phi(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The NVFP4 round trip. Its result has six significant bits, so half precision holds it exactly."""
    return nvfp4(x, tensor_scale=False).values.to(dtype).contiguous()


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernel: str, training: bool) -> Tensor:
        q, k, v = (phi(x, v.dtype) for x in (q, k, v))
        out, *saved = _forward(q, k, v, kernel, training)
        ctx.kernel = kernel
        ctx.save_for_backward(q, k, v, *saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dq, dk, dv = _backward(grad.contiguous(), list(ctx.saved_tensors), ctx.kernel)
        return dq, dk, dv, None, None


# As operators, the loops are a single step to fake tensors, the meta device and torch.compile.
@torch.library.custom_op("distillgate::qat_forward", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, kernel: str, training: bool) -> list[Tensor]:
    with torch.autocast(q.device.type, enabled=False):
        return _implementation(kernel, q).forward(q, k, v, training)


@torch.library.custom_op("distillgate::qat_backward", mutates_args=())
def _backward(grad: Tensor, saved: list[Tensor], kernel: str) -> list[Tensor]:
    with torch.autocast(grad.device.type, enabled=False):
        return _implementation(kernel, grad).backward(grad, *saved)


@_forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, kernel: str, training: bool) -> list[Tensor]:
    if not (training and kernel == "triton"):
        return [torch.empty_like(q)]
    batch, tokens, heads, _ = q.shape
    return [torch.empty_like(q), torch.empty_like(q), q.new_empty(batch * heads, tokens, dtype=torch.float32)]


@_backward.register_fake
def _backward_shapes(grad: Tensor, saved: list[Tensor], kernel: str) -> list[Tensor]:
    return [torch.empty_like(x) for x in saved[:3]]


def _implementation(kernel: str, like: Tensor) -> ModuleType:
    if kernel == "triton":
        return checked_triton(like.device, like.dtype, like.shape[-1])
    return qat_torch


@functools.cache
def checked_triton(device: torch.device, dtype: torch.dtype, head_dim: int) -> ModuleType:
    """The Triton kernel's module, once it has agreed with the PyTorch version for this device, dtype and size."""
    description = f"The Triton kernel of ATTN_QAT_TRAIN ({device}, {dtype}, head size {head_dim})"
    way_out = f"Set {KERNEL_VARIABLE}=torch to run the slower PyTorch version, and report this as a bug."
    try:
        kernel = importlib.import_module("workflows.runtime.attention.qat_triton")
        errors = disagreement(kernel, device, dtype, head_dim)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise RunError(f"{description} did not run: {type(error).__name__}: {error}\n{way_out}") from error
    # Written with `not`, so that a NaN counts as wrong.
    wrong = [f"{name} by {error:.1%}" for name, error in errors.items() if not error <= SELF_CHECK_TOLERANCE]
    if wrong:
        raise RunError(f"{description} differs from the PyTorch version: {', '.join(wrong)}.\n{way_out}")
    return kernel


def disagreement(
    kernel: ModuleType, device: torch.device, dtype: torch.dtype, head_dim: int, queries: int = 150, keys: int = 139
) -> dict[str, float]:
    """The relative L2 error of each of `kernel`'s results against the PyTorch version, on random data."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(1, tokens, 2, head_dim, generator=generator).to(device, dtype)
        for tokens in (queries, keys, keys, queries)
    )
    q, k, v = (phi(x, dtype) for x in (q, k, v))

    def results(version: ModuleType) -> list[Tensor]:
        training_output, *saved = version.forward(q, k, v, True)
        sampling_output = version.forward(q, k, v, False)[0]
        return [sampling_output, training_output, *version.backward(grad, q, k, v, *saved)]

    names = ("sampling output", "training output", "dQ", "dK", "dV")
    return {
        name: float((got.float() - expected.float()).norm() / expected.float().norm())
        for name, got, expected in zip(names, results(kernel), results(qat_torch), strict=True)
    }
