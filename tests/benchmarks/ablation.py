"""Stage 2 again with other settings, from the teacher of a finished mini run.

python -m tests.benchmarks.ablation data/kandinsky5_e2e ["KEY=VALUE KEY=VALUE" ...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.workflows import tiny
from workflows.core.folder import RunFolder

UNWATCHED = ("wandb.mode=disabled", "validation.every=0")
VARIANTS = (
    "",
    "export.weights=student",
    "method.score_from_next_step=false",
    "method.generator_update_interval=5",
    "method.gan_weight=0.01",
    "method.regression_steps=20 stage2.steps=470",
    "method.schedule_shift=1",
)


def main(finished, *variants):
    print("| change | fidelity | coverage | samples nearest each clip |\n|---|---|---|---|")
    for variant in variants or VARIANTS:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(shutil.copytree(finished, Path(scratch, "run")))
            retrains = any(not key.startswith("export.") for key in variant.split())
            for entry in ("distill", "export", "evaluate")[not retrains :]:
                outcome = tiny.call(entry, [*UNWATCHED, f"root={root}", *variant.split()])
                if outcome.status:
                    sys.exit(outcome.err)
            row = RunFolder(root).result("evaluate")["rows"]["student"]
        nearest = ", ".join(map(str, row["nearest"].values()))
        fidelity = f"{row['fidelity']:.3f} ± {row['fidelity_stderr']:.3f}"
        cells = (f"`{variant}`" if variant else "the defaults", fidelity, row["coverage"], nearest)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
