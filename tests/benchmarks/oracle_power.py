"""How many defective clips a calibrated gate misses, and how many harmless copies it refuses, beside FastVideo's gate.

Each defect is made at a strength and seed that calibration did not use, and goes through H.264 before it is judged.
With --resume, results are kept a clip and a defect at a time, so an interrupted study goes on where it stopped.
"""

import argparse
import json
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from oracle.files import write_text
from oracle.goldens import sidecar
from oracle.goldens.calibration import FrameStore, fit
from oracle.goldens.defects import LIBRARY
from oracle.goldens.harmless import reencoded
from oracle.judge import exact, rerun
from oracle.judge.checks import DEFAULT_LIMITS
from oracle.measure.stream import measure
from oracle.video import iter_frames
from tests.benchmarks import oracle_peer, oracle_unseen
from tests.real_clips import REAL_CLIPS

REPO = Path(__file__).resolve().parents[2]
GOLDENS = [
    *sorted(REAL_CLIPS.glob("*/*.mp4") if REAL_CLIPS else ()),
    REPO / "data/references/kandinsky5/mini/video.mp4",
]
GROUPS = {
    "known": "defects of the library's kinds",
    "unseen": "defects of other kinds",
    "harmless": "harmless copies",
}


def cases(frames, seed):
    """(group, name, a function that makes the clip)."""

    def defective(defect, scale):
        return reencoded(defect.clip(frames, seed, scale), crf="14", preset="ultrafast")

    for group, defects in (("known", LIBRARY), ("unseen", oracle_unseen.DEFECTS)):
        for index, defect in enumerate(defects):
            yield group, defect.name, partial(defective, defect, (0.8, 1.2)[(index + seed) % 2])
    for name, change in oracle_unseen.HARMLESS.items():
        yield "harmless", name, partial(change, frames, np.random.default_rng(seed))


def verdicts(clip, frames, gates):
    """For each gate, the checks that fail. FastVideo's takes its three figures from our measurement."""
    measured = measure(clip, frames, len(frames))
    if measured.frames != len(frames):
        return {gate: ["geometry"] for gate in [*gates, "FastVideo"]}
    std, diff, score = (measured.curve(name) for name in ("luma_std", "temporal_diff", "ms_ssim"))
    return {
        gate: [
            check.name
            for check in exact.against_golden(measured, limits, "rerun" if gate == "rerun" else "exact")
            if not check.passed
        ]
        for gate, limits in gates.items()
    } | {"FastVideo": [] if oracle_peer.passes(std.min(), diff[1:].min(), score.mean()) else ["core"]}


def study(golden, seed, state):
    """Fill in `state`, yielding after each step."""
    if "gates" not in state:
        start = time.perf_counter()
        calibration = fit(golden)
        state |= {
            "gates": {"exact, calibrated": calibration.limits, "exact": DEFAULT_LIMITS, "rerun": rerun.DEFAULT_LIMITS},
            "cases": {},
        }
        print(f"{golden.name}: {calibration.summary()} ({time.perf_counter() - start:.0f} s)", file=sys.stderr)
        if (own := sidecar.read(golden)) and own.tolerance == "exact":
            state["gates"]["its own sidecar"] = own.limits
        yield
    with closing(FrameStore(iter_frames(golden))) as frames:
        for group, name, make in cases(frames, seed):
            if name not in state["cases"]:
                state["cases"][name] = {"group": group, "failed": verdicts(make(), frames, state["gates"])}
                yield


def report(states):
    rows = [(clip, name, case) for clip, state in states.items() for name, case in state["cases"].items()]
    gates = list(dict.fromkeys(gate for *_, case in rows for gate in case["failed"]))
    wrong = {gate: [] for gate in gates}
    print(f"| wrong verdicts | {' | '.join(gates)} |\n{'|---' * (len(gates) + 1)}|")
    for group, label in GROUPS.items():
        cells = []
        for gate in gates:
            judged = [row for row in rows if row[2]["group"] == group and gate in row[2]["failed"]]
            errors = [
                f"{n} ({clip})" for clip, n, case in judged if bool(case["failed"][gate]) == (group == "harmless")
            ]
            wrong[gate] += errors
            cells.append(f"{len(errors)} of {len(judged)}")
        print(f"| {label} | {' | '.join(cells)} |")
    for gate in gates:
        if gate != "FastVideo":
            print(f"\nWrong, {gate}: {', '.join(wrong[gate]) or 'none'}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goldens", nargs="*", type=Path, default=GOLDENS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--resume", type=Path, metavar="FILE.json", help="keep results here and skip those it holds")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after about this long, with status 3")
    arguments = parser.parse_args()
    if not arguments.goldens:
        parser.error("name at least one golden")
    states = json.loads(arguments.resume.read_text()) if arguments.resume and arguments.resume.exists() else {}
    deadline = time.monotonic() + arguments.seconds
    for index, golden in enumerate(arguments.goldens):
        state = states.setdefault(f"{golden.parent.name}/{golden.stem}", {})
        for _ in study(golden, arguments.seed + index, state):
            if arguments.resume:
                write_text(arguments.resume, json.dumps(states))
            if time.monotonic() > deadline:
                return 3
    report(states)
    return 0


if __name__ == "__main__":
    sys.exit(main())
