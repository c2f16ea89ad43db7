"""Students of a finished `make demo CLIPS=FOLDER`, by KID and by the verdict.

python -m tests.benchmarks.real_motion data/wan_clips data/real_motion ["KEY=VALUE KEY=VALUE" ...]

Each quoted list of keys trains stage 2 again, from the same teacher. The same command goes on where it stopped.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from oracle.files import atomic_path, write_text
from tests.benchmarks import kid, ranking
from tests.benchmarks.cifar.report import ANSWERS
from tests.workflows import tiny
from workflows.core import records
from workflows.datasets.shards import content_key
from workflows.evaluation.scores import findings, merit, score
from workflows.stages import contest

QUIET = ("wandb.mode=disabled", "evaluation.gate=false")
SHOWN = ("feature_distance", "diversity", "motion", "edges", "correction", "local_correction")
# The demo's videos are smaller still.
SIDE = 112


def measure(finished, root, keys):
    """The rows of the undistilled teacher and of the student, on a copy of the root.

    With `keys` None, the root's own student is measured.
    """
    retrains = keys is not None
    if not root.exists():
        retrained = shutil.ignore_patterns("stage2") if retrains else None
        with records.atomic_folder(root) as partial:
            shutil.copytree(finished, partial, symlinks=True, dirs_exist_ok=True, ignore=retrained)
    rows = {}

    def run_and_measure(evaluator, *models, run=contest.run):
        result = run(evaluator, *models)
        (baseline,) = result.baselines.values()
        theirs = features(evaluator, result.teacher)
        for name, tested in (("undistilled", baseline), ("student", result.students[0])):
            rows[name] = row(tested, result.teacher, features(evaluator, tested), theirs)
            rows[name]["good"] = evaluator.conclusion(result.teacher, baseline, tested)["good"]
        return result

    with mock.patch.object(contest, "run", run_and_measure):
        for command in ("distill", "export", "evaluate") if retrains else ("evaluate",):
            resume = ["resume=true", "validation.every=0"] if command == "distill" else []
            outcome = tiny.call(command, [*QUIET, f"root={root}", *(keys or ()), *resume])
            if outcome.status:
                sys.exit(outcome.err)
    return rows


def features(evaluator, tested):
    """For each sample, those of its first, middle and last frame, end to end."""
    first = evaluator.path(tested.candidate, evaluator.batches()[0])
    stored = evaluator.job.run.root.with_name(f"features-{first.stem}.npz")
    if not stored.exists():
        with atomic_path(stored) as partial, partial.open("wb") as file:
            np.savez(file, *_features(evaluator, tested))
    return list(np.load(stored).values())


def _features(evaluator, tested):
    describe, found = kid.Features(torch.device("cpu"), SIDE), []
    with evaluator.job.loader.decoder(tested.pipeline) as decode:
        for batch in evaluator.batches():
            for video in decode(evaluator.latents(tested.candidate, batch), "A sample"):
                found.append(describe(video[[0, len(video) // 2, -1]]))
    return [np.stack([each[model].ravel() for each in found]) for model in ("dino", "resnet")]


def row(tested, teacher, ours, theirs):
    scores, teachers = score(tested.drawn, teacher.drawn), score(teacher.drawn, teacher.drawn)
    found = findings(scores, teachers, teachers)
    kids = [kid.estimate(kid.kid, *pair) for pair in zip(ours, theirs, strict=True)]
    return {
        "kid": [[each.value, each.without_each_block.tolist()] for each in kids],
        "merit": merit(scores, teachers),
        "measures": {name: [found[name].mean, found[name].low, found[name].high] for name in SHOWN if name in found},
    }


def table(rows):
    kids = {name: [kid.Estimate(value, np.array(rest)) for value, rest in row["kid"]] for name, row in rows.items()}
    header = ["set", "KID, DINOv2", "KID, ResNet-18, x1000", *SHOWN, "merit", "good"]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for name, row in rows.items():
        means = [f"{row['measures'][each][0]:.3f}" if each in row["measures"] else "" for each in SHOWN]
        cells = [name, kids[name][0].shown(), kids[name][1].shown(1000, 1), *means, f"{row['merit']:.2f}"]
        lines.append(f"| {' | '.join([*cells, ANSWERS[row['good']]])} |")
    lines.append("")
    _, student, *others = rows
    for name in others:
        dino, resnet = (ours.less(theirs) for ours, theirs in zip(kids[name], kids[student], strict=True))
        lines.append(f"{name} changes the student's KID by {dino.shown()} and {resnet.shown(1000, 1)}.")
    return "\n".join([*lines, ranking.report({name: row["merit"] for name, row in rows.items()}, kids)])


def main(finished, folder, *variants):
    rows = {}
    for variant in ("", *variants):
        name = content_key(records.digest(Path(finished, "student/transformer")), variant)[:8]
        stored = Path(folder, f"{name}.json")
        if not stored.exists():
            write_text(stored, json.dumps(measure(finished, Path(folder, name), variant.split() or None)))
        found = json.loads(stored.read_text())
        rows.setdefault("undistilled", found["undistilled"])
        rows[f"`{variant}`" if variant else "the demo's student"] = found["student"]
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
