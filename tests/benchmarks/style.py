"""Does a style survive distillation? python -m tests.benchmarks.style ROOT FOLDER ["KEY=VALUE" ...]

ROOT is a finished toy run that distilled a teacher into a LoRA, with stage1.steps=0. The study trains a style LoRA on
that teacher, which lays a mist over the dots. It distils the teacher with the style, and judges ROOT's adapter on
top of it. The keys go to that distillation.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from oracle.video import read_video
from tests.workflows import tiny
from workflows import models
from workflows.core import records
from workflows.core.experts import EXPERTS
from workflows.core.geometry import Geometry
from workflows.datasets.sample import SAMPLES
from workflows.models import adapters, weights
from workflows.models.protocol import denoising_components

RANK = 8
TUNING = (f"model.lora_rank={RANK}", "stage1.steps=160", "stage1.optimizer.lr=4e-3", "validation.every=0")
# The checker would take the mist for a fault.
UNCHECKED = ("evaluation.checker=false", "evaluation.samples_per_clip=4")


def call(command, *keys):
    outcome = tiny.call(command, ["wandb.mode=disabled", *keys])
    if outcome.status > 1:
        sys.exit(outcome.err)


def train_style(root, folder):
    """Returns the key that names its files."""
    settings = records.read_record(root / "settings.json")["settings"]
    dots, family, tuned = SAMPLES["dots"], models.family(settings["model.family"]), folder / "tuned"
    misty = replace(dots, clips=lambda video: ((0.8 * clip + 40).astype(np.uint8) for clip in dots.clips(video)))
    misty.write(folder / "clips", Geometry(64, 64, 9, 8))
    keys = [f"+recipe={settings['name']}", "scale=toy", f"root={tuned}", f"model.init_from={root / 'teacher'}"]
    keys += [f"data.raw_dir={folder / 'clips'}", f"data.preprocessed_dir={folder / 'data'}", *TUNING]
    keys += ["data.sample=photos", "evaluation.checker=false"]  # The toy world takes no clips but its own.
    call("preprocess", *keys)
    call("pretrain", *keys)

    files = []
    components = denoising_components(family)
    for component in components:
        layers = adapters.linear_layers(weights.empty(family, tuned / "base", torch.float32, component))
        after, before = (weights.SafetensorsWeights(tuned / name, component) for name in ("teacher", "base"))
        files.append(folder / (f"mist_{EXPERTS[component]}.safetensors" if len(components) > 1 else "mist.safetensors"))
        save_file(adapters.as_tensors(family, adapters.extract(layers, after, before, RANK), torch.float32), files[-1])
    return f"model.loras=[{','.join(map(str, files))}]"


def ground(video):
    """The level between the dots."""
    return f"{np.percentile(read_video(video).mean(-1), 25):.0f}"


def main(root, folder, *keys):
    root, folder = Path(root), Path(folder)
    style = train_style(root, folder)
    call("e2e", f"repeat={root}", f"root={folder / 'styled'}", style, *UNCHECKED, *keys)
    call("evaluate", f"evaluation.student={root / 'lora'}", f"root={folder / 'stacked'}", style, *UNCHECKED)

    plain, styled = (records.read_record(each / "summary.json")["adapter"] for each in (root, folder / "styled"))
    (stacked,) = records.read_record(folder / "stacked/comparison/summary.json")["students"].values()
    rows = {
        "Distilled without the style": (root / "evaluation", "adapter", plain),
        "Distilled with it": (folder / "styled/evaluation", "adapter", styled),
        "Distilled without it, and sampled on top of it": (folder / "stacked/comparison", "student-1", stacked),
    }
    print("| adapter | its teacher's ground | its own | good |\n|---|---|---|---|")
    for name, (place, row, found) in rows.items():
        print(f"| {name} | {ground(place / 'teacher.mp4')} | {ground(place / f'{row}.mp4')} | {found['good']} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
