"""How much of the way from the undistilled baseline to its teacher a student has come."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from oracle.sets.paired import BY_NAME, LEAST_PROMPTS, margin_of_error
from workflows.evaluation.scores import CORRECTIONS, Scores

# What distillation is meant to restore, and how far the baseline must lie from the teacher for a gap to count.
# Ratios are taken as logs. The sign is the side on which a video is worse.
LEAST_GAPS = {
    "accuracy": -0.05,
    "fidelity": -0.025,
    "local_correction": math.log(1.25),
    "correction": math.log(1.25),
    "prompt_match": -1.75,
    "edges": math.log(0.875),
    "feature_distance": 0.05,
}
# Ghosts need more correction than the teacher's samples, and haze needs less.
TWO_SIDED = "correction"
# A student that passes its teacher in these moves away from it again. By each, how far it may do so for nothing.
FREE_OVERSHOOT = {"correction": 0.0, "edges": -LEAST_GAPS["edges"]}
# In margins of error. Several measures are tried, and one margin would often be passed by chance.
LEAST_CLARITY = 1.4
# A student has left the baseline behind from the first share of the gap, and is good from the second.
LEFT_BEHIND, ENOUGH = 0.5, 0.6
# As a factor, on the side of the teacher that the baseline is not on.
FURTHEST_OVERSHOOT = 2.0


@dataclass(frozen=True)
class Gap:
    measure: str
    closed: float
    """0 at the baseline and 1 at the teacher."""
    margin: float
    """Of error, at 95%."""
    width: float
    """From the teacher to the baseline."""
    clarity: float
    """That width, in margins of its own error."""
    is_ahead: bool
    """Of the baseline, beyond the error."""
    is_behind: bool
    """The teacher, beyond the error."""
    overshoot: float = 1.0
    """The factor by which the student has passed the teacher, where that too is a fault."""

    def is_at_baseline(self, decides: bool) -> bool:
        """On the measure that decides, the student must show a lead. On any other, its lack must be clear."""
        if self.overshoot > 1 or not self.is_behind or self.closed >= LEFT_BEHIND:
            return False
        return self.closed + self.margin < LEFT_BEHIND or (decides and not self.is_ahead)

    @property
    def overshoots(self) -> bool:
        """Good students are often sharper than their teachers, so only one that is further off than the baseline."""
        return self.overshoot > FURTHEST_OVERSHOOT and self.closed < 0 and self.is_behind

    @property
    def is_enough(self) -> bool:
        return self.closed >= ENOUGH and self.is_ahead

    def to_dict(self) -> dict[str, Any]:
        return {"closed": self.closed, "interval": [self.closed - self.margin, self.closed + self.margin]}

    def __str__(self) -> str:
        low, high = self.to_dict()["interval"]
        return f"{self.closed:.0%} of the gap in {self.measure} ({low:.0%} to {high:.0%})"


def gaps(teacher: Scores, baseline: Scores, student: Scores) -> list[Gap]:
    """The one that decides comes first: the checker's, or else the clearest."""
    # A model that memorises picks one of a caption's clips by chance, and most measures then tell only which.
    names = ["accuracy", "fidelity"] if teacher.memorises else [name for name in LEAST_GAPS if name != "fidelity"]
    found = []
    for name in names:
        offsets = _offsets(name, teacher, baseline, student)
        if offsets is not None and (gap := _gap(name, *offsets)):
            found.append(gap)
    if "accuracy" in teacher.values and not any(gap.measure == "accuracy" for gap in found):
        return []  # The checker finds nothing for distillation to mend.
    # Ghosts show best in the local correction, and haze in the plain one. The narrower gap mostly reflects texture.
    corrections = [gap for gap in found if gap.measure in CORRECTIONS]
    if len(corrections) > 1:
        found.remove(min(corrections, key=lambda gap: gap.width))
    return sorted(found, key=lambda gap: (gap.measure != "accuracy", -gap.clarity))


def _offsets(name: str, *rows: Scores) -> np.ndarray | None:
    """From the first row to each other: [rows, prompts]. With too few prompts, [rows, samples]."""
    tables = [row.values.get(name, {}) for row in rows]
    if name == "fidelity" and "nearest" in rows[0].values:
        tables = [_beside_the_same_clip(row, rows[0]) for row in rows]
    by_prompt = [np.stack([table[p] for table in tables]) for p in tables[0] if all(p in table for table in tables)]
    if BY_NAME[name].kind == "ratio":
        by_prompt = [np.log(values + BY_NAME[name].floor) for values in by_prompt]
    if len(by_prompt) >= LEAST_PROMPTS:
        by_prompt = [values.mean(1, keepdims=True) for values in by_prompt]
    if sum(values.shape[1] for values in by_prompt) < LEAST_PROMPTS:
        return None
    values = np.concatenate(by_prompt, 1)
    return values[1:] - values[0] if np.isfinite(values).all() else None


def _beside_the_same_clip(row: Scores, teacher: Scores) -> dict[str, np.ndarray]:
    """Each sample's fidelity less the teacher's for that clip. Some clips are learnt better than others."""
    found = {}
    for prompt, picks in row.values["nearest"].items():
        theirs, their_picks = teacher.values["fidelity"][prompt], teacher.values["nearest"][prompt]
        usual = [theirs[their_picks == pick].mean() if pick in their_picks else theirs.mean() for pick in picks]
        found[prompt] = row.values["fidelity"][prompt] - usual
    return found


def _gap(name: str, baseline: np.ndarray, student: np.ndarray) -> Gap | None:
    width = float(baseline.mean())
    size = width / LEAST_GAPS[name]
    clarity = abs(width) / max(margin_of_error(baseline), 1e-12)
    if (abs(size) if name == TWO_SIDED else size) < 1 or clarity < LEAST_CLARITY:
        return None
    # In widths of the gap, so that the baseline's mean is 1.
    baseline, student = baseline / width, student / width
    left = float(student.mean())
    margin = margin_of_error(student - left * baseline)  # The delta method, for a ratio of two means.
    overshoot = 1.0
    if name in FREE_OVERSHOOT and left < 0:
        overshoot = math.exp(-left * abs(width))
        left = max(-left - FREE_OVERSHOOT[name] / abs(width), 0)
    is_ahead = float((baseline - student).mean()) > margin_of_error(baseline - student)
    return Gap(name, 1 - left, margin, abs(width), clarity, is_ahead, left > margin_of_error(student), overshoot)
