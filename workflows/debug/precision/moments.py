"""A summary of a set of numbers that merges exactly, so that microbatches and ranks can be measured apart."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Elements converted to float64 at a time.
PIECE = 2**24


class Moments(NamedTuple):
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
        size, gap = self.size + other.size, other.mean - self.mean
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
