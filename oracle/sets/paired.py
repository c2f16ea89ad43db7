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
    sure: tuple[float, float] = (-math.inf, math.inf)
    """Outside these it is unclear, and so shows neither that a set is bad nor that it is good."""
    far: tuple[float, float] = (-math.inf, math.inf)
    """No single good video lies beyond these. So if all of a set's do, it fails, however few they are."""

    @property
    def parity(self) -> float:
        return 0.0 if self.kind == "difference" else 1.0


_INF = math.inf
# Good students are often sharper, slower, or more or less saturated than their teachers. Only extremes fail those.
MEASURES = (
    Measure("accuracy", "difference", (-0.1, _INF), ("wrong more often", ""), far=(-0.5, _INF)),
    Measure("entropy", "share", (0.8, _INF), ("less varied", ""), floor=0.1),
    Measure("fidelity", "difference", (-0.05, _INF), ("further from the training clips", ""), far=(-0.2, _INF)),
    # Only where the teacher is at hand. These limits are for students whose baseline is so poor that any beats it.
    Measure(
        "correction", "ratio", (-_INF, 6.0), ("", "implausible to the teacher"), (0.5, 2.0), 1e-12, sure=(1 / 3, 3.0)
    ),
    Measure("local_correction", "ratio", (-_INF, 2.5), ("", "implausible in places"), sure=(0, 2.0)),
    Measure("edges", "ratio", (0.75, _INF), ("blurred or hazy", ""), floor=1.0, mean_decides=True, far=(0.35, _INF)),
    Measure("motion", "ratio", (1 / 3, 3.0), ("frozen or nearly so", "flickering"), (0.6, 1.7), 0.05, far=(0.1, 10)),
    Measure("heading", "share", (-1 / 3, _INF), ("moving the wrong way", ""), (0.5, _INF), floor=0.4),
    Measure("saturation", "ratio", (0.4, 2.5), ("washed out", "oversaturated"), (0.6, 1.7), 1.0, far=(0.15, 6)),
    Measure("diversity", "share", (1 / 3, _INF), ("the same at every seed", ""), floor=0.05, sure=(0.75, _INF)),
    Measure("distinctness", "share", (1 / 3, _INF), ("repeated from prompt to prompt", ""), (0.6, _INF), floor=0.02),
    Measure("colour_distance", "difference", (-_INF, 0.25), ("", "of other colours"), far=(-_INF, 0.5)),
    Measure("prompt_following", "share", (1 / 3, _INF), ("the same for every prompt", ""), floor=0.03),
    Measure("prompt_match", "difference", (-3.5, _INF), ("further from their prompts", ""), far=(-10, _INF)),
    Measure("feature_distance", "difference", (-_INF, 0.1), ("", "unlike the teacher's as a set")),
    # Only where videos start from an image.
    Measure("image_distance", "difference", (-_INF, 0.25), ("", "further from their images"), far=(-_INF, 0.6)),
    Measure(
        "departure", "ratio", (1 / 3, _INF), ("copies of their first frames", ""), (0.6, _INF), 0.5, far=(0.1, _INF)
    ),
)
BY_NAME = {measure.name: measure for measure in MEASURES}


@dataclass(frozen=True)
class Finding:
    measure: Measure
    mean: float
    low: float
    high: float
    """`low` and `high` bound the mean, at 95%. With too few videos for that, they are the lowest and the highest."""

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
        if not self.measure.sure[0] <= self.mean <= self.measure.sure[1]:
            return "unclear"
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
    values = _relative(measure, ours, theirs)
    if not np.isfinite(values).all():
        return None
    if measure.kind == "ratio":
        mean, margin = float(np.log(values).mean()), margin_of_error(np.log(values))
        return Finding(measure, math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))
    mean, margin = float(values.mean()), margin_of_error(values)
    return Finding(measure, mean, mean - margin, mean + margin)


def far_out(measure: Measure, ours: np.ndarray, theirs: np.ndarray) -> Finding | None:
    """For videos too few to give an interval. None unless every one lies far past the same limit."""
    if measure.kind == "share":
        return None
    values = _relative(measure, ours, theirs)
    if (values < measure.far[0]).all() or (values > measure.far[1]).all():
        return Finding(measure, float(np.median(values)), float(values.min()), float(values.max()))
    return None


def _relative(measure: Measure, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    if measure.kind == "ratio":
        return (ours + measure.floor) / (theirs + measure.floor)
    scale = theirs.mean() if measure.kind == "share" else 1.0
    return measure.parity + (ours - theirs) / scale


def margin_of_error(values: np.ndarray) -> float:
    """Of their mean, at 95%."""
    return float(students_t(len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5)


def students_t(freedom: int) -> float:
    """Its 97.5th percentile, by Abramowitz and Stegun's 26.7.5. SciPy would add a third to the oracle's install."""
    return sum(term / freedom**power for power, term in enumerate((1.95996, 2.37227, 2.82250, 2.55585, 1.58953)))
