"""The statistics that can be logged. Each is a function of the moments of one or two populations of numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from workflows.debug.precision.casts import per_tensor_format
from workflows.runtime.quantisers import Quantised, blocks

BLOCKWISE_RANGE = "max_blockwise_dynamic_range"
# Elements converted to float64 at a time.
PIECE = 2**24


class Moments(NamedTuple):
    """A summary of some numbers that merges exactly, so that microbatches and ranks can be measured apart."""

    size: float
    total: float
    m2: float  # the sum of squared distances from the mean
    low: float
    high: float

    @property
    def mean(self) -> float:
        return self.total / self.size

    def std(self, correction: int) -> float:
        """0 for a single finite number."""
        return math.sqrt(self.m2 / max(self.size - correction, 1))

    def merge(self, other: "Moments") -> "Moments":
        """Welford's rule for two groups. A NaN in either reaches every field but the size."""
        size = self.size + other.size
        gap = other.mean - self.mean
        m2 = self.m2 + other.m2 + gap * gap * self.size * other.size / size
        low = other.low if other.low < self.low or math.isnan(other.low) else self.low
        high = other.high if other.high > self.high or math.isnan(other.high) else self.high
        return Moments(size, self.total + other.total, m2, low, high)


class DeviceMoments(NamedTuple):
    """Moments still on their device, so that measuring never waits for a GPU."""

    size: int
    fields: Tensor

    def fetch(self) -> Moments:
        return Moments(self.size, *self.fields.tolist())


def measure(x: Tensor) -> list[DeviceMoments]:
    found = []
    for piece in x.reshape(-1).split(PIECE):
        values = piece.to(torch.float64, copy=True)
        low, high = values.aminmax()
        total = values.sum()
        values.sub_(total / len(values))
        found.append(DeviceMoments(len(values), torch.stack([total, values.dot(values), low, high])))
    return found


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
    compute: Callable[..., float]  # takes each population's Moments


def _nonzero_magnitudes(x: Tensor) -> Tensor:
    """Zeros become infinity, so that a minimum passes over them."""
    return x.abs().masked_fill_(x == 0, math.inf)


def _block_ranges(x: Tensor, size: int, square: bool) -> Tensor:
    # A block larger than the matrix holds the same values as one that just covers it.
    blocked = blocks(x, min(size, max(x.shape)), square)
    largest = blocked.abs().amax((1, 3))
    smallest = _nonzero_magnitudes(blocked).amin((1, 3))
    return torch.where((largest == 0) | largest.isinf(), largest, largest.log2() - smallest.log2())


def numbers_of(population: Population, tensor: str, x: Tensor, cast: Quantised | None) -> Tensor:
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


# Of a tensor itself: the kinds of population that each needs, and its formula.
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
# Of a tensor's round trip.
QUANTISED: dict[str, tuple[str, Callable[[Moments], float]]] = {
    "underflows%": ("underflows", lambda flags: 100 * flags.mean),
    "overflows%": ("overflows", lambda flags: 100 * flags.mean),
    "mse": ("errors", lambda errors: _sum_of_squares(errors) / errors.size),
    "scale_inv_min": ("scale_inv", lambda scales: scales.low),
    "scale_inv_max": ("scale_inv", lambda scales: scales.high),
    "scale_inv_std": ("scale_inv", lambda scales: scales.std(correction=0)),
}


def plain(name: str) -> Statistic:
    kinds, compute = PLAIN[name]
    return Statistic(name, tuple(Population(kind) for kind in kinds), compute)


def quantised(logged_as: str, stat: str, recipe: str, columnwise: bool = False) -> Statistic:
    kind, compute = QUANTISED[stat]
    return Statistic(logged_as, (Population(kind, recipe, columnwise),), compute)


def blockwise_range(tensor: str, block_size: int, dims: int) -> Statistic:
    name = f"{BLOCKWISE_RANGE}_block_size_{block_size}_dims_{dims}"
    populations = [Population("block_ranges", block_size=block_size, square=dims == 2)]
    # Activations and weights enter their matmuls both ways round. Square blocks are the same either way.
    if tensor in ("activation", "weight"):
        name += "_max_over_orientations"
        if dims == 1:
            populations.append(Population("block_ranges", columnwise=True, block_size=block_size))
    return Statistic(name, tuple(populations), lambda *ranges: reduce(Moments.merge, ranges).high)
