"""Statistics of one video that need no alignment with another. A video is uint8 [T, H, W, 3]."""

import numpy as np
from PIL import Image

MOMENTS, SHORT_SIDE = 8, 192
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# In pixels a step, at a short side of 48. Slower motion has no sure direction.
_LEAST_SPEED = 0.03
_NODES = np.linspace(0, 255, 4, dtype=np.float32)


def glance(video: np.ndarray, moments: int = MOMENTS, short_side: int = SHORT_SIDE) -> np.ndarray:
    """Evenly spaced frames, box-shrunk, so that videos of any size and length are measured alike."""
    frames = video[np.linspace(0, len(video) - 1, min(moments, len(video))).round().astype(int)]
    scale = short_side / min(video.shape[1:3])
    if scale >= 1:
        return frames
    size = round(video.shape[2] * scale), round(video.shape[1] * scale)
    return np.stack([np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BOX)) for frame in frames])


def edges(video: np.ndarray) -> float:
    """The 99th percentile of the luma gradient. Haze, ghosts and blur all lower it."""
    luma = glance(video) @ _LUMA
    gradient = np.hypot(np.diff(luma, axis=1)[:, :, 1:], np.diff(luma, axis=2)[:, 1:])
    return float(np.percentile(gradient, 99))


def motion(video: np.ndarray) -> float:
    """Mean absolute change between neighbouring frames, on 4x4 block means so that grain does not pass for motion."""
    if len(video) < 2:
        return 0.0
    whole = video[:, : video.shape[1] // 4 * 4, : video.shape[2] // 4 * 4]
    rows = np.asarray(np.sum([whole[:, start::4] for start in range(4)], axis=0, dtype=np.int16))
    blocks = np.sum([rows[:, :, start::4] for start in range(4)], axis=0, dtype=np.int16)
    return float(np.abs(np.diff(blocks, axis=0)).mean() / 16)


def heading(video: np.ndarray) -> np.ndarray:
    """Which way the picture moves: right, down and outwards. A unit vector, or a shorter one if little moves.

    Each part is the least-squares speed of that one motion, as in Lucas and Kanade's optical flow.
    """
    luma = glance(video, 32, 48) @ _LUMA
    if len(luma) < 2 or min(luma.shape[1:]) < 2:
        return np.zeros(3)
    change = np.diff(luma, axis=0)
    down, right = np.gradient((luma[1:] + luma[:-1]) / 2, axis=(1, 2))
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, side) for side in luma.shape[1:]), indexing="ij")
    slopes = right, down, columns * right + rows * down
    speeds = np.array([-(slope * change).mean() / (np.square(slope).mean() + 1) for slope in slopes])
    return speeds / np.hypot(np.linalg.norm(speeds), _LEAST_SPEED)


def saturation(video: np.ndarray) -> float:
    """Mean chroma: the largest channel minus the smallest."""
    channels = video[..., 0], video[..., 1], video[..., 2]
    return float((np.maximum.reduce(channels) - np.minimum.reduce(channels)).mean())


def palette(video: np.ndarray) -> np.ndarray:
    """The root of a soft 4x4x4 colour histogram, scaled so that two palettes lie from 0 to 1 apart (Hellinger)."""
    pixels = glance(video, 4, 64).reshape(-1, 3, 1)
    red, green, blue = np.maximum(1 - np.abs(pixels - _NODES) / _NODES[1], 0).swapaxes(0, 1)
    counts = (red[:, :, None] * green[:, None]).reshape(len(pixels), -1).T @ blue
    return np.sqrt(counts.ravel() / len(pixels) / 2)
