"""What a sweep of four toy runs costs: python -m tests.benchmarks.sweep FOLDER [KEY=VALUE ...]

The sweep is killed as its third run begins to distil, and the same command then finishes it. Its time, both starts
included, is set against what its runs cannot share: four stage 2s, one whole evaluation, and three of a student alone.
"""

import subprocess
import sys
import time
from pathlib import Path

from tests.workflows import tiny
from workflows.core import records

RATES = "stage2.student.lr=3e-4,5e-4,7e-4,1e-3"
TARGET = 1.15


def main(folder, *keys):
    root = Path(folder)
    if root.exists():
        sys.exit(f"{root} exists. The time of a new sweep is wanted, so name a new folder.")
    command = [sys.executable, "-m", "workflows.e2e", "-m", "+recipe=kandinsky5", "scale=toy", f"root={root}"]
    command += ["wandb.mode=disabled", RATES, *keys]
    started = time.perf_counter()
    with subprocess.Popen(command, env=tiny.environment()) as sweep:
        while not (root / "2/stage2/settings.json").exists() and sweep.poll() is None:
            time.sleep(0.2)
        sweep.kill()
    status = subprocess.run(command, env=tiny.environment()).returncode
    whole = time.perf_counter() - started

    seconds = [records.read_record(root / f"{number}/summary.json")["seconds"] for number in range(4)]
    teacher = sum(seconds[0][stage] for stage in ("base", "preprocess", "pretrain"))
    needed = sum(each["distill"] + each["evaluate"] for each in seconds)
    for stage in ("distill", "evaluate"):
        print(f"{stage}: {', '.join(f'{each[stage]:.0f}' for each in seconds)} s")
    print(f"The sweep took {whole:.0f} s, of which {teacher:.0f} s went to its one teacher.")
    print(f"The rest is {(whole - teacher) / needed:.2f} times the stages above. The target is {TARGET}.")
    return status


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
