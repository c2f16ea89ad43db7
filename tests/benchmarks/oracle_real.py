"""The gate on real generations. Exits 1 if it misses a target.

python -m tests.benchmarks.oracle_real FOLDER [--defects]

FOLDER holds any of: reruns/GROUP/ with golden.mp4, good/ and bad/; sets/good-*/ and sets/bad-*/, each with clips/ and
teacher/; and alone/, of good clips.
"""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import oracle
from oracle.goldens.calibration import FrameStore
from oracle.goldens.defects import LIBRARY
from oracle.judge import exact, rerun
from oracle.judge.checks import DEFAULT_LIMITS
from oracle.measure.stream import measure
from oracle.media import folders
from oracle.video import iter_frames
from tests.benchmarks import oracle_peer, oracle_unseen


def clips(folder):
    return list(folders.clips_in(folder).values()) if folder.is_dir() else []


def failures(measured, limits, tolerance):
    return [check.name for check in exact.against_golden(measured, limits, tolerance) if not check.passed]


def reruns(root, tally):
    for golden in sorted(root.glob("reruns/*/golden.mp4")):
        with closing(FrameStore(iter_frames(golden))) as frames:
            for label, clip in ((kind, path) for kind in ("good", "bad") for path in clips(golden.parent / kind)):
                measured = measure(iter_frames(clip), frames, len(frames))
                std, diff, score = (measured.curve(name) for name in ("luma_std", "temporal_diff", "ms_ssim"))
                failed = failures(measured, rerun.DEFAULT_LIMITS, "rerun")
                tally(f"{label} reruns that pass `rerun`", not failed)
                tally(f"{label} reruns that pass `exact`", not failures(measured, DEFAULT_LIMITS, "exact"))
                tally(
                    f"{label} reruns that pass FastVideo's gate",
                    oracle_peer.passes(std.min(), diff[1:].min(), score.mean()),
                )
                if bool(failed) == (label == "good"):
                    print(f"Wrong: {clip} {failed}", flush=True)


def defects_on_reruns(root, tally):
    """Harder than defects on the golden itself, and what a real regression looks like. One rerun a group, cut short."""
    for golden in sorted(root.glob("reruns/*/golden.mp4")):
        for clip in clips(golden.parent / "good")[-1:]:
            frames, again = (list(oracle.video.read_video(path)[:25]) for path in (golden, clip))
            missed = []
            for defect in (*LIBRARY, *oracle_unseen.DEFECTS):
                measured = measure(defect.clip(again, 1), frames, len(frames))
                passes = measured.frames == len(frames) and not failures(measured, rerun.DEFAULT_LIMITS, "rerun")
                tally("defects on a rerun that pass `rerun`", passes)
                missed += [defect.name] * passes
            drift = rerun.drift(measure(again, frames, len(frames)))
            print(f"{golden.parent.name}, drift {drift:.0f}, misses {len(missed)}: {', '.join(missed)}", flush=True)


def sets(root, tally):
    for folder in sorted(root.glob("sets/*")):
        comparison = oracle.compare(folder / "clips", folder / "teacher")
        tally("sets that `compare` gets right", comparison.passed == folder.name.startswith("good"))
        print(folder.name, comparison.verdict, *comparison.findings.values(), sep=" | ", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            halves = [Path(scratch, name) for name in ("even", "odd")]
            for index, clip in enumerate(clips(folder / "teacher")):
                halves[index % 2].mkdir(exist_ok=True)
                (halves[index % 2] / clip.name).symlink_to(clip.resolve())
            try:
                tally("teachers that pass against their other seeds", oracle.compare(*halves).passed)
            except oracle.OracleError:
                print(f"{folder.name}: too few of the teacher's prompts have two seeds to split it.")


def alone(root, tally):
    for clip in [*clips(root / "alone"), *root.glob("reruns/*/golden.mp4"), *root.glob("sets/good-*/*/*")]:
        result = oracle.check(clip)
        tally("good clips that fail with no golden", not result.passed)
        if not result.passed:
            print(f"Wrong: {result.headline()}", flush=True)


TARGETS = {
    "good reruns that pass `rerun`": (0.95, 1),
    "bad reruns that pass `rerun`": (0, 0),
    "sets that `compare` gets right": (1, 1),
    "teachers that pass against their other seeds": (1, 1),
    "good clips that fail with no golden": (0, 0.02),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--defects", action="store_true", help="instead, put each defect on a real rerun")
    arguments, hits, totals = parser.parse_args(), Counter(), Counter()

    def tally(name, is_hit):
        hits[name] += bool(is_hit)
        totals[name] += 1

    for part in [defects_on_reruns] if arguments.defects else [reruns, sets, alone]:
        part(arguments.folder, tally)
    if not totals:
        parser.error(f"{arguments.folder} holds no reruns/, sets/ or alone/")
    for name, total in totals.items():
        print(f"| {name} | {hits[name]} of {total} |")
    shares = {name: hits[name] / total for name, total in totals.items()}
    return int(any(not low <= shares.get(name, low) <= high for name, (low, high) in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
