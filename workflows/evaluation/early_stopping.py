"""What validation makes of a student in training: whether it is the best so far, and whether to stop."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from workflows.core import records
from workflows.core.config.schema import Config
from workflows.core.logs import counted
from workflows.evaluation.scores import Scores, findings, merit

BEST = "best"
HISTORY = "validation/watch.json"
# These swing past their limits in a healthy run, until the learning rate falls.
SUBTLE = ("accuracy", "entropy", "fidelity", "correction", "local_correction")
# A bad validation that the alarm called is repeated after so many steps. A swing is over by then.
SECOND_LOOK = 10
OF_ONE_SAMPLE = ("edges", "motion", "saturation", "fidelity")


def is_on(config: Config) -> bool:
    """With one validation, at the end, there is nothing to stop or to choose from."""
    return 0 < config.validation.every < config.stage2.steps


@dataclass(frozen=True)
class ValidationResult:
    step: int
    figures: dict[str, float]
    merit: float
    failing: list[str]
    """The measures on which the student is clearly worse than its teacher."""
    lost: list[str]
    """Of those, in words, the ones on which it is also clearly worse than it began."""
    is_usable: bool = False
    """Whether it has lost nothing, and is better than it began."""
    alarm: str | None = None
    """Why the alarm called it, if it did."""

    def __str__(self) -> str:
        state = "not clearly behind the teacher in any measure"
        if self.failing:
            state = f"still behind the teacher in {', '.join(self.failing)}"
        return f"Validation at step {self.step}: {state}."


@dataclass
class History:
    """A stage's validations so far."""

    looks: list[ValidationResult]
    """Those of `validation.every`."""
    alarms: list[ValidationResult]

    @classmethod
    def read(cls, stage: Path, before: float = math.inf) -> "History":
        stored = records.read_record(stage / HISTORY) or {}
        looks, alarms = (
            [ValidationResult(**each) for each in stored.get(kind, []) if each["step"] < before]
            for kind in ("looks", "alarms")
        )
        return cls(looks, alarms)

    def second_look(self) -> tuple[int, str | None] | None:
        """The step at which the alarm's last validation is to be repeated, if it was bad, and why it had rung."""
        if not (self.alarms and self.alarms[-1].lost):
            return None
        return self.alarms[-1].step + SECOND_LOOK, self.alarms[-1].alarm

    def write(self, stage: Path) -> None:
        records.write_record(stage / HISTORY, asdict(self))


def assess(step: int, student: Scores, teacher: Scores, start: Scores, alarm: str | None = None) -> ValidationResult:
    """A student begins as the few-step teacher, far from good. Only what it loses from there is a fault of training."""
    now = findings(student, teacher, teacher)
    since = findings(student, start, teacher)
    failing = {name: finding for name, finding in now.items() if finding.status == "FAIL"}
    worse = {
        name: f"{finding.measure.faults[finding.is_above]} ({finding})"
        for name, finding in failing.items()
        if name in since and since[name].status == "FAIL" and since[name].is_above == finding.is_above
    }
    # A critic that has diverged shows in the correction alone. With the alarm ringing, that is no mere swing.
    lost = [words for name, words in worse.items() if name not in SUBTLE or (alarm and name == "correction")]
    figures = {f"validation/{name}_to_teacher": finding.mean for name, finding in now.items()}
    if (accuracy := student.mean("accuracy")) is not None:
        figures["validation/accuracy"] = accuracy
    ours = merit(student, teacher)
    return ValidationResult(step, figures, ours, list(failing), lost, not worse and ours > merit(start, teacher), alarm)


def best(history: Sequence[ValidationResult]) -> ValidationResult:
    return max(history, key=lambda each: (each.is_usable, -len(each.failing), each.merit, each.step))


def reason_to_stop(history: Sequence[ValidationResult], patience: int) -> str | None:
    """DMD swings, so one bad validation is not enough. `history` has those of one kind."""
    last = history[-1]
    if not patience or not last.lost:
        return None
    needed = 2 if last.alarm else patience
    if len(history) < needed or not all(each.lost for each in history[-needed:]):
        return None
    when = f"The alarm rang, as {last.alarm}. At" if last.alarm else "At"
    when += f" {counted(needed, 'validation')} in a row"
    return (
        f"{when} the student was worse than both its teacher and its own start. Its videos are {'; '.join(last.lost)}."
    )
