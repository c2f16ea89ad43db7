"""The three questions of a run: is the student's video sound, was the student trained, and is it good?"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oracle.golden import load_golden
from oracle.judge.result import Check, Result
from workflows.core.config.compose import settings_of
from workflows.evaluation import signature
from workflows.stages import going_back
from workflows.stages.plan import Plan
from workflows.training.tracking import read_metrics

DRAWS = ("seed", *(f"stage{number}.{key}" for number in (1, 2) for key in ("steps", "global_batch")))
MOST_REASONS = 3


@dataclass(frozen=True)
class Answer:
    holds: bool | None
    """None where it was not asked, or the evidence settles nothing."""
    why: list[str]
    counts: bool = True
    """Whether a no fails the run."""
    checks: list[Check] = field(default_factory=list)

    @property
    def fails(self) -> bool:
        return self.holds is False and self.counts

    @property
    def word(self) -> str:
        return {True: "yes", False: "NO" if self.counts else "no (not gated)", None: "not shown"}[self.holds]

    def to_dict(self) -> dict[str, Any]:
        checks = [check.to_dict() for check in self.checks]
        return {"holds": self.holds, "gated": self.counts, "why": self.why, "checks": checks}


def sound(results: list[Result]) -> Answer:
    failed = [result for result in results if not result.passed]
    if failed:
        return Answer(False, _why_unsound(failed, len(results)))
    subject = "The student's video" if len(results) == 1 else f"Each of the student's {len(results)} videos"
    if not results[0].reference:
        return Answer(True, [f"{subject} is intact. There is no saved reference video (a golden) to compare it with."])
    return Answer(True, [f"{subject} is intact, and matches the saved reference video (the golden)."])


def _why_unsound(failed: list[Result], videos: int) -> list[str]:
    if videos == 1:
        why = ["The student's video is at fault."]
    else:
        why = [f"The student's video is at fault in {', '.join(result.clip.name for result in failed)}."]
    failures = failed[0].failures
    why += [f"{check.name}: {check.detail or 'past its limit'}." for check in failures[:MOST_REASONS]]
    if len(failures) > MOST_REASONS:
        why.append(f"And {len(failures) - MOST_REASONS} more.")
    if all(result.passes_as_rerun for result in failed):
        why.append("It would pass with oracle.tolerance=rerun.")
    return why


def signature_of(plan: Plan) -> signature.Signature:
    metrics = [record for record in read_metrics(plan.run.root) if record["stage"] == "stage2"]
    draws = settings_of(plan.config, *DRAWS)
    draws["stage2.steps"] += going_back.origin_step(plan.run / "stage2")
    return signature.sign(plan.run / "teacher", plan.run / "student", metrics, draws)


def trained(plan: Plan, ours: signature.Signature, golden: Path | None) -> Answer:
    theirs = signature.of_golden(load_golden(golden).provenance, str(golden)) if golden else None
    checks = signature.checks(ours, theirs, plan.config.oracle.least_change)
    if faults := [check.detail for check in checks if not check.passed]:
        return Answer(False, [f"{fault[0].upper()}{fault[1:]}." for fault in faults[:MOST_REASONS]], checks=checks)
    moved = f"Stage 2 moved the weights by {ours['size']:.2g} of their size"
    if not golden:
        why = f"{moved}. There is no golden to compare with."
    elif not theirs:
        why = f"{moved}. The golden has no training signature to compare with."
    elif any(check.name == "change_direction" for check in checks):
        why = f"{moved}, as far and in the same direction as in the run that recorded the golden."
    else:
        why = f"{moved}, about as far as in the run that recorded the golden."
    return Answer(True, [why], checks=checks)


def all_good(evaluation: Mapping[str, Any] | None, is_gated: bool) -> Answer:
    """Of all that the run hands over, from the result of the `evaluate` stage. The worse answer counts."""
    student = good(evaluation["distillation"] if evaluation else None, is_gated)
    if not (evaluation and evaluation.get("adapter")):
        return student
    adapter = good(evaluation["adapter"], is_gated)
    holds = min(student.holds, adapter.holds, key=[False, None, True].index)
    why = [f"For student/, {student.word}.", *student.why, f"For the adapter, {adapter.word}.", *adapter.why]
    return Answer(holds, why, is_gated)


def good(distillation: dict[str, Any] | None, is_gated: bool) -> Answer:
    if not distillation:
        return Answer(None, ["It was not asked: evaluation.enabled is false."])
    holds, why = distillation["good"], distillation["findings"]
    if holds is None:
        reason = distillation["unproved"]
        why = [f"{reason[0].upper()}{reason[1:]}.", *why]
    return Answer(holds, why, is_gated)


def lines(answers: dict[str, Answer]) -> list[str]:
    return [f"{name.capitalize()}: {answer.word}. {' '.join(answer.why)}" for name, answer in answers.items()]
