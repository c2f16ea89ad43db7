"""The two samplers, for use inside training. Finished models are sampled by their diffusers pipeline."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from workflows.core.config.schema import Guidance
from workflows.methods.flow import guided, renoise, to_clean
from workflows.methods.protocol import Batch
from workflows.models.protocol import Denoiser


def few_step(student: Denoiser, batch: Batch, sigmas: Sequence[float], fresh_noise: bool = True) -> Tensor:
    """The student's sampler: predict the clean clip, then noise it to the next sigma.

    Re-noising draws fresh noise for that. An Euler step uses the noise that the student predicted, x_0 + v.
    Only the last call can carry a gradient.
    """
    clean = batch.zeros()
    for index, level in enumerate(sigmas):
        if fresh_noise or index == 0:
            noise = batch.draws.normal(f"rollout {index}", clean)
        sigma = clean.new_full((len(clean),), level)
        noisy = renoise(clean, noise, sigma)
        is_last = index == len(sigmas) - 1
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_last):
            velocity = student(noisy, sigma, batch.conditions)
            clean = to_clean(noisy, velocity, sigma)
            noise = clean + velocity
    return clean


@torch.no_grad()
def euler_path(
    model: Denoiser, batch: Batch, sigmas: Sequence[float], guidance: Guidance, keep: int = 0, end: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Follow the flow from noise. Returns the point at `sigmas[keep]`, and that at the sigma `end`."""
    point = kept = batch.draws.normal("path", batch.zeros())
    for index, (level, lower) in enumerate(pairwise([*sigmas, end])):
        if index == keep:
            kept = point
        sigma = point.new_full((len(point),), level)
        point = point - (level - lower) * guided(model, point, sigma, batch, guidance)
    return kept, point
