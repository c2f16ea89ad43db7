"""Was the student trained? A small record of what stage 2 did, and its comparison with a golden's."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from oracle.judge.result import Check
from workflows.core.errors import Refusal
from workflows.core.experts import EXPERTS, in_words
from workflows.models.weights import SafetensorsWeights

VERSION = 1
# Rounding grows from step to step. Up to this many steps of both stages, two runs stay close.
SHORT_STEPS = 20
# The cosine of two such sketches is that of the whole changes, to within about 0.06.
SKETCH = 256
CURVES = ("student/loss", "student/grad_norm", "critic/loss", "critic/grad_norm")
# As factors, either way.
CLOSE, ALIKE = 1.3, 3.0
LEAST_COSINE = 0.7

MEANINGS = {
    "moved": "How far stage 2 moved the weights, as a share of their size.",
    "moved_high_noise": "That share, of the high-noise expert alone.",
    "moved_low_noise": "That share, of the low-noise expert alone.",
    "change_size": "That distance against the golden run's, as a factor: 1 means equal.",
    "change_direction": "Whether the weights moved the same way as in the golden run, as a cosine: 1 means the same.",
    "student/loss": "The student's loss against the golden run's, as a factor.",
    "student/grad_norm": "The size of the student's gradient against the golden run's, as a factor.",
    "critic/loss": "The critic's loss against the golden run's, as a factor.",
    "critic/grad_norm": "The size of the critic's gradient against the golden run's, as a factor.",
}

Signature = dict[str, Any]


def sign(teacher: Path, student: Path, metrics: Sequence[Mapping[str, Any]], draws: Mapping[str, int]) -> Signature:
    """From the two pipelines' folders, and stage 2's records. `draws` holds the seed, the steps and the batches."""
    components = [name for name in EXPERTS if (student / name).is_dir()]
    changes = {name: _change(teacher, student, name) for name in components}
    moved, whole, sketch = (np.sum(parts, axis=0) for parts in zip(*changes.values(), strict=True))
    is_short = draws["stage1.steps"] + draws["stage2.steps"] <= SHORT_STEPS
    curves = {}
    for name in CURVES:
        values = [record[name] for record in metrics if record.get(name) is not None]
        if values:
            curves[name] = values if is_short else [median(values)]
    direction = None
    if is_short:
        direction = [round(float(value), 4) for value in sketch / (np.linalg.norm(sketch) or 1)]
    size = float(moved / whole) ** 0.5
    found = {"version": VERSION, "draws": dict(draws), "size": size, "direction": direction, "curves": curves}
    if len(changes) > 1:
        found["experts"] = {name: (moved / whole) ** 0.5 for name, (moved, whole, _) in changes.items()}
    return found


def of_golden(provenance: Mapping[str, Any] | None, golden: str) -> Signature | None:
    """None for a golden that was recorded without one."""
    found = (provenance or {}).get("training")
    if found is None:
        return None
    try:
        if found["version"] > VERSION:
            raise Refusal(f"{golden} has a training signature of version {found['version']}. Upgrade distillgate.")
        if len(found["direction"] or ()) not in (0, SKETCH) or not all(x.passed for x in checks(found, found, 0.0)):
            raise ValueError
    except (TypeError, KeyError, ValueError, AttributeError):
        raise Refusal(
            f"The training signature of {golden} is damaged. Restore its sidecar, or record it again."
        ) from None
    return dict(found)


def checks(ours: Signature, golden: Signature | None, least: float) -> list[Check]:
    size = float(ours["size"])
    found = [_moved("moved", "the student", size, least)]
    for name, own in ours.get("experts", {}).items():
        found.append(_moved(f"moved_{EXPERTS[name]}", f"the student's {in_words(name)}", own, least))
    if golden is None:
        return found
    is_twin = bool(golden["direction"]) and ours["draws"] == golden["draws"]
    limit = CLOSE if is_twin else ALIKE
    found.append(_within("change_size", "the change from teacher to student", [size], [golden["size"]], limit))
    if is_twin:
        cosine = float(np.dot(ours["direction"], golden["direction"]))
        astray = ""
        if cosine < LEAST_COSINE:
            astray = f"the weights moved another way than the golden's did (cosine {cosine:.2f})"
        found.append(Check("change_direction", not astray, cosine, LEAST_COSINE, detail=astray, is_floor=True))
    # A few steps on other noise say nothing of each other's losses.
    if is_twin or not (ours["direction"] or golden["direction"]):
        for name, theirs in golden["curves"].items():
            mine = ours["curves"].get(name, ())
            if len(mine) == len(theirs):
                found.append(_within(name, name, mine, theirs, limit))
            else:
                found.append(Check(name, True, detail="metrics.jsonl does not hold the golden's number of values"))
    return found


def _moved(name: str, subject: str, size: float, least: float) -> Check:
    hardly = ""
    if not size >= least:
        hardly = f"{subject} hardly differs from its teacher: its weights moved by {size:.1e} of their size"
    return Check(name, not hardly, size, least, detail=hardly, is_floor=True)


def _within(name: str, subject: str, ours: Sequence[float], theirs: Sequence[float], limit: float) -> Check:
    ratios = (np.array(ours, float) + 1e-30) / (np.array(theirs, float) + 1e-30)
    worst = float(ratios[np.abs(np.log(ratios)).argmax()])
    factor = max(worst, 1 / worst)
    if factor <= limit:
        return Check(name, True, factor, limit)
    return Check(name, False, factor, limit, detail=f"{subject} is {worst:.2g}x the golden's")


def _change(teacher: Path, student: Path, component: str) -> tuple[float, float, np.ndarray]:
    """Of all weight matrices, one at a time: the squared norms of the change and the teacher, and a count sketch."""
    before = SafetensorsWeights(teacher, component)
    after = SafetensorsWeights(student, component)
    moved = whole = 0.0
    sketch = np.zeros(SKETCH)
    for name in before:
        weight = before[name].float()
        if weight.ndim < 2:
            continue
        change = (after[name].float() - weight).flatten().numpy()
        moved += float(np.linalg.norm(change)) ** 2
        whole += float(weight.norm()) ** 2
        change = np.pad(change, (0, -len(change) % SKETCH))
        # The signs come from a hash, as no library promises the same random numbers in its next release.
        signs = np.unpackbits(np.frombuffer(hashlib.shake_128(name.encode()).digest(len(change) // 8), np.uint8))
        sketch += np.where(signs, change, -change).reshape(-1, SKETCH).sum(0, dtype=np.float64)
    return moved, whole, sketch
