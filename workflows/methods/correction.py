"""The teacher's correction: how much the teacher would change a sample, if it were shown it under noise.

Its own samples need some. Ghosts and blends need more, and haze needs less, so only the ratio to its own counts.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workflows.methods.flow import renoise, to_clean
from workflows.models.protocol import Condition, Denoiser

# Lower, it punishes a good student's texture. Higher, the noise hides the faults too.
SIGMA = 0.6
WORST_SHARE = 0.05


@torch.no_grad()
def correction(
    teacher: Denoiser, latents: Tensor, noise: Tensor, conditions: Sequence[Condition], given_frames: int = 0
) -> list[dict[str, np.ndarray]]:
    """For each latent x of [B, T, H, W, C], two figures of |x_0 - x|^2, which has a value at each position.

    `correction` is its mean over the worst positions. `local_correction` is that over its median, which a texture
    or a haze over the whole picture leaves alone, and a fault in one place raises.

    x_0 is the mean of the teacher's clean predictions under `noise` and under its negative, in which most of the
    noise cancels. The first `given_frames` come from the image, and are not counted.
    """
    sigma = latents.new_full((len(latents),), SIGMA)
    predictions = []
    for sign in (1, -1):
        noisy = renoise(latents, sign * noise, sigma)
        predictions.append(to_clean(noisy, teacher(noisy, sigma, conditions), sigma))
    change = (torch.stack(predictions).mean(0) - latents).square().mean(-1)
    if given_frames < change.shape[1]:
        change = change[:, given_frames:]
    positions = change.flatten(1)
    worst = positions.topk(max(round(WORST_SHARE * positions.shape[1]), 1)).values.mean(1)
    local = worst / positions.sort(1).values[:, positions.shape[1] // 2]  # CUDA's median is not deterministic.
    return [
        {"correction": np.array(level), "local_correction": np.array(ratio)}
        for level, ratio in zip(worst.tolist(), local.tolist(), strict=True)
    ]
