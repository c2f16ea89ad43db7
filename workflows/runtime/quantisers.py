"""FP8 and FP4 round trips, emulated in float32 on any device.

Every quantiser computes cast(x s) / s for a scale s. amax is the largest magnitude of a tensor or block.
Blocks run along the last axis, and a short last block is zero-filled.
Zeros stay zeros and NaN stays NaN. An infinity saturates: it never takes the rest of its block with it as NaN.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

FLOAT32_EXPONENT_BITS = 0x7F800000
FLOAT32_MAX = torch.finfo(torch.float32).max
NVFP4_BLOCK = 16
MXFP8_BLOCK = 32
FP8_BLOCK = 128
AMAX_HISTORY = 1024


def _floor_to_power_of_two(x: Tensor) -> Tensor:
    """Of the magnitude of float32 `x`."""
    return (x.view(torch.int32) & FLOAT32_EXPONENT_BITS).view(torch.float32)


@dataclass(frozen=True)
class Format:
    """A floating-point format. E4M3 has four bits of exponent and three of mantissa."""

    largest: float
    smallest_normal: float
    mantissa_bits: int

    def round_(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Saturate and round float32 `x` in place: ties to even, or stochastically if there is a generator."""
        x.clamp_(-self.largest, self.largest)
        # A binade is the span from one power of two to the next. Values in it are evenly spaced.
        binade = _floor_to_power_of_two(x).clamp_(self.smallest_normal, self.largest)
        if generator is not None:
            spacing = binade.mul_(2.0**-self.mantissa_bits)
            below = x.div_(spacing).floor()
            fraction = x.sub_(below)
            rounds_up = torch.rand(x.shape, generator=generator, device=x.device) < fraction
            return x.copy_(below.add_(rounds_up).mul_(spacing))
        # The sum's last bit is worth this format's spacing, so float32's own rounding does the work.
        shift = 1.5 * 2.0 ** (23 - self.mantissa_bits)
        return x.add_(binade, alpha=shift).sub_(binade, alpha=shift)


E4M3 = Format(largest=448.0, smallest_normal=2.0**-6, mantissa_bits=3)
E5M2 = Format(largest=57344.0, smallest_normal=2.0**-14, mantissa_bits=2)
E2M1 = Format(largest=6.0, smallest_normal=1.0, mantissa_bits=1)


@dataclass(frozen=True)
class Quantised:
    values: Tensor  # after the round trip: float32, in the input's shape
    scale_inv: Tensor  # 1 / s, one for each block


def _ratio(largest: float, amax: Tensor, otherwise: Tensor | float = 1.0) -> Tensor:
    """largest / amax, or `otherwise` where amax is zero or not finite."""
    ratio = (torch.full_like(amax, largest) / amax).clamp(max=FLOAT32_MAX)
    return torch.where((amax > 0) & amax.isfinite(), ratio, otherwise)


def amax(x: Tensor) -> Tensor:
    low, high = x.aminmax()
    return torch.maximum(-low, high).float()


def with_scale(x: Tensor, scale: Tensor, number: Format) -> Quantised:
    """One given scale for the whole tensor, as delayed scaling uses."""
    return Quantised(number.round_(x.float() * scale).div_(scale), scale.reciprocal())


def current_scaling(x: Tensor, number: Format = E4M3) -> Quantised:
    return with_scale(x, _ratio(number.largest, amax(x)), number)


def delayed_scale(scale: Tensor, history: Tensor, number: Format) -> Tensor:
    """The scale that follows `scale`, given past amaxes along the last axis of `history`."""
    return _ratio(number.largest, history.amax(-1), otherwise=scale)


def blocks(x: Tensor, size: int, square: bool = False) -> Tensor:
    """[..., columns] -> [row blocks, 1 or size, column blocks, size], in float32."""
    height = size if square else 1
    matrix = x.float().reshape(-1, x.shape[-1])
    missing_rows = -matrix.shape[0] % height
    missing_columns = -matrix.shape[1] % size
    if missing_rows or missing_columns:
        matrix = pad(matrix, (0, missing_columns, 0, missing_rows))
    return matrix.unflatten(1, (-1, size)).unflatten(0, (-1, height))


def _block_amax(blocked: Tensor) -> Tensor:
    return blocked.abs().amax((1, 3), keepdim=True)


def _unblocked(rounded: Tensor, scale_inv: Tensor, like: Tensor) -> Quantised:
    """Undo the scaling and `blocks`, back to the shape of `like`."""
    matrix = rounded.mul_(scale_inv).flatten(2).flatten(0, 1)
    values = matrix[: like.shape[:-1].numel(), : like.shape[-1]].reshape(like.shape)
    return Quantised(values, scale_inv[:, 0, :, 0])


def block_scaling(x: Tensor, number: Format = E4M3, *, square: bool = False) -> Quantised:
    """Blocks of 1 x 128, or 128 x 128 for weights, with s floored to a power of two."""
    blocked = blocks(x, FP8_BLOCK, square)
    scale = _floor_to_power_of_two(_ratio(number.largest, _block_amax(blocked)))
    return _unblocked(number.round_(blocked * scale), scale.reciprocal(), x)


def mxfp8(x: Tensor, number: Format = E4M3) -> Quantised:
    """Blocks of 1 x 32, with 1 / s rounded up to a power of two, 2^-127 at least."""
    blocked = blocks(x, MXFP8_BLOCK)
    needed = (_block_amax(blocked) / number.largest).nan_to_num(nan=1.0, posinf=1.0)
    below = _floor_to_power_of_two(needed).clamp(min=2.0**-127)
    scale_inv = torch.where(needed > below, 2 * below, below)
    # The clamp is for a CPU that is set to flush subnormals, where 2^-127 is zero.
    return _unblocked(number.round_(blocked * scale_inv.reciprocal().clamp_(max=2.0**127)), scale_inv, x)


def nvfp4(
    x: Tensor, *, square: bool = False, tensor_scale: bool = True, generator: torch.Generator | None = None
) -> Quantised:
    """Blocks of 1 x 16, or 16 x 16 for weights: s = g / b, with b = E4M3(g amax / 6) for each block.

    g maps the tensor's amax onto the largest product of the two formats. Without `tensor_scale` it is 1.
    """
    blocked = blocks(x, NVFP4_BLOCK, square)
    block_amax = _block_amax(blocked)
    g = _ratio(E2M1.largest * E4M3.largest, block_amax.amax()) if tensor_scale else block_amax.new_ones(())
    b = E4M3.round_(block_amax / E2M1.largest * g).nan_to_num_(nan=1.0)
    scale = torch.where(b > 0, g / b, 0.0).clamp_(max=FLOAT32_MAX)
    return _unblocked(E2M1.round_(blocked * scale, generator), b / g, x)


def random_hadamard(x: Tensor) -> Tensor:
    """Rotate each 16 columns, which spreads outliers. Columns are zero-filled to a multiple of 16, and stay so.

    The rotation is orthogonal and always the same, so it cancels when both sides of a product along columns have it.
    """
    rotation = torch.ones(1, 1)
    while len(rotation) < NVFP4_BLOCK:
        rotation = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), rotation)
    signs = 2 * torch.randint(2, (NVFP4_BLOCK, 1), generator=torch.Generator().manual_seed(0)) - 1
    rotation = (signs * rotation / NVFP4_BLOCK**0.5).to(x.device)
    return (blocks(x, NVFP4_BLOCK).contiguous() @ rotation).reshape(*x.shape[:-1], -1)
