"""Does the alarm stop what it should, and no more? python -m tests.benchmarks.alarms ROOT [wild|healthy|back ...]

ROOT is a finished `make demo`, whose teacher every run starts from. No validation is due before the last step.
`wild` raises each role's rate. `healthy` trains at ten seeds, every second one with LoRA. `back` follows the advice
of a run that went red.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.workflows import tiny
from workflows.core import records
from workflows.evaluation.alarm import Alarm
from workflows.toy.dataset import CAPTIONS
from workflows.training.tracking import read_metrics

FACTORS = (15, 50, 100)
MOST_STEPS = 60
SEEDS = range(10)


def run(finished, root, *keys, entry="e2e"):
    """Returns the outcome, the last step, and the steps at which the alarm called."""
    shutil.rmtree(root, ignore_errors=True)
    settings = records.read_record(finished / "settings.json")["settings"]
    start = [f"+recipe={settings['name']}", "scale=toy", f"root={root}", f"model.init_from={finished / 'teacher'}"]
    start += ["stage1.steps=0", f"data.prompts={prompts_beside(root)}", "oracle.reference=null", "wandb.mode=disabled"]
    outcome = tiny.call(entry, [*start, "validation.every=100000", *keys], root)
    if outcome.status == 2:
        sys.exit(outcome.err)
    metrics = read_metrics(root)
    return outcome, max(record["step"] for record in metrics), list(Alarm().replay(metrics))


def prompts_beside(root):
    """The demo's captions, as often as it has each."""
    file = root.with_name("prompts.txt")
    file.write_text("\n".join(CAPTIONS.values()))
    return file


def wild(finished, root):
    settings = records.read_record(finished / "settings.json")["settings"]
    for key in ("stage2.student.lr", "stage2.critic.lr"):
        for factor in FACTORS:
            outcome, step, calls = run(finished, root, f"{key}={factor * settings[key]}")
            blamed = (outcome.summary["advice"] or {}).get("key")
            print(f"{key} x {factor}: status {outcome.status} at step {step}. Alarms at {calls}. Blamed: {blamed}.")
            yield outcome.status == 0 or (step <= MOST_STEPS and blamed == key)


def healthy(finished, root):
    for seed in SEEDS:
        rank = 32 * (seed % 2)
        outcome, step, calls = run(finished, root, f"seed={seed}", f"model.lora_rank={rank}", entry="distill")
        print(f"Seed {seed}, LoRA rank {rank}: status {outcome.status} at step {step}. Alarms at {calls}.")
        yield outcome.status == 0


def back(finished, root):
    red, *_ = run(finished, root, "stage2.student.lr=1e-2")
    print(red.err)
    green = tiny.paste(red.summary["advice"]["command"], root)
    print(green.out[green.out.rfind("The student makes") :], green.err)
    yield (red.status, green.status) == (1, 0)


def main(finished, *parts):
    sys.stdout.reconfigure(line_buffering=True)
    studies = {"wild": wild, "healthy": healthy, "back": back}
    with tempfile.TemporaryDirectory() as folder:
        held = [each for part in parts or studies for each in studies[part](Path(finished), Path(folder, "run"))]
    print(f"{sum(held)} of {len(held)} went as they should.")
    return 0 if all(held) else 1


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
