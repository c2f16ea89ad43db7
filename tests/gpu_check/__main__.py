"""All that only a GPU can show, in ten minutes and with no download: `make gpu-check`.

With no GPU, the same parts run small on the CPU, and say nothing of speed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from oracle.files import write_text
from oracle.judge.result import align

# Each round's parts run side by side, so one that is timed has its round alone. Unused seconds pass to the next round.
ROUNDS = ((("tests", "toy"), 270), (("kernel",), 70), (("lora",), 115), (("full",), 135))


def run(name, folder, deadline, command=(sys.executable, "-m", "tests.gpu_check.parts")):
    """Whatever becomes of the part's process, this gives its row."""
    result, log, started = folder / f"{name}.json", folder / f"{name}.log", time.monotonic()
    result.unlink(missing_ok=True)
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with log.open("w") as file:
        part = subprocess.Popen([*command, name, result], stdout=file, stderr=file, env=variables, process_group=0)
        try:
            ending = f"it ended with status {part.wait(max(deadline - started, 0))}"
        except subprocess.TimeoutExpired:
            ending = "it ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)
            part.wait()
    last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])[:160]
    found = json.loads(result.read_text()) if result.exists() else {"status": "failed", "said": f"{ending}: {last}"}
    return found | {"seconds": round(time.monotonic() - started, 1), "log": str(log)}


def main(argv=None):
    names = [name for together, _ in ROUNDS for name in together]
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--output-dir", type=Path, default=Path("data/gpu_check"))
    arguments, found = parser.parse_args(argv), {}
    (folder := arguments.output_dir).mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic()
    for together, seconds in ROUNDS:
        deadline += seconds
        with ThreadPoolExecutor() as pool:
            running = {name: pool.submit(run, name, folder, deadline) for name in together if name in arguments.only}
        found |= {name: part.result() for name, part in running.items()}
        write_text(folder / "summary.json", json.dumps({"version": 1, "parts": found}, indent=2) + "\n")
    rows = [[name, part["status"], f"{part['seconds']:.0f}", part["said"]] for name, part in found.items()]
    print(*align([["part", "result", "seconds", "found"], *rows]), sep="\n")
    devices = {part["device"] for part in found.values() if "device" in part}
    where = "the CPU: no GPU was checked" if "cpu" in devices else ", ".join(devices) or "no device"
    print(f"On {where}. See {folder / 'summary.json'}.")
    return int(any(part["status"] == "failed" for part in found.values()))


if __name__ == "__main__":
    sys.exit(main())
