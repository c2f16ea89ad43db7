"""The statistics that can be logged. Each is a function of the moments of one or two populations of numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from workflows.debug.precision.casts import per_tensor_format
from workflows.debug.precision.moments import Moments
from workflows.runtime.quantisers import Quantised, blocks

BLOCKWISE_RANGE = "max_blockwise_dynamic_range"


@dataclass(frozen=True)
class Population:
    """Numbers derived from a tensor, or from the tensor and its round trip through `recipe`."""

    kind: str
    recipe: str | None = None
    columnwise: bool = False
    block_size: int = 0
    square: bool = False


@dataclass(frozen=True)
class Statistic:
    name: str  # as logged
    populations: tuple[Population, ...]
    finish: Callable[..., float]  # takes each population's Moments


def _nonzero_magnitudes(x: Tensor) -> Tensor:
    return x.abs().masked_fill_(x == 0, math.inf)


def _block_ranges(x: Tensor, size: int, square: bool) -> Tensor:
    # A block larger than the matrix holds the same values as one that just covers it.
    blocked = blocks(x, min(size, max(x.shape)), square)
    largest, smallest = blocked.abs().amax((1, 3)), _nonzero_magnitudes(blocked).amin((1, 3))
    return torch.where((largest == 0) | largest.isinf(), largest, largest.log2() - smallest.log2())


def members(population: Population, tensor: str, x: Tensor, cast: Quantised | None) -> Tensor:
    """`x` is a matrix, already transposed for a columnwise population, and `cast` is its round trip."""
    if cast is None:
        if population.kind == "block_ranges":
            return _block_ranges(x, population.block_size, population.square)
        return _OF_TENSOR[population.kind](x)
    return _OF_CAST[population.kind](x, cast, per_tensor_format(tensor).largest)


_OF_TENSOR: dict[str, Callable[[Tensor], Tensor]] = {
    "values": lambda x: x,
    "magnitudes": torch.abs,
    "nonzero_magnitudes": _nonzero_magnitudes,
}
_OF_CAST: dict[str, Callable[[Tensor, Quantised, float], Tensor]] = {
    "underflows": lambda x, cast, largest: (cast.values == 0) & (x != 0),
    "overflows": lambda x, cast, largest: x.float().abs() > largest * cast.scale_inv,
    "errors": lambda x, cast, largest: cast.values - x,
    "scale_inv": lambda x, cast, largest: cast.scale_inv,
}


def _amax(values: Moments) -> float:
    return max(abs(values.low), abs(values.high))


def _sum_of_squares(values: Moments) -> float:
    return math.inf if math.isinf(_amax(values)) else values.m2 + values.total * values.mean


def _dynamic_range(values: Moments, nonzero: Moments) -> float:
    amax = _amax(values)
    return amax if amax in (0, math.inf) else math.log2(amax / nonzero.low)


PLAIN: dict[str, tuple[tuple[str, ...], Callable[..., float]]] = {
    "min": (("values",), lambda values: values.low),
    "max": (("values",), lambda values: values.high),
    "mean": (("values",), lambda values: values.mean),
    "std": (("values",), lambda values: values.std(correction=1)),
    "l1_norm": (("magnitudes",), lambda magnitudes: magnitudes.total),
    "l2_norm": (("values",), lambda values: math.sqrt(_sum_of_squares(values))),
    "cur_amax": (("values",), _amax),
    "dynamic_range": (("values", "nonzero_magnitudes"), _dynamic_range),
}
QUANTISED: dict[str, tuple[str, Callable[[Moments], float]]] = {
    "underflows%": ("underflows", lambda flags: 100 * flags.mean),
    "overflows%": ("overflows", lambda flags: 100 * flags.mean),
    "mse": ("errors", lambda errors: _sum_of_squares(errors) / errors.size),
    "scale_inv_min": ("scale_inv", lambda scales: scales.low),
    "scale_inv_max": ("scale_inv", lambda scales: scales.high),
    "scale_inv_std": ("scale_inv", lambda scales: scales.std(correction=0)),
}


def plain(name: str) -> Statistic:
    kinds, finish = PLAIN[name]
    return Statistic(name, tuple(map(Population, kinds)), finish)


def quantised(logged_as: str, stat: str, recipe: str, columnwise: bool = False) -> Statistic:
    kind, finish = QUANTISED[stat]
    return Statistic(logged_as, (Population(kind, recipe, columnwise),), finish)


def blockwise_range(tensor: str, block_size: int, dims: int) -> Statistic:
    """Activations and weights enter their matmuls both ways round, so both orientations count."""
    both = tensor in ("activation", "weight")
    name = f"{BLOCKWISE_RANGE}_block_size_{block_size}_dims_{dims}{'_max_over_orientations' if both else ''}"
    populations = tuple(
        Population("block_ranges", None, columnwise, block_size, square=dims == 2)
        for columnwise in ((False, True) if both and dims == 1 else (False,))
    )
    return Statistic(name, populations, lambda *ranges: ranges[0].merge(ranges[-1]).high)
