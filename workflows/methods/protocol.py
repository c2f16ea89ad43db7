"""What the training loop needs of a method."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from workflows.core.geometry import Geometry
from workflows.methods.draws import Draws
from workflows.models.protocol import Condition


@dataclass(frozen=True)
class Batch:
    ids: list[str]
    geometry: Geometry
    shape: tuple[int, ...]  # [B, T, H, W, C]
    device: torch.device
    conditions: list[Condition]
    negatives: list[Condition]  # The same but for the caption.
    draws: Draws
    latents: Tensor | None = None  # None where there are only prompts.
    rows: tuple[int, ...] = ()  # Places in the dataset.
    given_frames: int = 0

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, device=self.device)

    def generated_frames(self, frames: Tensor) -> Tensor:
        """Of [B, T, ...], the frames that the model makes. The pipeline takes the others from the image."""
        return frames[:, self.given_frames :] if self.given_frames else frames

    @property
    def clips(self) -> Tensor:
        if self.latents is None:
            raise ValueError("This loss needs clips, and the batch holds only prompts.")
        return self.latents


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
