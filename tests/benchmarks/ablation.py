"""Stage 2 again with other settings, from the teacher of a finished toy run.

python -m tests.benchmarks.ablation data/kandinsky5_toy ["KEY=VALUE KEY=VALUE" ...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.workflows import tiny
from workflows.core.folder import RunFolder

QUIET = ("wandb.mode=disabled", "validation.every=0", "evaluation.gate=false")
VARIANTS = (
    "",
    "method.schedule_shift=1",
    "method.generator_update_interval=5",
    "method.teacher_guidance=4.5",
    "method.score_from_next_step=false",
    "method.student_steps=2",
    "method.student_steps=1",
    "method.student_steps=1 method.regression_huber=0",
    "method.student_steps=1 method.gan_weight=0.01",
)


def evaluate_variant(finished, keys):
    """The student's row of the evaluation, on a copy of the root."""
    commands = ["export", "evaluate"]
    if any(not key.startswith("export.") for key in keys):
        commands.insert(0, "distill")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(shutil.copytree(finished, Path(scratch, "run"), symlinks=True))
        for command in commands:
            outcome = tiny.call(command, [*QUIET, f"root={root}", *keys])
            if outcome.status:
                sys.exit(outcome.err)
        return RunFolder(root).result("evaluate")["rows"]["student"]


def score(row):
    """With its standard error. Another scale than toy has no checker, and gives its fidelity."""
    right = row["accuracy"]
    if right is None:
        return f"{row['fidelity']:.3f} ± {row['fidelity_stderr']:.3f}"
    return f"{right:.3f} ± {(right * (1 - right) / row['samples']) ** 0.5:.3f}"


def main(finished, *variants):
    print("| change | right | entropy |\n|---|---|---|")
    for variant in variants or VARIANTS:
        row = evaluate_variant(finished, variant.split())
        label = f"`{variant}`" if variant else "the defaults"
        print(f"| {label} | {score(row)} | {row.get('entropy') or 0:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
