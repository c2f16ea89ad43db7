"""Hard cuts between scenes. A dissolve is not one."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

SIDE = 32
# A cut changes the picture by at least this many levels, and this many times more than any step near it does.
LEAST_CHANGE, SUDDENNESS, NEAR = 10.0, 2.0, 3
# Amid fast motion no step stands out, but the colours do: a Hellinger distance between histograms.
OTHER_COLOURS = 0.45


def thumbnail(frame: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).resize((SIDE, SIDE), Image.Resampling.BOX), np.float32)


def last_cut(thumbnails: Sequence[np.ndarray]) -> int:
    """The index of the frame that begins the last scene; 0 if there is only one."""
    frames = np.stack(thumbnails)
    changes = np.abs(np.diff(frames, axis=0)).mean((1, 2, 3))
    moving = np.flatnonzero(changes)  # A slow clip repeats its frames.
    for place in reversed(range(len(moving))):
        step = moving[place]
        if changes[step] < LEAST_CHANGE:
            continue
        near = np.delete(changes[moving[max(place - NEAR, 0) : place + NEAR + 1]], min(place, NEAR))
        colours = np.linalg.norm(_colours(frames[step]) - _colours(frames[step + 1])) / 2**0.5
        if changes[step] > SUDDENNESS * near.max(initial=0) or colours > OTHER_COLOURS:
            return int(step) + 1
    return 0


def _colours(frame: np.ndarray) -> np.ndarray:
    """The roots of a 4x4x4 histogram. A pixel is shared among its nearest bins, so that a slow fade jumps nowhere."""
    shares = np.maximum(1 - np.abs(frame.reshape(-1, 3, 1) / 85 - np.arange(4)), 0)
    return np.sqrt(np.einsum("pr,pg,pb->rgb", *shares.transpose(1, 0, 2)) / len(shares))
