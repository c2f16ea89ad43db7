"""Trains a toy teacher, and students of it that range from good to useless. It continues where it was stopped.

python -m tests.benchmarks.toy_students FOLDER RECIPE SEED

FOLDER/RECIPE-SEED/ gets `run/`, a root with the teacher, and `students/NAME/`, a pipeline for each student.
"""

import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.workflows import tiny
from workflows.core import records

QUIET = ("wandb.mode=disabled", "validation.every=0")
UNJUDGED = ("evaluation.enabled=false", "oracle.reference=null")
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
STOPPED_AT = (40, 120, 240, 400, 480)
BLENDS = (0.3, 0.6, 0.9)
RETRAINED = {
    "four-updates": ["stage2.steps=8"],
    "over-guided": ["stage2.steps=200", "method.teacher_guidance=4.5"],
    # One step, trained as four are.
    "collapsed": [
        "method.student_steps=1",
        "stage2.steps=400",
        "stage2.critic.name=adamw",
        "stage2.critic.lr=2e-3",
        "method.regression_steps=0",
        "method.score_shift=2",
        "method.teacher_guidance=1.45",
    ],
    "two-steps": ["method.student_steps=2", "stage2.steps=400"],
    "one-step": ["method.student_steps=1", "stage2.steps=460"],
}


def run(command, *keys):
    outcome = tiny.call(command, [str(key) for key in keys])
    if outcome.status:
        sys.exit(outcome.err)


def keep(root, student, *keys):
    if not student.exists():
        run("export", f"root={root}", *keys)
        with records.atomic_folder(student) as partial:
            shutil.copytree(root / "student", partial, dirs_exist_ok=True)


def blend(teacher, student, share, folder):
    """teacher + share (student - teacher)"""
    start, end = load_file(teacher / WEIGHTS), load_file(student / WEIGHTS)
    with records.atomic_folder(folder) as partial:
        shutil.copytree(student, partial, dirs_exist_ok=True)
        (partial / WEIGHTS).unlink()
        save_file({name: start[name].lerp(end[name], share) for name in start}, partial / WEIGHTS, {"format": "pt"})


def train(folder, recipe, seed):
    """Returns the folder of this teacher."""
    home = Path(folder, f"{recipe}-{seed}")
    root, students = home / "run", home / "students"
    job = (f"+recipe={recipe}", "scale=toy", f"seed={seed}", "resume=true", *QUIET)
    if not (students / "finished").exists():
        run("e2e", *job, f"root={root}", "checkpoint.every=40", "checkpoint.keep=20", *UNJUDGED)
        for step in STOPPED_AT:
            keep(root, students / f"stopped-{step}", f"export.checkpoint={root}/stage2/checkpoint-{step}")
        keep(root, students / "finished", "export.checkpoint=null")
    for share in BLENDS:
        blend(root / "teacher", students / "finished", share, students / f"blended-{share}")
    for name, keys in RETRAINED.items():
        if not (students / name).exists():
            other = home / "retrained"
            shutil.rmtree(other, ignore_errors=True)
            shutil.copytree(root, other, ignore=shutil.ignore_patterns("stage2", "student"))
            run("distill", f"root={other}", *QUIET, *keys)
            keep(other, students / name)
            shutil.rmtree(other)
    return home


if __name__ == "__main__":
    train(*sys.argv[1:])
