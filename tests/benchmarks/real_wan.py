"""Wan 1.3B with random weights takes a LoRA stage-2 update, through the commands that a user would type.

python -m tests.benchmarks.real_wan [KEY=VALUE ...]

The VAE is the small one, and the text encoder has one layer at the real width. It needs 12 GB of disk.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from transformers import UMT5Config, UMT5EncoderModel

from tests.workflows import rig, tiny
from workflows import models
from workflows.core import records
from workflows.models import source, weights
from workflows.stages.base import build_mini
from workflows.training.tracking import read_metrics

SETTINGS = (
    "+recipe=wan",
    "scale=full",
    "device=cpu",
    "wandb.mode=disabled",
    "model.lora_rank=16",
    "validation.every=0",
    "stage1.steps=0",
    "stage2.steps=1",
    "stage2.global_batch=1",
    "method.generator_update_interval=1",
    "video.height=128",
    "video.width=128",
    "video.num_frames=5",
)


def write_pipeline(folder):
    """Returns the transformer's number of parameters."""
    architecture = source.architecture(rig.configure(*SETTINGS))
    build_mini(rig.configure("+recipe=wan", "scale=mini"), folder)
    encoder = UMT5Config.from_pretrained(folder / "text_encoder", d_model=architecture["transformer"]["text_dim"])
    UMT5EncoderModel(encoder).save_pretrained(folder / "text_encoder")
    with init_empty_weights(include_buffers=False):
        skeleton = models.family("wan").new_transformer(architecture)
    shapes = skeleton.state_dict()

    def random(name):
        like = shapes[name]
        values = torch.randn(like.shape) * 0.02
        is_norm_gain = like.ndim == 1 and name.endswith("weight")
        return values + 1 if is_norm_gain else values

    records.remove(folder / "transformer")
    weights.write(folder, skeleton, random)
    return sum(each.numel() for each in skeleton.parameters())


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        pipeline, root, prompts = (Path(scratch, name) for name in ("pipeline", "run", "prompts.txt"))
        print(f"{write_pipeline(pipeline):,} parameters", flush=True)
        prompts.write_text("A kite drifts over a long, empty beach.\n")
        keys = [*SETTINGS, f"model.init_from={pipeline}", f"root={root}", f"data.prompts={prompts}", *sys.argv[1:]]
        for stage in ("preprocess", "pretrain", "distill"):
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", f"workflows.{stage}", *keys], check=True, env=tiny.environment())
        seconds = time.perf_counter() - started
        figures = read_metrics(root)[-1]
        saved = {}
        for file in root.glob("stage2/checkpoint-1/*.safetensors"):
            saved |= load_file(file)

    resident = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{seconds:.0f} s for `distill`, and at most {resident:.1f} GiB resident: {figures}")
    status = 0
    for role in ("student", "critic"):
        # Each B starts at zero, so one that is not zero has been updated.
        names = [name for name in saved if name.startswith(f"{role}.model.") and "lora_B" in name]
        moved = [name for name in names if saved[name].any()]
        print(f"{len(moved)} of the {role}'s {len(names)} adapters moved.")
        if not names or moved != names:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
