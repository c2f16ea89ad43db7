"""What can be said of a clip without a golden. Scene cuts, fades, calm moments and fast pans must pass."""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from oracle.judge.checks import MIN_MOVEMENT
from oracle.measure.statistics import Reading

if TYPE_CHECKING:
    from oracle.measure.pixels import Picture

_REACH = 3  # frames on either side within which a picture that leaves and comes back is a flash
_LATTICE = 64  # samples along the short side, roughly


class History:
    """The last few frames of one clip, thinned out."""

    def __init__(self) -> None:
        self.samples: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_REACH * 2 + 1)
        self.distances: deque[np.ndarray] = deque(maxlen=_REACH * 2 + 1)
        self.blocks: np.ndarray | None = None
        self.resting: np.ndarray | None = None
        self.rested = 0

    def add(self, picture: "Picture", luma_std: float) -> dict[str, Reading]:
        stride = min(picture.luma.shape) // _LATTICE | 1  # odd, so that it does not lock on to a codec's grid
        sample = picture.luma[::stride, ::stride] / np.float32(256)
        colour = picture.blocks.mean((1, 2))
        self.samples.appendleft((sample, colour))
        # To each earlier frame, pixel by pixel and in mean colour: motion can hide a flash from the first alone.
        distances = [[np.abs(sample - older).mean(), *np.abs(colour - tint)] for older, tint in self.samples]
        self.distances.appendleft(np.array(distances))
        unrelated = 0.0 if self.blocks is None else _unrelatedness(picture.blocks[0], self.blocks)
        self.blocks = picture.blocks[0]
        # Against the frame at which the rest began: slow motion adds up, and noise on a frozen picture does not.
        if self.resting is None or np.abs(picture.blocks - self.resting).max() >= MIN_MOVEMENT:
            self.resting, self.rested = picture.blocks, 0
        else:
            self.rested += 1
        flash, variance = self._excursion(), luma_std**2 + 4
        # Dither also makes neighbours unrelated, but it leaves the picture in the blocks' means.
        unrelated_pixels, within_blocks = picture.energy.mean() / (2 * variance), 1 - self.blocks.var() / variance
        return {
            "static": Reading(max(float(min(unrelated_pixels, within_blocks)), 0.0)),
            "flashing": flash._replace(value=flash.value / (luma_std + 16)),
            "churn": Reading(unrelated),
            "rested": Reading(self.rested),
            "level": Reading(float(colour[0])),
        }

    def _excursion(self) -> Reading:
        """How much further an in-between frame is from both ends than they are from each other. A cut gives 0."""
        now = self.distances[0]
        readings = [
            Reading(float((np.minimum(now[middle], self.distances[middle][end - middle]) - now[end]).max()), lag=middle)
            for end in range(2, len(now))
            for middle in range(1, end)
        ]
        return max([Reading(0.0), *readings], key=lambda reading: reading.value)


def _unrelatedness(a: np.ndarray, b: np.ndarray) -> float:
    """1 - the correlation of two pictures at the shift that fits best, so that a pan scores low at any speed."""
    a, b = a - a.mean(), b - b.mean()
    shared = np.fft.irfft2(np.fft.rfft2(a) * np.fft.rfft2(b).conj(), a.shape).max() / a.size
    power = a.var() + b.var()
    return max(0.0, float((power - 2 * shared) / (power + 20)))
