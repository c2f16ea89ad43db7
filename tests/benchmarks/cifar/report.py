"""The study's table: each set by KID, and by the verdict that a run would give it."""

import numpy as np
from PIL import Image

from oracle.files import atomic_path
from oracle.sets.broken import INTACT
from oracle.sets.scoring import describe
from tests.benchmarks import kid, ranking
from workflows.evaluation import good
from workflows.evaluation.scores import CORRECTIONS, merit, score

# The verdict's intervals are over prompts. This model has none, so groups of seeds stand for them.
GROUPS = 16
ANSWERS = {True: "yes", False: "NO", None: "not shown"}


def column(samples, name):
    return np.stack([sample[name] for sample in samples if name in sample])


def for_the_verdict(samples):
    """Each picture as a still video, with what the evaluation measures of one. Being still is no fault here."""
    groups = {}
    for number, sample in enumerate(sample for sample in samples if "picture" in sample):
        unit = sample["dino"][None].astype(float) / np.linalg.norm(sample["dino"].astype(float))
        measured = describe(np.stack([sample["picture"]] * 2)) | {name: sample[name] for name in CORRECTIONS}
        groups.setdefault(str(number % GROUPS), []).append(measured | {"features": unit, "fault": INTACT})
    return groups


def table(reference, sets, undistilled, students):
    """`undistilled` and `students` name some of `sets`."""

    def against_reference(measure, name, model="dino"):
        return kid.estimate(measure, column(sets[name], model), column(reference, model))

    kids = {name: [against_reference(kid.kid, name, model) for model in ("dino", "resnet")] for name in sets}
    theirs = for_the_verdict(reference)
    teacher = score(theirs, theirs)
    scores = {name: score(for_the_verdict(samples), theirs) for name, samples in sets.items()}
    merits = {name: merit(scores[name], teacher) for name in sets}
    baseline = scores[max(undistilled, key=merits.get)]

    lines = ["| set | KID, DINOv2 | KID, ResNet-18, x1000 | precision | recall | merit | good |", "|---" * 7 + "|"]
    for name, (dino, resnet) in kids.items():
        shares = [against_reference(measure, name).shown() for measure in (kid.precision, kid.recall)]
        answer = ANSWERS[good.conclusion(teacher, baseline, scores[name], None)["good"]]
        cells = [name, dino.shown(), resnet.shown(1000, 1), *shares, f"{merits[name]:.2f}", answer]
        lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for name in students:
        for index, (model, scale) in enumerate((("DINOv2", 1), ("ResNet-18", 1000))):
            best = min(undistilled, key=lambda each: kids[each][index].value)
            lead = kids[best][index].less(kids[name][index])
            lines.append(f"On {model}, the KID of {name} is {lead.shown(scale)} below that of {best}.")
    return "\n".join([*lines, "", ranking.report(merits, kids)])


def write_grid(path, samples, columns=16):
    pictures = column(samples, "picture")
    columns = min(columns, len(pictures))
    rows = [np.hstack(pictures[start : start + columns]) for start in range(0, len(pictures) - columns + 1, columns)]
    with atomic_path(path) as partial:
        Image.fromarray(np.vstack(rows).repeat(2, 0).repeat(2, 1)).save(partial, "PNG")
