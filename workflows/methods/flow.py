"""Rectified flow. `sigma` is [B]; latents, noise and velocities are [B, ...]."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from workflows.core.config.schema import Guidance, MethodConfig
from workflows.methods.protocol import Batch
from workflows.models.experts import is_high
from workflows.models.protocol import Denoiser

Sigma = TypeVar("Sigma", float, Tensor)


def renoise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """x_sigma = (1 - sigma) x_0 + sigma eps."""
    return torch.lerp(clean, noise, per_sample(sigma, clean))


def to_clean(noisy: Tensor, velocity: Tensor, sigma: Tensor) -> Tensor:
    """x_0 = x_sigma - sigma v."""
    return noisy - per_sample(sigma, noisy) * velocity


def flow_loss(velocity: Tensor, target: Tensor) -> Tensor:
    """mean (v - target)^2, for each sample. The flow's own target is eps - x_0."""
    return sample_mean((velocity - target).square())


def shifted(sigma: Sigma, shift: float) -> Sigma:
    """s sigma / (1 + (s - 1) sigma): a shift above 1 moves sigmas towards noise."""
    return shift * sigma / (1 + (shift - 1) * sigma)


def schedule(steps: int, shift: float) -> list[float]:
    """The sigmas at which a sampler calls the model, from 1 down."""
    return [shifted(1 - index / steps, shift) for index in range(steps)]


class Schedule(NamedTuple):
    """How a few-step model is sampled. It re-noises between its calls, or else takes Euler steps."""

    steps: int
    shift: float
    renoise: bool = True

    @classmethod
    def of(cls, method: MethodConfig) -> "Schedule":
        return cls(method.student_steps, method.schedule_shift, renoise=method.sampler == "renoise")

    @property
    def sigmas(self) -> list[float]:
        return schedule(self.steps, self.shift)


def guided(model: Denoiser, noisy: Tensor, sigma: Tensor, batch: Batch, guidance: Guidance) -> Tensor:
    """Classifier-free guidance (CFG): u + w (c - u), with both in one batch. At w = 1, u is not computed."""
    if isinstance(guidance, tuple):
        guidance = guidance[0] if batch.boundary is None or is_high(sigma, batch.boundary) else guidance[1]
    if guidance == 1:
        return model(noisy, sigma, batch.conditions)
    pair = model(torch.cat([noisy, noisy]), torch.cat([sigma, sigma]), [*batch.conditions, *batch.negatives])
    conditional, unconditional = pair.chunk(2)
    return unconditional + guidance * (conditional - unconditional)


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """From [B] to [B, 1, ...], which broadcasts over `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def sample_mean(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)
