"""Time and memory of `oracle check`, beside FastVideo's gate and decoding alone. Exits 1 on a missed target."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from oracle import metrics
from oracle.threads import worker_count
from oracle.video import probe, read_video, write_video
from tests.benchmarks import oracle_peer
from tests.oracle.clips import pan
from tests.real_clips import REAL_CLIPS

REPO = Path(__file__).resolve().parents[2]
KERNEL_FRAMES, SUITE = 24, 20

DECODE_ONLY = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from oracle.video import iter_frames
list(ThreadPoolExecutor(os.cpu_count()).map(lambda path: sum(1 for _ in iter_frames(path)), sys.argv[1:]))
"""
# A child's peak memory starts at its parent's, so a small process stands between this one and the one measured.
STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(status, time.perf_counter() - start, peak / 1e6)
"""


def process(*arguments, runs=1):
    """The median seconds and the highest peak MB of a whole Python process, which must pass."""
    command = [sys.executable, "-c", STOPWATCH, sys.executable, *map(str, arguments)]
    rows = [subprocess.check_output(command, cwd=REPO, text=True).split() for _ in range(runs)]
    status, seconds, peak = np.array(rows, float).T
    if status.any():
        raise SystemExit(f"This did not pass: python {' '.join(map(str, arguments))}")
    return float(np.median(seconds)), float(peak.max())


def repeated(source, target, times):
    """The same packets, `times` over."""
    with av.open(str(target), "w") as output:
        for turn in range(times):
            with av.open(str(source)) as container:
                video = container.streams.video[0]
                if not turn:
                    stream = output.add_stream_from_template(video)
                for packet in container.demux(video):
                    if packet.size:
                        packet.pts += turn * video.duration
                        packet.dts += turn * video.duration
                        packet.stream = stream
                        output.mux(packet)
    return target


def per_frame(function, clip, golden, runs):
    function(clip[:2], golden[:2])
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        scores = function(clip, golden)
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times)) / len(clip), scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--golden", type=Path, help="an MP4; default: a real generation if at hand, else a photograph")
    source = parser.parse_args().golden or (REAL_CLIPS and REAL_CLIPS / "videos" / "robot.mp4")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if source is None:
            source = folder / "photograph.mp4"
            write_video(source, pan(frames=121, size=(768, 512)), 24, crf=16)
        golden, clip = repeated(source, folder / "golden.mp4", 1), folder / "clip.mp4"
        frames = read_video(golden)
        write_video(clip, frames, probe(golden).fps, crf=18)
        print(f"{source.name} ({probe(golden)}) against its copy at CRF 18, on {worker_count(1)} cores\n", flush=True)

        check = ("-m", "oracle", "check", clip, "--reference", golden)
        os.environ["NUMBA_CACHE_DIR"] = str(folder / "cache")
        first, ours = process(*check), process(*check, runs=5)
        decoding = process("-c", DECODE_ONLY, clip, golden, runs=3)
        theirs = process("-m", "tests.benchmarks.oracle_peer", clip, golden)
        long_clip, long_golden = (repeated(path, folder / f"long-{path.name}", 10) for path in (clip, golden))
        long = process("-m", "oracle", "check", long_clip, "--reference", long_golden)
        for side, source in (("clips", clip), ("goldens", golden)):
            (folder / side).mkdir()
            for index in range(SUITE):
                os.link(source, folder / side / f"{index}.mp4")
        suite = process("-m", "oracle", "check", folder / "clips", "--reference", folder / "goldens")
        suite_decoding = process("-c", DECODE_ONLY, *[clip, golden] * SUITE)
        pair = read_video(clip)[:KERNEL_FRAMES], frames[:KERNEL_FRAMES]
        (fast, scores), (slow, expected) = (
            per_frame(metrics.ms_ssim, *pair, 5),
            per_frame(oracle_peer.ms_ssim, *pair, 1),
        )

    print("| whole process | seconds | peak MB |\n|---|---|---|")
    for label, (seconds, peak) in {
        "FastVideo's gate": theirs,
        "`oracle check`": ours,
        "decoding both clips, and nothing else": decoding,
        "`oracle check`, first call (compiles)": first,
        "`oracle check`, ten times the frames": long,
        f"`oracle check`, a folder of {SUITE}": suite,
        "decoding that folder and its goldens": suite_decoding,
    }.items():
        print(f"| {label} | {seconds:.2f} | {peak:.0f} |")
    print(f"\nMS-SSIM, ms a frame: pytorch-msssim {slow:.1f}, ours {fast:.2f}.")
    print(f"`oracle check` takes {ours[0] / decoding[0]:.2f} times as long as decoding.\n")
    targets = [
        ("process, times faster", theirs[0] / ours[0], ">=", 15),
        ("a folder, over its decoding", suite[0] / suite_decoding[0], "<=", 1.7),
        ("peak MB", ours[1], "<=", 300),
        ("kernel, times faster", slow / fast, ">=", 25),
        ("kernel, largest difference", np.abs(scores - expected).max(), "<=", 1e-5),
        ("ten times the frames, memory ratio", long[1] / ours[1], "<=", 1.15),
        ("ten times the frames, time ratio", long[0] / ours[0], "<=", 11),
    ]
    print("| | measured | target | |\n|---|---|---|---|")
    met = [value >= bound if sign == ">=" else value <= bound for _, value, sign, bound in targets]
    for (label, value, sign, bound), good in zip(targets, met, strict=True):
        print(f"| {label} | {value:.3g} | {sign} {bound:g} | {'met' if good else 'MISSED'} |")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
