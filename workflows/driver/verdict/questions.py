"""The three questions of a run: is the student's video sound, was the student trained, and is it good?"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oracle.golden import load_golden
from oracle.judge.result import Check, Result
from workflows.core.config.compose import settings_of
from workflows.evaluation import signature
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
    subject = "The student's video" if len(results) == 1 else f"Each of the student's {len(results)} videos"
    if failed := [result for result in results if not result.passed]:
        reasons = [f"{check.name}: {check.detail or 'past its limit'}." for check in failed[0].failures]
        more = [f"And {len(reasons) - MOST_REASONS} more."] * (len(reasons) > MOST_REASONS)
        which = f" in {', '.join(result.clip.name for result in failed)}" * (len(results) > 1)
        hint = ["It would pass with oracle.tolerance=rerun."] * all(result.passes_as_rerun for result in failed)
        return Answer(False, [f"The student's video is at fault{which}.", *reasons[:MOST_REASONS], *more, *hint])
    if results[0].reference:
        return Answer(True, [f"{subject} matches the golden{', as a rerun does' * (results[0].tolerance == 'rerun')}."])
    return Answer(True, [f"{subject} is not degenerate. There is no golden to hold it to."])


def signature_of(plan: Plan) -> signature.Signature:
    metrics = [record for record in read_metrics(plan.run.root) if record["stage"] == "stage2"]
    folders = (plan.run / name / "transformer" for name in ("teacher", "student"))
    return signature.sign(next(folders), next(folders), metrics, settings_of(plan.config, *DRAWS))


def trained(plan: Plan, ours: signature.Signature, golden: Path | None) -> Answer:
    theirs = signature.of_golden(load_golden(golden).provenance, str(golden)) if golden else None
    checks = signature.checks(ours, theirs, plan.config.oracle.least_change)
    if faults := [check.detail for check in checks if not check.passed]:
        return Answer(False, [f"{fault[0].upper()}{fault[1:]}." for fault in faults[:MOST_REASONS]], checks=checks)
    moved = f"Stage 2 moved the weights by {ours['size']:.2g} of their size"
    if theirs:
        is_twin = any(check.name == "change_direction" for check in checks)
        why = f"{moved}, {'as far and in the same direction' if is_twin else 'about as far'} as the golden's did."
    else:
        why = f"{moved}. {'The golden has no training signature' if golden else 'There is no golden'} to compare with."
    return Answer(True, [why], checks=checks)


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
