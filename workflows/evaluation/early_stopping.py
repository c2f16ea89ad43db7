"""What validation makes of a student in training: whether it is the best so far, and whether to stop."""

from collections.abc import Sequence
from dataclasses import dataclass

from workflows.core.config.schema import Config
from workflows.core.logs import counted
from workflows.evaluation.scores import Scores, findings, merit

BEST = "best"
# These swing past their limits in a healthy run, until the learning rate falls.
SUBTLE = ("accuracy", "entropy", "fidelity", "correction", "local_correction")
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

    def __str__(self) -> str:
        state = "not clearly behind the teacher in any measure"
        if self.failing:
            state = f"still behind the teacher in {', '.join(self.failing)}"
        return f"Validation at step {self.step}: {state}."


def assess(step: int, student: Scores, teacher: Scores, start: Scores) -> ValidationResult:
    """A student begins as the few-step teacher, far from good. Only what it loses from there is a fault of training."""
    now = findings(student, teacher, teacher)
    since = findings(student, start, teacher)
    failing = {name: finding for name, finding in now.items() if finding.status == "FAIL"}
    lost = []
    for name, finding in failing.items():
        if name in SUBTLE or name not in since:
            continue
        if since[name].status == "FAIL" and since[name].is_above == finding.is_above:
            lost.append(f"{finding.measure.faults[finding.is_above]} ({finding})")
    figures = {f"validation/{name}_to_teacher": finding.mean for name, finding in now.items()}
    if (accuracy := student.mean("accuracy")) is not None:
        figures["validation/accuracy"] = accuracy
    return ValidationResult(step, figures, merit(student, teacher), list(failing), lost)


def best(history: Sequence[ValidationResult]) -> ValidationResult:
    return max(history, key=lambda each: (-len(each.failing), each.merit, each.step))


def reason_to_stop(history: Sequence[ValidationResult], patience: int) -> str | None:
    """DMD swings, so one bad validation is not enough."""
    if not patience or len(history) < patience or not all(each.lost for each in history[-patience:]):
        return None
    return (
        f"At {counted(patience, 'validation')} in a row the student was worse than both its teacher and its own start. "
        f"Its videos are {'; '.join(history[-1].lost)}."
    )
