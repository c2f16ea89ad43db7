"""An early alarm from the figures that every step logs. It only calls a validation, which decides."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from statistics import median, quantiles
from typing import Any

# A figure is judged by the least of its last few values, against the lowest level that it has had over many.
# That level is their upper quartile, as a loss jumps with the sigma that was drawn, and with the expert.
FEW, MANY = 5, 20
# Too high a rate does harm from the second step, so for a while the very first value counts as such a level.
FIRST_VALUE_COUNTS = 100
# The critic's loss is a flow loss, which varies little in a healthy run.
MOST_GROWTH = {"critic/loss": 5.0}
MOST_OTHER_GROWTH = 10.0
OURS, TEACHERS = "student/latent_std", "student/teacher_latent_std"
USUAL_SPREAD = (0.3, 1.6)
# The harm takes some steps to show in the samples. So while the alarm rings it calls again, and then ever less often.
FIRST_GAP, CALLS_AT_THAT_GAP = 10, 6
QUIET_STEPS = 100


class Series:
    def __init__(self) -> None:
        self.values: deque[float] = deque(maxlen=MANY)
        self.count = 0
        self.first = self.lowest = float("inf")

    def add(self, value: float) -> None:
        self.values.append(value)
        self.count += 1
        if self.count == 1:
            self.first = value
        if self.count >= MANY:
            self.lowest = min(self.lowest, quantiles(self.values, n=4)[-1])

    @property
    def latest(self) -> list[float]:
        """Empty until there are enough."""
        return list(self.values)[-FEW:] if self.count >= FEW else []

    @property
    def usual(self) -> float:
        return min(self.lowest, self.first) if self.count <= FIRST_VALUE_COUNTS else self.lowest


class Alarm:
    def __init__(self) -> None:
        self.growing: dict[str, Series] = defaultdict(Series)
        self.spread = Series()
        self.calls = 0
        self.next_call = self.last_rang = 0

    def hear(self, step: int, figures: Mapping[str, float]) -> str | None:
        """Why a validation is wanted now, if one is."""
        for name, value in figures.items():
            if name.endswith(("/loss", "/grad_norm")) and value:
                self.growing[name].add(value)
        if figures.get(TEACHERS):
            self.spread.add(figures[OURS] / figures[TEACHERS])
        cause = self._cause()
        if cause is None:
            return None
        if step - self.last_rang > QUIET_STEPS:
            self.calls = self.next_call = 0
        self.last_rang = step
        if step < self.next_call:
            return None
        self.calls += 1
        self.next_call = step + FIRST_GAP * 2 ** max(self.calls - CALLS_AT_THAT_GAP, 0)
        return cause

    def replay(self, metrics: Iterable[Mapping[str, Any]]) -> dict[int, str]:
        """Hear what stage 2 has logged so far. Returns its calls, by step."""
        steps = (record for record in metrics if record["stage"] == "stage2" and "speed/seconds" in record)
        return {record["step"]: cause for record in steps if (cause := self.hear(record["step"], record))}

    def _cause(self) -> str | None:
        for name, series in sorted(self.growing.items(), reverse=True, key=lambda each: each[0] in MOST_GROWTH):
            growth = min(series.latest, default=0) / series.usual
            if growth > MOST_GROWTH.get(name, MOST_OTHER_GROWTH):
                return f"{name} has grown {growth:,.0f}-fold, from {series.usual:.2g}"
        spread = median(self.spread.latest or [1])
        if not USUAL_SPREAD[0] <= spread <= USUAL_SPREAD[1]:
            return f"the student's latents spread {spread:.2g} times as widely as the teacher's"
        return None
