"""One set of videos against another on one measure, with an interval over the prompts that both were made from."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# On real teachers and students, means over six prompts tell good sets from bad ones, and means over four do not.
LEAST_PROMPTS = 6


@dataclass(frozen=True)
class Measure:
    name: str
    kind: Literal["ratio", "share", "difference"]
    """A ratio is averaged geometrically. A share is of the reference's mean, for values that may be near 0."""
    limits: tuple[float, float]
    faults: tuple[str, str]
    """What it means to lie below, and above."""
    usual: tuple[float, float] = (-math.inf, math.inf)
    floor: float = 0.0
    """Values this small are noise."""
    mean_decides: bool = False
    """Past its limit it fails, however wide the interval. A bad model's prompts scatter, and that is no excuse."""

    @property
    def parity(self) -> float:
        return 0.0 if self.kind == "difference" else 1.0


_INF = math.inf
# Good students are often sharper, slower, or more or less saturated than their teachers. Only extremes fail those.
MEASURES = (
    Measure("accuracy", "difference", (-0.1, _INF), ("wrong more often", "")),
    Measure("entropy", "share", (0.8, _INF), ("less varied", ""), floor=0.1),
    Measure("fidelity", "difference", (-0.05, _INF), ("further from the training clips", "")),
    Measure("edges", "ratio", (0.75, _INF), ("blurred or hazy", ""), floor=1.0, mean_decides=True),
    Measure("motion", "ratio", (1 / 3, 3.0), ("frozen or nearly so", "flickering"), (0.6, 1.7), floor=0.05),
    Measure("saturation", "ratio", (0.4, 2.5), ("washed out", "oversaturated"), (0.6, 1.7), floor=1.0),
    Measure("diversity", "share", (1 / 3, _INF), ("the same at every seed", ""), (0.6, _INF), floor=0.05),
    Measure("colour_distance", "difference", (-_INF, 0.25), ("", "of other colours")),
    Measure("prompt_following", "share", (1 / 3, _INF), ("the same for every prompt", ""), floor=0.03),
    Measure("prompt_match", "difference", (-3.5, _INF), ("further from their prompts", "")),
    Measure("feature_distance", "difference", (-_INF, 0.3), ("", "of other things")),
    # Only where videos start from an image.
    Measure("image_distance", "difference", (-_INF, 0.25), ("", "further from their images")),
    Measure("departure", "ratio", (1 / 3, _INF), ("copies of their first frames", ""), (0.6, _INF), floor=0.5),
)


@dataclass(frozen=True)
class Finding:
    measure: Measure
    mean: float
    low: float
    high: float
    """`low` and `high` bound the mean, at 95%."""

    @property
    def is_above(self) -> bool:
        return self.mean > self.measure.parity

    @property
    def is_clear(self) -> bool:
        """Whether the two sets differ by more than the choice of prompts explains."""
        return not self.low <= self.measure.parity <= self.high

    @property
    def shortfall(self) -> float:
        """How far it lies towards a limit: 0 at parity or on a side with none, and 1 at the limit."""
        parity = self.measure.parity
        return (self.mean - parity) / (self.measure.limits[self.is_above] - parity)

    @property
    def status(self) -> str:
        if self.shortfall > 1:
            return "FAIL" if self.is_clear or self.measure.mean_decides else "unclear"
        return "warn" if self.is_clear and not self.measure.usual[0] <= self.mean <= self.measure.usual[1] else "pass"

    def number(self, value: float) -> str:
        return f"{value:+.3f}" if self.measure.kind == "difference" else f"{value:.2f}x"

    def to_dict(self) -> dict[str, Any]:
        limits = [limit if math.isfinite(limit) else None for limit in self.measure.limits]
        figures = {"mean": self.mean, "interval": [self.low, self.high], "limits": limits}
        return {"status": self.status, "kind": self.measure.kind} | figures

    def __str__(self) -> str:
        return f"{self.measure.name} {self.number(self.mean)} ({self.number(self.low)} to {self.number(self.high)})"


def compare(measure: Measure, ours: np.ndarray, theirs: np.ndarray) -> Finding | None:
    """From one value a prompt on each side. None if there are under four, or the reference has nothing to share."""
    if len(ours) < 4 or (measure.kind == "share" and theirs.mean() < measure.floor):
        return None
    if measure.kind == "ratio":
        return Finding(measure, *map(math.exp, _interval(np.log((ours + measure.floor) / (theirs + measure.floor)))))
    scale = theirs.mean() if measure.kind == "share" else 1.0
    return Finding(measure, *_interval(measure.parity + (ours - theirs) / scale))


def _interval(values: np.ndarray) -> tuple[float, float, float]:
    mean, reach = values.mean(), students_t(len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return float(mean), float(mean - reach), float(mean + reach)


def students_t(freedom: int) -> float:
    """Its 97.5th percentile, by Abramowitz and Stegun's 26.7.5. SciPy would add a third to the oracle's install."""
    return sum(term / freedom**power for power, term in enumerate((1.95996, 2.37227, 2.82250, 2.55585, 1.58953)))
