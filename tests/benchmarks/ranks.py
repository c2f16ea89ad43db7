"""Sampling on two CPU ranks against one: python -m tests.benchmarks.ranks ROOT [VIDEOS] [KEY=VALUE ...]

ROOT is a finished run, which is left as it is. Each rank has one thread, so it needs two idle cores. The keys go to
the evaluation. It times each whole command, and its sampling alone: every rank takes some seconds to import torch.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.workflows import tiny
from workflows.core import records
from workflows.evaluation import samples

TARGET = 1.7


def seconds(entry, *keys):
    started = time.perf_counter()
    command = [sys.executable, "-m", f"workflows.{entry}", *keys]
    subprocess.run(command, env=tiny.environment(OMP_NUM_THREADS="1"), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def generating(root, folder, ranks, videos):
    prompt = records.read_record(root / "summary.json")["prompts"][0]["prompt"]
    (folder / "prompt.txt").write_text(prompt)
    keys = [f"generation.pipeline={root / 'teacher'}", f"generation.prompt_file={folder / 'prompt.txt'}"]
    keys += [f"generation.seeds={videos}", f"generation.output_dir={folder / 'videos'}", f"distributed.nproc={ranks}"]
    whole = seconds("generate", *keys)
    written = sorted(path.stat().st_mtime for path in (folder / "videos").iterdir())
    # From the end of the first round, as no file tells when that began.
    return whole, (written[-1] - written[ranks - 1]) * videos / (videos - ranks), tiny.snapshot(folder / "videos")


def evaluating(root, folder, ranks, keys):
    run = shutil.copytree(root, folder / "run", ignore=shutil.ignore_patterns("evaluation"))
    whole = seconds("evaluate", f"root={run}", f"distributed.nproc={ranks}", *keys)
    manifest = records.read_record(run / "manifests/evaluate.json")
    stored = {
        path.name: [
            {name: x.tobytes() for name, x in each.items() if name != "seconds"} for each in samples.recall(path)
        ]
        for path in run.glob("evaluation/samples/*")
    }
    return whole, manifest["seconds"], (manifest["result"]["distillation"], stored)


def main(root, videos="240", *keys):
    print(
        "| command | seconds on one rank | on two | speed-up | without the start | same result |\n" + "|---" * 6 + "|"
    )
    are_same = []
    for name, work, given in (("generate", generating, int(videos)), ("evaluate", evaluating, keys)):
        found = []
        for ranks in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                found.append(work(Path(root), Path(folder), ranks, given))
        (whole_1, work_1, result_1), (whole_2, work_2, result_2) = found
        are_same.append(result_1 == result_2)
        ratios = f"{whole_1 / whole_2:.2f}x | {work_1 / work_2:.2f}x"
        print(f"| {name} | {whole_1:.0f} | {whole_2:.0f} | {ratios} | {are_same[-1]} |", flush=True)
    print(f"The target is {TARGET}x.")
    return 0 if all(are_same) else 1


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
