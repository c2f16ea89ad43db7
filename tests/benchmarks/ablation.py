"""Stage 2 again with other settings, from the teacher of a finished toy run.

python -m tests.benchmarks.ablation data/kandinsky5_toy ["KEY=VALUE KEY=VALUE" ...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.workflows import tiny
from workflows.core.folder import RunFolder

UNWATCHED = ("wandb.mode=disabled", "validation.every=0", "evaluation.gate=false")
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


def main(finished, *variants):
    """Another scale has no checker, and gives its fidelity."""
    print("| change | right | entropy |\n|---|---|---|")
    for variant in variants or VARIANTS:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(shutil.copytree(finished, Path(scratch, "run")))
            retrains = any(not key.startswith("export.") for key in variant.split())
            for entry in ("distill", "export", "evaluate")[not retrains :]:
                outcome = tiny.call(entry, [*UNWATCHED, f"root={root}", *variant.split()])
                if outcome.status:
                    sys.exit(outcome.err)
            found = RunFolder(root).result("evaluate")
        row = found["rows"]["student"]
        if (right := row["accuracy"]) is None:
            score = f"{row['fidelity']:.3f} ± {row['fidelity_stderr']:.3f}"
        else:
            score = f"{right:.3f} ± {(right * (1 - right) / row['samples']) ** 0.5:.3f}"
        print(
            f"| {f'`{variant}`' if variant else 'the defaults'} | {score} | {row.get('entropy') or 0:.2f} |", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
