"""Each video judged alone, as a clip with no golden is, so that no broken one hides in the mean of its set."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from oracle.judge import no_golden
from oracle.sets.samples import Samples
from oracle.video import Frame

# By the number that a stored sample holds. A video gets the first that applies.
FAULTS = ("intact", "NaN", "blank", "noise", "frozen", "flashing", "incoherent")
INTACT, NOT_FINITE, BLANK, NOISE, FROZEN, FLASHING, INCOHERENT = range(len(FAULTS))
FAULT_OF_CHECK = {
    "luma_std": BLANK,
    "static": NOISE,
    "temporal_diff": FROZEN,
    "frozen_tail": FROZEN,
    "movement": FROZEN,
    "flashing": FLASHING,
    "churn": INCOHERENT,
}
# A calm scene can pass for frozen, and a flashlight for flashing. Nothing that a prompt asks for passes for these.
GROSS = (NOT_FINITE, BLANK, NOISE)
# Of the set, over the reference's share.
ALLOWED_EXCESS = 0.05
STATUSES = ("pass", "warn", "unclear", "FAIL")


def fault_of(frames: Iterable[Frame], count: int) -> int:
    """Reads all the frames, of which `count` are expected."""
    from oracle.measure.stream import measure

    measured = measure(frames, None, count)
    found = [FAULT_OF_CHECK[check.name] for check in no_golden.checks(measured) if not check.passed]
    if measured.frames < 2:
        found.append(FROZEN)
    return min(found, default=INTACT)


def count_faults(samples: Samples) -> Counter[int]:
    return Counter(int(sample["fault"]) for seeds in samples.values() for sample in seeds)


@dataclass(frozen=True)
class Tally:
    """How many videos of a set, and of its reference, have each fault."""

    ours: Counter[int]
    theirs: Counter[int]

    @property
    def status(self) -> str:
        """The worst over each fault and over all together, so that the reference's kind excuses no other."""
        kinds = [[fault] for fault in self.ours if fault != INTACT]
        every = list(range(1, len(FAULTS)))
        return max((self._status(faults) for faults in (*kinds, every)), key=STATUSES.index)

    def _status(self, faults: list[int]) -> str:
        ours = sum(self.ours[fault] for fault in faults)
        theirs = sum(self.theirs[fault] for fault in faults)
        excess = ours / self.ours.total() - theirs / self.theirs.total()
        if excess <= 0:
            return "pass"
        if not theirs and set(faults) <= set(GROSS):
            return "FAIL" if ours > 1 or faults == [NOT_FINITE] else "unclear"
        if excess <= ALLOWED_EXCESS:
            return "warn"
        pooled = (ours + theirs) / (self.ours.total() + self.theirs.total())
        error = math.sqrt(pooled * (1 - pooled) * (1 / self.ours.total() + 1 / self.theirs.total()))
        return "FAIL" if excess > 1.96 * error else "unclear"

    def to_dict(self) -> dict[str, Any]:
        return {"status": self.status, "share": share(self.ours), "reference_share": share(self.theirs)}

    def in_words(self, reference: str) -> str:
        kinds = ", ".join(f"{count} {FAULTS[fault]}" for fault, count in sorted(self.ours.items()) if fault != INTACT)
        return f"{_of_all(self.ours)} videos are broken ({kinds}), against {_of_all(self.theirs)} of {reference}"


def share(faults: Counter[int]) -> float:
    return 1 - faults[INTACT] / faults.total()


def _of_all(faults: Counter[int]) -> str:
    return f"{faults.total() - faults[INTACT]} of {faults.total()}"
