"""Breaks the default job in each way of `tests.workflows.faults`, and lists what caught it. Exits 1 if one passes.

python -m tests.benchmarks.faults data/kandinsky5_e2e [FAULT ...]

The root is a finished default job, and is only read: each fault resumes a copy from the stage that it breaks.
"""

import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from tests.workflows import tiny
from tests.workflows.faults import FAULTS

JOB = ("+recipe=kandinsky5", "scale=mini", "resume=true")
UNWATCHED = ("wandb.mode=disabled", "validation.every=0", "evaluation.enabled=false")


def attempt(finished, fault):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(shutil.copytree(finished, Path(scratch, "run"), symlinks=True))
        if fault:
            fault.reopen(root)
        with fault.inject() if fault else nullcontext():
            outcome = tiny.call("e2e", [*JOB, *UNWATCHED, f"root={root}"], root)
        if outcome.status == 2:
            sys.exit(outcome.err)
        summary = outcome.summary
    if summary["oracle"] is None:
        return outcome.status, summary["message"].splitlines()[0].replace(scratch, "")
    checks = {check["name"]: check for check in summary["oracle"]["checks"]}
    failed = ", ".join(f"`{name}`" for name, check in checks.items() if check["passed"] is False)
    failed += "".join(f", not {name}" for name, answer in summary["questions"].items() if answer["holds"] is False)
    score = checks["ms_ssim"]["value"]
    return outcome.status, f"{failed or 'nothing'}{'' if score is None else f' (MS-SSIM {score:.3f})'}"


def main(finished, *names):
    print("| fault | exit status | caught by |\n|---|---|---|")
    right = True
    for name in ("none", *(names or FAULTS)):
        status, cause = attempt(finished, None if name == "none" else FAULTS[name])
        print(f"| {name} | {status} | {cause} |", flush=True)
        right &= (status == 0) == (name == "none")
    return int(not right)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
