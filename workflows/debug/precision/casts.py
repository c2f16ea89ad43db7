"""A linear layer's three matmuls, and the round trips that their tensors can take."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from workflows.runtime import quantisers
from workflows.runtime.quantisers import E4M3, E5M2, Format, Quantised

# Each gemm's two inputs, then its result.
GEMMS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("gradient", "activation", "wgrad"),
}
INPUTS = ("activation", "weight", "gradient")
TENSORS = (*INPUTS, "output", "dgrad", "wgrad")

CURRENT, DELAYED, NVFP4 = "fp8_current_scaling", "fp8_delayed_scaling", "nvfp4"
PER_TENSOR = (CURRENT, DELAYED)


@dataclass(frozen=True)
class CastContext:
    """Where a cast happens: which tensor it is, and the layer's state. Few casts need that state, so it is lazy."""

    tensor: str
    delayed_scale: Callable[[], Tensor]
    generator: Callable[[], torch.Generator]


def per_tensor_format(tensor: str) -> Format:
    return E5M2 if tensor == "gradient" else E4M3


Cast = Callable[[Tensor, CastContext], Quantised]

RECIPES: dict[str, Cast] = {
    CURRENT: lambda x, context: quantisers.current_scaling(x, per_tensor_format(context.tensor)),
    DELAYED: lambda x, context: quantisers.with_scale(x, context.delayed_scale(), per_tensor_format(context.tensor)),
    "fp8_block_scaling": lambda x, context: quantisers.block_scaling(x, square=context.tensor == "weight"),
    "mxfp8": lambda x, context: quantisers.mxfp8(x),
    NVFP4: lambda x, context: quantisers.nvfp4(
        x, square=context.tensor == "weight", generator=context.generator() if context.tensor == "gradient" else None
    ),
}
FAKE_FORMATS: dict[str, Cast] = {
    "FP8E4M3": lambda x, context: quantisers.current_scaling(x, E4M3),
    "FP8E5M2": lambda x, context: quantisers.current_scaling(x, E5M2),
    "MXFP8E4M3": lambda x, context: quantisers.mxfp8(x, E4M3),
    "MXFP8E5M2": lambda x, context: quantisers.mxfp8(x, E5M2),
}
CASTS = RECIPES | FAKE_FORMATS
