"""Rectified flow. `sigma` is [B]; latents, noise and velocities are [B, ...]."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from workflows.models.protocol import Denoiser

Sigma = TypeVar("Sigma", float, Tensor)


def renoise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """x_sigma = (1 - sigma) x_0 + sigma eps."""
    return torch.lerp(clean, noise, per_sample(sigma, clean))


def to_clean(noisy: Tensor, velocity: Tensor, sigma: Tensor) -> Tensor:
    """x_0 = x_sigma - sigma v."""
    return noisy - per_sample(sigma, noisy) * velocity


def flow_loss(velocity: Tensor, clean: Tensor, noise: Tensor) -> Tensor:
    """mean (v - (eps - x_0))^2, for each sample."""
    return sample_mean((velocity - (noise - clean)).square())


def towards_average(clean: Tensor, noise: Tensor, sigma: Tensor, rivals: Sequence[Tensor]) -> Tensor:
    """For one sample: from eps - x_0 to its mean over x_0 and `rivals`, each weighted by how well it explains x_sigma.

    That mean has the same expectation, and less variance (Xu et al., 2023, "Stable Target Field").
    """
    if not rivals:
        return torch.zeros_like(clean)
    gaps = clean - torch.stack([clean, *rivals])
    implied_noise = noise + gaps * (1 - sigma) / sigma
    weights = (-implied_noise.double().square().flatten(1).sum(1) / 2).softmax(0).to(gaps.dtype)
    return (per_sample(weights, gaps) * gaps).sum(0) / sigma


def shifted(sigma: Sigma, shift: float) -> Sigma:
    """s sigma / (1 + (s - 1) sigma): a shift above 1 moves sigmas towards noise."""
    return shift * sigma / (1 + (shift - 1) * sigma)


def widened(level: float, spread: float) -> float:
    """Multiplies the logit by `spread`: above 1, levels move from the middle towards both ends."""
    return float(level**spread / (level**spread + (1 - level) ** spread))


def schedule(steps: int, shift: float) -> list[float]:
    """The sigmas at which a sampler calls the model, from 1 down."""
    return [shifted(1 - index / steps, shift) for index in range(steps)]


def guided(
    model: Denoiser, noisy: Tensor, sigma: Tensor, texts: Sequence[Tensor], negative: Tensor, guidance: float
) -> Tensor:
    """u + w (c - u), with both in one batch. At w = 1 that is c, and u is not computed."""
    if guidance == 1:
        return model(noisy, sigma, texts)
    pair = model(torch.cat([noisy, noisy]), torch.cat([sigma, sigma]), [*texts, *[negative] * len(texts)])
    conditional, unconditional = pair.chunk(2)
    return unconditional + guidance * (conditional - unconditional)


def constant(sigma: float, like: Tensor) -> Tensor:
    return like.new_full((len(like),), sigma)


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def sample_mean(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)
