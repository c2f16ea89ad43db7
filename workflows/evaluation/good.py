"""Is the student good? Its samples against its teacher's, and against the teacher's in as few calls."""

from typing import Any

from oracle.sets.paired import LEAST_PROMPTS, Finding
from workflows.evaluation.scores import Scores, findings

# The measures that distillation is meant to restore.
QUALITIES = ("accuracy", "fidelity", "edges", "prompt_match")
# A baseline falls short when it is clearly behind the teacher, and at least this share of the way to the limit.
SHORT = 0.5
LEAST_TEACHER_ACCURACY = 0.5


def why_unproved(unseen: int, seeds: int) -> str | None:
    """Known before training. Such an evaluation can still find a fault."""
    if unseen < LEAST_PROMPTS:
        return f"it takes {LEAST_PROMPTS} prompts that were kept out of training, and the evaluation has {unseen}"
    return "it takes two seeds for a prompt, and evaluation.samples_per_clip is 1" if seeds < 2 else None


def fault(finding: Finding) -> str:
    limit = finding.number(finding.measure.limits[finding.is_above])
    return f"The student's videos are {finding.measure.faults[finding.is_above]}: {finding}; the limit is {limit}."


def conclusion(teacher: Scores, baseline: Scores, student: Scores, unproved: str | None) -> dict[str, Any]:
    """`good` is None where no fault was found, and the evidence still proves nothing."""
    ours = findings(student, teacher, teacher)
    theirs = findings(baseline, teacher, teacher)
    lead = findings(student, baseline, teacher)
    short = [name for name in QUALITIES if name in theirs and _falls_short(theirs[name])]
    ahead = [name for name in short if lead[name].is_clear and lead[name].is_above]

    faults = [fault(finding) for finding in ours.values() if finding.status == "FAIL"]
    if short and not ahead and any(_falls_short(ours[name]) for name in short):
        leads = ", ".join(str(lead[name]) for name in short)
        faults.append(f"The student is no better than the undistilled teacher in as few calls: {leads}.")
    doubt = _doubt(ours, teacher)

    merits = []
    if not doubt:
        merits.append("The student is within every limit of its teacher.")
    if ahead:
        leads = ", ".join(str(lead[name]) for name in ahead)
        merits.append(f"It beats the undistilled teacher in as few calls: {leads}.")
    elif ours and not short:
        merits.append("The undistilled teacher does not clearly fall short in as few calls.")
    warnings = [f"Unusual, though no fault: {finding}." for finding in ours.values() if finding.status == "warn"]

    worked = is_good = None
    if faults:
        worked = is_good = False
    elif not doubt and not unproved:
        worked = is_good = True
    elif not doubt and teacher.memorises:  # It learnt its clips, which says nothing of other prompts.
        worked = True
    return {
        "worked": worked,
        "good": is_good,
        "unproved": unproved or doubt,
        "findings": [*(faults or merits), *warnings],
        "measures": {name: _cells(finding, theirs.get(name)) for name, finding in ours.items()},
    }


def _doubt(found: dict[str, Finding], teacher: Scores) -> str | None:
    if not found:
        return f"it takes {LEAST_PROMPTS} samples to compare anything"
    unclear = [str(finding) for finding in found.values() if finding.status == "unclear"]
    if unclear:
        return f"{' and '.join(unclear)} lies past its limit, but within the error. More prompts would settle it"
    accuracy = teacher.mean("accuracy")
    if accuracy is not None and accuracy < LEAST_TEACHER_ACCURACY:
        return f"the teacher itself is right only {accuracy:.0%} of the time"
    return None


def _falls_short(finding: Finding) -> bool:
    return finding.is_clear and finding.shortfall >= SHORT


def _cells(finding: Finding, baseline: Finding | None) -> dict[str, Any]:
    return finding.to_dict() | {"teacher_few_step": baseline.mean if baseline else None}
