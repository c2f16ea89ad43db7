"""What can be said of a clip without a golden. Scene cuts and fast pans must pass."""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from oracle.statistics import Reading

if TYPE_CHECKING:
    from oracle.pixels import Picture

_REACH = 3  # frames on either side within which a picture that leaves and comes back is a flash
_RUN = 5  # steps of which most must be cuts before the clip counts as incoherent
_LATTICE = 64  # samples along the short side, roughly


class History:
    """The last few frames of one clip, thinned out."""

    def __init__(self) -> None:
        self.samples: deque[np.ndarray] = deque(maxlen=_REACH * 2 + 1)
        self.distances: deque[list[float]] = deque(maxlen=_REACH * 2 + 1)
        self.steps: deque[float] = deque([0.0] * _RUN, maxlen=_RUN)
        self.blocks: list[np.ndarray] = []

    def add(self, picture: "Picture", luma_std: float) -> dict[str, Reading]:
        stride = min(picture.luma.shape) // _LATTICE | 1  # odd, so that it does not lock on to a codec's grid
        sample = picture.luma[::stride, ::stride] / np.float32(3)
        self.samples.appendleft(sample)
        self.distances.appendleft([float(np.abs(sample - older).mean()) for older in self.samples])
        first, before = self.blocks or (picture.blocks, picture.blocks)
        self.blocks = [first, picture.blocks]
        spread = float(picture.blocks[0].std() + before[0].std()) / 2
        self.steps.append(float(np.abs(picture.blocks[0] - before[0]).mean()) / (spread + 2))
        return {
            "static": Reading(float(picture.energy.mean()) / (2 * luma_std**2 + 50)),
            "flashing": self._excursion(),
            "churn": Reading(sorted(self.steps)[_RUN // 2], lag=_RUN // 2),
            "movement": Reading(float(np.abs(picture.blocks - first).max())),
        }

    def _excursion(self) -> Reading:
        """How much further an in-between frame is from both ends than they are from each other. A cut gives 0."""
        now = self.distances[0]
        readings = [
            Reading(min(now[middle], self.distances[middle][end - middle]) - now[end], lag=middle)
            for end in range(2, len(now))
            for middle in range(1, end)
        ]
        return max([Reading(0.0), *readings], key=lambda reading: reading.value)
