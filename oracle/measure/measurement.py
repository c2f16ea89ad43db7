"""What is left of a clip once it has been measured."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oracle.judge.checks import EXACT_CHECKS
from oracle.measure.statistics import Reading, Region, Trend


class Peak(NamedTuple):
    value: float
    frame: int
    region: Region | None


@dataclass
class Measurement:
    frames: int = 0
    peaks: dict[str, Peak] = field(default_factory=dict)
    """The highest value of each statistic. NaN counts as highest."""
    golden_samples: list[np.ndarray] = field(default_factory=list)
    """The golden's first frame, and a few later ones."""
    trends: array = field(default_factory=lambda: array("d"))
    _curves: dict[str, array] = field(default_factory=dict)

    def note(self, name: str, reading: Reading, frames: int = 1) -> None:
        """Record a reading that stands for the last `frames` frames."""
        self._curves.setdefault(name, array("d")).extend([reading.value] * frames)
        if name not in self.peaks or reading.value > self.peaks[name].value or math.isnan(reading.value):
            self.peaks[name] = Peak(reading.value, max(0, self.frames - 1 - reading.lag), reading.region)

    def curve(self, name: str) -> np.ndarray:
        return np.array(self._curves.get(name, ()))

    def trend(self) -> Trend:
        return Trend(*np.reshape(self.trends, (-1, len(Trend._fields))).T)

    def is_past(self, limits: Mapping[str, float]) -> bool:
        return any(c.name in self.peaks and not self.peaks[c.name].value <= limits[c.name] for c in EXACT_CHECKS)
