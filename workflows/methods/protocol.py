"""What training needs of a method: a `MethodSpec` before any model is loaded, and then the `Method` itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from workflows.core.config.schema import Config, OptimizerConfig
from workflows.core.geometry import Geometry
from workflows.methods.draws import Draws
from workflows.models.protocol import Condition, Denoiser, Shapes
from workflows.runtime.process import send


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
    boundary: float | None = None  # The sigma between two experts.

    def sigmas(self, purpose: str, from_uniform: Callable[[list[float]], Tensor]) -> Tensor:
        """One for each sample. With two experts, a step's all lie on one side of the boundary, on every rank.

        Sharded ranks would hang in different experts. So one shared draw picks the side, and each sample draws until
        it is there, which leaves the distribution of its sigma as it was.
        """
        sigma = from_uniform(self.draws.uniform(purpose))
        if self.boundary is not None:
            is_high = from_uniform([self.draws.shared_uniform(purpose)]) >= self.boundary
            for attempt in count():
                is_there = (sigma >= self.boundary) == is_high
                if is_there.all():
                    break
                sigma = sigma.where(is_there, from_uniform(self.draws.uniform(f"{purpose} {attempt}")))
        return send(sigma, self.device)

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


# Takes a batch, and whether each sample's caption was dropped. Gives other clips that could explain each sample.
Rivals = Callable[[Batch, Sequence[bool]], list[list[Tensor]]]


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


class Head(NamedTuple):
    """A small network that reads a role's features and trains with it. It is never exported."""

    name: str
    """It seeds the head's first weights."""
    build: Callable[[Sequence[Shapes]], nn.Module]
    """Takes the shapes of each geometry in the data."""


class WarmUp(NamedTuple):
    """Another optimiser for a role's first steps."""

    optimizer: OptimizerConfig
    steps: int


class RoleSpec(NamedTuple):
    """One copy of the transformer."""

    name: str
    attention: str
    """Whose attention backend it runs: stage1, student, teacher or critic."""
    optimizer: OptimizerConfig | None = None
    """None for a frozen role."""
    head: Head | None = None
    ema_decay: float = 0.0
    warm_up: WarmUp | None = None
    is_result: bool = False
    """Whether it is the model that the stage exports."""

    @property
    def learns(self) -> bool:
        return self.optimizer is not None


class PhaseSpec(NamedTuple):
    """When a phase runs, and how often it calls a model for each sample of the batch, on average."""

    name: str
    steps: range
    forward_passes: float
    backward_passes: float


class MethodSpec(Protocol):
    """What a method says about itself. The roles, the FLOP estimate and the memory estimate all derive from it."""

    def roles(self) -> list[RoleSpec]:
        """In the order in which they are built."""

    def phases(self) -> list[PhaseSpec]:
        """Those of the whole stage."""

    def build(self, denoisers: Mapping[str, Denoiser], heads: Mapping[str, nn.Module], rivals: Rivals | None) -> Method:
        """`denoisers` and `heads` are by role."""

    def shortened(self) -> Config:
        """A config with the same peak memory and fewer model calls, which is quicker to trace."""
