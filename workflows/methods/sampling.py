"""The two samplers, for use inside training. Finished models are sampled by their stock pipeline."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from workflows.methods.flow import constant, guided, renoise, to_clean
from workflows.methods.method import Batch
from workflows.models.protocol import Denoiser


def few_step(student: Denoiser, batch: Batch, sigmas: Sequence[float]) -> Tensor:
    """DMD's sampler: predict the clean clip, then add fresh noise at the next sigma.

    Only the last call can carry a gradient.
    """
    clean = torch.zeros_like(batch.latents)
    for index, level in enumerate(sigmas):
        sigma = constant(level, clean)
        noisy = renoise(clean, batch.draws.normal(f"rollout {index}", clean), sigma)
        with torch.set_grad_enabled(torch.is_grad_enabled() and index == len(sigmas) - 1):
            clean = to_clean(noisy, student(noisy, sigma, batch.texts), sigma)
    return clean


@torch.no_grad()
def euler_path(
    model: Denoiser, batch: Batch, sigmas: Sequence[float], negative: Tensor, guidance: float, keep: int = 0
) -> tuple[Tensor, Tensor]:
    """Follow the flow from noise. Returns the point at `sigmas[keep]`, and the clean end."""
    point = kept = batch.draws.normal("path", batch.latents)
    for index, (level, lower) in enumerate(pairwise([*sigmas, 0.0])):
        if index == keep:
            kept = point
        point = point - (level - lower) * guided(model, point, constant(level, point), batch.texts, negative, guidance)
    return kept, point
