"""Randomness as a function of (seed, step, sample, purpose).

Nothing is carried from one draw to the next, so a resume needs no saved generator, and the result depends neither on
the number of ranks nor on how a batch is split.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from workflows.runtime.process import send


def generator(*key: object) -> torch.Generator:
    """On the CPU, so that every device sees the same numbers."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


@dataclass(frozen=True)
class Draws:
    seed: int
    stream: str
    step: int
    samples: tuple[int, ...]  # Places in the global batch.

    def normal(self, purpose: str, like: Tensor) -> Tensor:
        noise = [torch.randn(like.shape[1:], generator=each) for each in self._generators(purpose)]
        return send(torch.stack(noise), like.device)

    def uniform(self, purpose: str) -> list[float]:
        return [each.initial_seed() / 2**64 for each in self._generators(purpose)]

    def shared_uniform(self, purpose: str) -> float:
        return generator(self.seed, self.stream, self.step, purpose).initial_seed() / 2**64

    def shared_index(self, purpose: str, count: int) -> int:
        """The same on every rank: sharded ranks hang unless they make the same number of model calls."""
        return generator(self.seed, self.stream, self.step, purpose).initial_seed() % count

    def _generators(self, purpose: str) -> Iterator[torch.Generator]:
        return (generator(self.seed, self.stream, self.step, sample, purpose) for sample in self.samples)
