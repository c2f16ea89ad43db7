"""What the training loop needs of a method."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from workflows.methods.draws import Draws


@dataclass(frozen=True)
class Batch:
    ids: list[str]
    latents: Tensor  # [B, T, H, W, C]
    texts: list[Tensor]
    draws: Draws
    rows: tuple[int, ...] = ()  # Places in the dataset.


class Loss(NamedTuple):
    total: Tensor  # [B], what is minimised
    parts: dict[str, Tensor]  # each [B], what is logged


class Phase(NamedTuple):
    """One update of one role. The loop calls `loss` on each microbatch, and steps the role's optimiser once."""

    name: str
    role: str
    loss: Callable[[Batch], Loss]


class Method(Protocol):
    def phases(self, step: int) -> Iterator[Phase]:
        """Steps count from 1."""
