"""A linear layer's three matmuls, and the round trips that their tensors can take."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from workflows.runtime import quantisers
from workflows.runtime.quantisers import E4M3, E5M2, Format, Quantised

# TransformerEngine's names. A gemm is a matmul: the forward pass, the input's gradient, or the weight's gradient.
GEMM_INPUTS = {
    "fprop": ("activation", "weight"),
    "dgrad": ("gradient", "weight"),
    "wgrad": ("gradient", "activation"),
}
GEMM_RESULT = {"fprop": "output", "dgrad": "dgrad", "wgrad": "wgrad"}
GEMMS = {gemm: (*inputs, GEMM_RESULT[gemm]) for gemm, inputs in GEMM_INPUTS.items()}
INPUTS = ("activation", "weight", "gradient")
TENSORS = (*INPUTS, *GEMM_RESULT.values())

CURRENT = "fp8_current_scaling"
DELAYED = "fp8_delayed_scaling"
NVFP4 = "nvfp4"
PER_TENSOR = (CURRENT, DELAYED)


@dataclass(frozen=True)
class CastContext:
    """Which tensor is cast, and the layer's state. Few casts need that state, so it is computed on demand."""

    tensor: str
    delayed_scale: Callable[[], Tensor]
    generator: Callable[[], torch.Generator]


def per_tensor_format(tensor: str) -> Format:
    return E5M2 if tensor == "gradient" else E4M3


def _current_scaling(x: Tensor, context: CastContext) -> Quantised:
    return quantisers.current_scaling(x, per_tensor_format(context.tensor))


def _delayed_scaling(x: Tensor, context: CastContext) -> Quantised:
    return quantisers.with_scale(x, context.delayed_scale(), per_tensor_format(context.tensor))


def _block_scaling(x: Tensor, context: CastContext) -> Quantised:
    return quantisers.block_scaling(x, square=context.tensor == "weight")


def _mxfp8(x: Tensor, context: CastContext) -> Quantised:
    return quantisers.mxfp8(x)


def _nvfp4(x: Tensor, context: CastContext) -> Quantised:
    if context.tensor == "gradient":
        return quantisers.nvfp4(x, generator=context.generator())  # stochastic rounding
    return quantisers.nvfp4(x, square=context.tensor == "weight")


Cast = Callable[[Tensor, CastContext], Quantised]

# The values of debug.recipe.
RECIPES: dict[str, Cast] = {
    CURRENT: _current_scaling,
    DELAYED: _delayed_scaling,
    "fp8_block_scaling": _block_scaling,
    "mxfp8": _mxfp8,
    NVFP4: _nvfp4,
}
# The values of FakeQuant's quant_format.
FAKE_FORMATS: dict[str, Cast] = {
    "FP8E4M3": lambda x, context: quantisers.current_scaling(x, E4M3),
    "FP8E5M2": lambda x, context: quantisers.current_scaling(x, E5M2),
    "MXFP8E4M3": lambda x, context: quantisers.mxfp8(x, E4M3),
    "MXFP8E5M2": lambda x, context: quantisers.mxfp8(x, E5M2),
}
CASTS = RECIPES | FAKE_FORMATS
