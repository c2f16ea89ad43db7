"""Preprocessing and reading at 100 and 1,000 clips: time in proportion, flat memory, and the cached pass.

The mini model's rows are too small to show in memory, so a second case stores random tensors of 0.5 MB a row.
"""

import json
import multiprocessing
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import diffusers
import numpy as np
import psutil
import torch
import transformers
from skimage import data

from oracle.video import write_video
from workflows.core.config.schema import MiniSize
from workflows.core.geometry import Geometry
from workflows.datasets.clips import load_clip
from workflows.datasets.manifests import read_dataset
from workflows.datasets.preprocess import preprocess
from workflows.datasets.sample import stock_footage
from workflows.datasets.schema import LATENT
from workflows.datasets.shards import Columns
from workflows.datasets.store import Store
from workflows.datasets.windows import Cutting
from workflows.models.kandinsky5.family import FAMILY
from workflows.models.kandinsky5.outline import TEXT
from workflows.runtime.offloading import Loading
from workflows.runtime.world import World

SIZES = (100, 1000)
GEOMETRY = Geometry(height=32, width=48, num_frames=5, fps=12)
COLUMNS = Columns((LATENT,), (TEXT,))
CPU = torch.device("cpu")
MOST_TIME_PER_CLIP, MOST_MEMORY, LEAST_CACHE_GAIN = 1.5, 1.1, 20


class MiniEncoders:
    video_key = text_key = "mini"
    columns = COLUMNS

    def __init__(self, pipeline):
        self.pipeline = pipeline

    @contextmanager
    def video(self):
        with FAMILY.video_encoder(self.pipeline, self._loading()) as encode:
            yield lambda pixels: {LATENT: encode(pixels)}

    def text(self):
        return FAMILY.text_encoder(self.pipeline, self._loading())

    def _loading(self):
        return Loading(CPU, torch.float32, torch.float32, vae_tiling=False, place=lambda name, module: None)


class LargeRows:
    video_key = text_key = "large"
    columns = COLUMNS

    def video(self):
        return nullcontext(lambda pixels: {LATENT: torch.rand(16, 3, 48, 48)})

    def text(self):
        return nullcontext(lambda caption: {TEXT: torch.rand(32, 448)})


def write_datasets(folder):
    photograph = data.astronaut()
    (folder / "videos").mkdir(parents=True)
    rows = []
    for number in range(max(SIZES)):
        top, left = 10 * (number // 32), 10 * (number % 32)
        pan = np.stack([photograph[top : top + 64, left + shift : left + shift + 96] for shift in range(10)])
        write_video(folder / f"videos/{number:04d}.mp4", pan, 24, crf=30)
        rows.append({"path": f"{number:04d}.mp4", "cap": f"A pan over part {number} of a portrait of an astronaut."})
    for size in SIZES:
        (folder / f"{size}.json").write_text(json.dumps(rows[:size]))


def run_preprocess(manifest, out, encoders):
    account = preprocess(read_dataset(manifest), out, Cutting(GEOMETRY), encoders, World(CPU))
    if account.skipped:
        raise RuntimeError(str(account))


def read_shuffled(out):
    store = Store(out, [TEXT])
    for index in np.random.default_rng(0).permutation(len(store)):
        store[index]


def read_four_rows(out):
    store = Store(out, [TEXT])
    began = time.process_time()
    for index in range(4000):
        store[index % 4]
    return (time.process_time() - began) / 4000


def measure(warm_up_clip, work, *arguments):
    """(CPU seconds, peak resident MiB) of one call, in a fresh process that has finished its imports."""
    torch.set_num_threads(1)
    hide_loading_bars()
    load_clip(warm_up_clip, GEOMETRY)
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    began = time.process_time()
    work(*arguments)
    seconds = time.process_time() - began
    done.set()
    return seconds, max(*samples, process.memory_info().rss) / 2**20


def report(name, figures):
    """Print one row, and return whether time is in proportion and memory is flat."""
    (small_seconds, small_memory), (large_seconds, large_memory) = figures
    per_clip = (large_seconds / SIZES[1]) / (small_seconds / SIZES[0])
    memory = large_memory / small_memory
    print(
        f"{name:<28}{small_seconds:>8.3f} s{large_seconds:>8.3f} s{per_clip:>9.2f}x"
        f"{small_memory:>8.0f} MiB{large_memory:>6.0f} MiB{memory:>7.2f}x",
        flush=True,
    )
    return per_clip <= MOST_TIME_PER_CLIP and memory <= MOST_MEMORY


def hide_loading_bars():
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()


def main():
    hide_loading_bars()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["workflows.models.kandinsky5.family", "torchvision.transforms.v2"])
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        folder = Path(scratch)
        write_datasets(folder / "raw")
        footage = torch.from_numpy(stock_footage()).permute(0, 4, 1, 2, 3) / 127.5 - 1
        FAMILY.build_mini(folder / "mini", MiniSize(width=64, feed_forward=64, blocks=2), footage)

        def at_both_sizes(work, arguments):
            clip = folder / "raw/videos/0000.mp4"
            return [pool.submit(measure, clip, work, *arguments(size)).result() for size in SIZES]

        def preprocessing(encoders):
            name = encoders.video_key
            return at_both_sizes(run_preprocess, lambda n: (folder / f"raw/{n}.json", folder / f"{name}{n}", encoders))

        print(f"{'':<28}{SIZES[0]:>10}{SIZES[1]:>10}{'per clip':>10}{SIZES[0]:>12}{SIZES[1]:>10}{'memory':>8}")
        first = preprocessing(MiniEncoders(folder / "mini"))
        cached = preprocessing(MiniEncoders(folder / "mini"))
        results = [
            report("preprocess, mini encoders", first),
            report("the same again, cached", cached),
            report("read shuffled, mini rows", at_both_sizes(read_shuffled, lambda n: [folder / f"mini{n}"])),
            report("preprocess, 0.5 MB rows", preprocessing(LargeRows())),
            report("read shuffled, 0.5 MB rows", at_both_sizes(read_shuffled, lambda n: [folder / f"large{n}"])),
        ]
        gains = [before[0] / after[0] for before, after in zip(first, cached, strict=True)]
        print(f"The cached pass is {gains[0]:.0f}x and {gains[1]:.0f}x as fast.")
        print(f"A 0.5 MB row that was read lately takes {read_four_rows(folder / 'large100') * 1e3:.3f} ms.")
    met = all(results) and min(gains) >= LEAST_CACHE_GAIN
    print(
        f"Targets {'met' if met else 'MISSED'}: at most {MOST_TIME_PER_CLIP}x the time per clip and {MOST_MEMORY}x the "
        f"memory, and a cached pass at least {LEAST_CACHE_GAIN}x as fast."
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
