"""The two samplers, for use inside training. Finished models are sampled by their diffusers pipeline."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from workflows.methods.flow import guided, renoise, to_clean
from workflows.methods.protocol import Batch
from workflows.models.protocol import Denoiser


def few_step(student: Denoiser, batch: Batch, sigmas: Sequence[float]) -> Tensor:
    """DMD's sampler: predict the clean clip, then add fresh noise at the next sigma.

    Only the last call can carry a gradient.
    """
    clean = batch.zeros()
    for index, level in enumerate(sigmas):
        sigma = clean.new_full((len(clean),), level)
        noisy = renoise(clean, batch.draws.normal(f"rollout {index}", clean), sigma)
        is_last = index == len(sigmas) - 1
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_last):
            clean = to_clean(noisy, student(noisy, sigma, batch.conditions), sigma)
    return clean


@torch.no_grad()
def euler_path(
    model: Denoiser, batch: Batch, sigmas: Sequence[float], guidance: float, keep: int = 0
) -> tuple[Tensor, Tensor]:
    """Follow the flow from noise. Returns the point at `sigmas[keep]`, and the clean end."""
    point = kept = batch.draws.normal("path", batch.zeros())
    for index, (level, lower) in enumerate(pairwise([*sigmas, 0.0])):
        if index == keep:
            kept = point
        sigma = point.new_full((len(point),), level)
        point = point - (level - lower) * guided(model, point, sigma, batch, guidance)
    return kept, point
