"""Stage 2 again with other settings, from the teacher of a finished mini run.

python -m tests.benchmarks.ablation data/kandinsky5_e2e ["KEY=VALUE KEY=VALUE" ...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch

from tests.workflows import tiny
from workflows.core import records
from workflows.core.config.compose import from_dict
from workflows.driver.preflight import data
from workflows.models import source
from workflows.runtime.world import World
from workflows.stages.evaluate import Candidate, Evaluation
from workflows.stages.job import Job
from workflows.stages.plan import Plan
from workflows.training.tracking import Tracker

MINI = ("+recipe=kandinsky5", "scale=mini", "device=cpu", "wandb.mode=disabled", "validation.every=0")
VARIANTS = (
    "",
    "export.weights=student",
    "method.score_from_next_step=false",
    "method.generator_update_interval=5",
    "method.gan_weight=0.01",
    "method.regression_steps=20 stage2.steps=470",
    "method.schedule_shift=1",
)


def student_row(root):
    """The evaluation stage's student row alone: the teacher's rows do not change."""
    tracker = Tracker(root, config={}, mode="disabled", project="", enabled=False)
    config = from_dict(records.read_record(root / "plan.json")["config"])
    plan = Plan(config, ["evaluate"], False, architecture=source.architecture(config))
    data.settle(plan)
    plan.attention = {"sampling": {"name": config.attention.backend}}
    job = Job(plan, World(torch.device("cpu")), tracker)
    evaluation = Evaluation(job)
    with (
        job.family.video_decoder(root / "student", job.loading) as evaluation.decode,
        job.family.sampler(root / "student", job.loading, job.attend("sampling")) as sampler,
    ):
        steps = job.run.student_steps
        scores = evaluation.score(evaluation.sample(sampler, Candidate("student", sampler.scheduler, steps, 1.0)))
    return scores.row(scores)


def main(finished, *variants):
    print("| change | fidelity | coverage | samples nearest each clip |\n|---|---|---|---|")
    for variant in variants or VARIANTS:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(shutil.copytree(finished, Path(scratch, "run")))
            retrains = any(not key.startswith("export.") for key in variant.split())
            for entry in ("distill", "export") if retrains else ("export",):
                outcome = tiny.call(entry, [*MINI, f"root={root}", *variant.split()])
                if outcome.status:
                    sys.exit(outcome.err)
            row = student_row(root)
        nearest = ", ".join(map(str, row["nearest"].values()))
        fidelity = f"{row['fidelity']:.3f} ± {row['fidelity_stderr']:.3f}"
        cells = (f"`{variant}`" if variant else "the defaults", fidelity, row["coverage"], nearest)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
