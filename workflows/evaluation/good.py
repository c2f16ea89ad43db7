"""Is the student good? Its samples against its teacher's, and against the teacher's in as few calls."""

from typing import Any

from oracle.sets.broken import Tally, share
from oracle.sets.paired import LEAST_PROMPTS, Finding
from workflows.evaluation.gap import ENOUGH, Gap, gaps
from workflows.evaluation.scores import Scores, findings

THE_TEACHERS = "the teacher's"
MOST_BROKEN_OF_TEACHER = 0.5
LEAST_TEACHER_ACCURACY = 0.5


def why_unproved(unseen: int, seeds: int) -> str | None:
    """Known before training. Such an evaluation can still find a fault."""
    if unseen < LEAST_PROMPTS:
        return f"it takes {LEAST_PROMPTS} prompts that were kept out of training, and the evaluation has {unseen}"
    return "it takes two seeds for a prompt, and evaluation.samples_per_clip is 1" if seeds < 2 else None


def conclusion(
    teacher: Scores, baseline: Scores, student: Scores, unproved: str | None, subject: str = "student"
) -> dict[str, Any]:
    """`good` is None where no fault was found, and the evidence still proves nothing."""
    ours = findings(student, teacher, teacher)
    theirs = findings(baseline, teacher, teacher)
    broken = Tally(student.faults, teacher.faults)
    found_gaps = gaps(teacher, baseline, student)

    faults = _faults(subject, ours, broken, found_gaps)
    doubt = _doubt(ours, broken, teacher)
    unproved = unproved or doubt or _lack_of_evidence(found_gaps)
    merits = []
    if not doubt:
        merits.append(f"The {subject} is within every limit of its teacher.")
    if found_gaps and found_gaps[0].is_enough:
        merits.append(f"From the undistilled teacher in as few calls, it has closed {found_gaps[0]}.")
    warnings = [f"Unusual, though no fault: {finding}." for finding in ours.values() if finding.status == "warn"]
    if broken.status == "warn":
        warnings.append(f"Too few to be a fault: {broken.in_words(THE_TEACHERS)}.")

    worked = is_good = None
    if faults:
        worked = is_good = False
    elif not unproved:
        worked = is_good = True
    elif not doubt and teacher.memorises:  # It learnt its clips, which says nothing of other prompts.
        worked = True
    return {
        "worked": worked,
        "good": is_good,
        "unproved": unproved,
        "findings": [*(faults or merits), *warnings],
        "gap_closed": found_gaps[0].closed if found_gaps else None,
        "gaps": {gap.measure: gap.to_dict() for gap in found_gaps},
        "broken": broken.to_dict(),
        "measures": {name: _cells(finding, theirs.get(name)) for name, finding in ours.items()},
    }


def _faults(subject: str, found: dict[str, Finding], broken: Tally, found_gaps: list[Gap]) -> list[str]:
    faults = []
    if broken.status == "FAIL":
        faults.append(f"Judged one by one, {broken.in_words(THE_TEACHERS)}.")
    for finding in found.values():
        if finding.status == "FAIL":
            words = finding.measure.faults[finding.is_above]
            limit = finding.number(finding.measure.limits[finding.is_above])
            faults.append(f"The {subject}'s videos are {words}: {finding}; the limit is {limit}.")
    if stuck := ", and ".join(str(gap) for gap in found_gaps if gap.is_at_baseline(decides=gap is found_gaps[0])):
        faults.append(
            f"The {subject} is little or no better than the undistilled teacher in as few calls: it has closed {stuck}."
        )
    if past := ", and ".join(str(found[gap.measure]) for gap in found_gaps if gap.overshoots):
        faults.append(f"The {subject} has gone far past its teacher, and may be overtrained: {past}.")
    return faults


def _doubt(found: dict[str, Finding], broken: Tally, teacher: Scores) -> str | None:
    """Why the student may be bad, though no fault is clear."""
    if share(teacher.faults) > MOST_BROKEN_OF_TEACHER:
        return f"{share(teacher.faults):.0%} of the teacher's own videos are broken"
    if not found:
        return f"it takes {LEAST_PROMPTS} samples to compare anything"
    if broken.status == "unclear":
        return f"{broken.in_words(THE_TEACHERS)}, which may be chance. More prompts would settle it"
    for finding in found.values():
        if finding.status == "unclear":
            words = finding.measure.faults[finding.is_above]
            return f"its videos may be {words or 'hazy'}: {finding} is too near the limit to tell"
    accuracy = teacher.mean("accuracy")
    if accuracy is not None and accuracy < LEAST_TEACHER_ACCURACY:
        return f"the teacher itself is right only {accuracy:.0%} of the time"
    return None


def _lack_of_evidence(found_gaps: list[Gap]) -> str | None:
    if not found_gaps:
        return (
            "no measure tells the teacher from the undistilled teacher in as few calls, so none can show what "
            "distillation gained. Try more prompts, or harder ones"
        )
    if not found_gaps[0].is_enough:
        return (
            f"it has closed {found_gaps[0]}, and a yes takes {ENOUGH:.0%} and a clear lead over the undistilled teacher"
        )
    return None


def _cells(finding: Finding, baseline: Finding | None) -> dict[str, Any]:
    return finding.to_dict() | {"teacher_few_step": baseline.mean if baseline else None}
