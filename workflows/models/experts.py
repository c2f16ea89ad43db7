"""Two experts as one model, so that a method sees one denoiser and an optimiser one set of weights.

With one transformer, each function here gives that transformer's own module, weights or denoiser.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from workflows.core.errors import RunError
from workflows.models import weights
from workflows.models.protocol import TRANSFORMER, Condition, Denoiser, Family, Outline, denoising_components
from workflows.models.weights import SafetensorsWeights, Weights

# Both experts stay on the device while they leave this share of its free memory for activations and the VAE.
ROOM_TO_WORK = 0.3


class Experts(nn.ModuleDict):
    """By component, from high noise to low."""


def joined(transformers: Mapping[str, nn.Module]) -> nn.Module:
    return Experts(transformers) if len(transformers) > 1 else transformers[TRANSFORMER]


def each(model: nn.Module) -> dict[str, nn.Module]:
    """The transformers that were `joined`, by component."""
    return dict(model.items()) if isinstance(model, Experts) else {TRANSFORMER: model}


def prefix(outline: Outline, component: str) -> str:
    """How the names of its weights begin, in the joined model and so in a checkpoint."""
    return f"{component}." if len(denoising_components(outline)) > 1 else ""


def empty(family: Family, pipeline: Path, dtype: torch.dtype) -> nn.Module:
    return joined({name: weights.empty(family, pipeline, dtype, name) for name in denoising_components(family)})


class PipelineWeights(Weights):
    """Those of the joined model."""

    def __init__(self, outline: Outline, pipeline: Path) -> None:
        self.places: dict[str, tuple[Weights, str]] = {}
        for component in denoising_components(outline):
            stored = SafetensorsWeights(pipeline, component)
            self.places |= {prefix(outline, component) + name: (stored, name) for name in stored}

    def __getitem__(self, name: str) -> Tensor:
        stored, own_name = self.places[name]
        return stored[own_name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def is_high(sigma: Tensor, boundary: float) -> bool:
    """Of a batch in float32: bfloat16 would move a sigma of 0.899 up to a boundary of 0.9."""
    sides = set((sigma >= boundary).tolist())
    if len(sides) > 1:
        raise RunError(f"One call has sigmas on both sides of {boundary:g}. Draw them with `Batch.sigmas`.")
    return sides.pop()


@dataclass(frozen=True)
class Routed:
    """A `Denoiser` that goes by the sigma of each call."""

    high: Denoiser
    low: Denoiser
    boundary: float

    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        return self._expert(sigma)(noisy, sigma, conditions)

    def with_features(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> tuple[Tensor, Tensor]:
        return self._expert(sigma).with_features(noisy, sigma, conditions)

    def _expert(self, sigma: Tensor) -> Denoiser:
        return self.high if is_high(sigma, self.boundary) else self.low


def routed(denoisers: Sequence[Denoiser], boundary: float | None) -> Denoiser:
    return denoisers[0] if boundary is None else Routed(denoisers[0], denoisers[1], boundary)


def two_fit(expert: nn.Module, free_bytes: int) -> bool:
    return 2 * sum(weight.nbytes for weight in expert.parameters()) <= (1 - ROOM_TO_WORK) * free_bytes


@dataclass
class Turns:
    """An expert moves to the device when it is called, once the other has left it. That is twice a video."""

    device: torch.device
    # A strong reference would tie the experts to each other through their hooks, and keep both alive.
    _at_work: Callable[[], nn.Module | None] = lambda: None

    def add(self, expert: nn.Module) -> None:
        expert.register_forward_pre_hook(self._bring)

    def _bring(self, expert: nn.Module, _: object) -> None:
        other = self._at_work()
        if other is not expert:
            if other is not None:
                other.to("cpu")
            self._at_work = weakref.ref(expert.to(self.device))
