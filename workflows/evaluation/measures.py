"""Measures on pixels. A video is uint8 [T, H, W, 3]."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from oracle.metrics import ms_ssim
from workflows.core.errors import RunError

Video = np.ndarray


def to_pixels(frames: Tensor, name: str) -> Video:
    """From floats in 0..1. A NaN would otherwise be cast to black."""
    if not frames.isfinite().all():
        raise RunError(
            f"{name} holds NaN. The activation trace (docs/troubleshooting.md) names the first layer that does."
        )
    return frames.clamp(0, 1).mul(255).round().to(torch.uint8).contiguous().numpy()


def likeness(one: Video, other: Video) -> float:
    return float(ms_ssim(one, other).mean())


def nearest(video: Video, clips: Mapping[str, Video]) -> tuple[str, float]:
    return max(((name, likeness(video, clip)) for name, clip in clips.items()), key=lambda found: found[1])


def motion(video: Video) -> float:
    """Mean absolute change between neighbouring frames, on 4x4 block means so that grain does not pass for motion."""
    rows, columns = video.shape[1] // 4, video.shape[2] // 4
    coarse = (frame[: rows * 4, : columns * 4].reshape(rows, 4, columns, 4, 3).mean((1, 3, 4)) for frame in video)
    return float(np.mean([np.abs(later - earlier).mean() for earlier, later in pairwise(coarse)]))


def saturation(video: Video) -> float:
    """Mean chroma: the largest channel minus the smallest."""
    channels = video[..., 0], video[..., 1], video[..., 2]
    return float((np.maximum.reduce(channels) - np.minimum.reduce(channels)).mean())
