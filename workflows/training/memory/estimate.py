"""From rehearsals of a shallow model to the footprint of the whole one."""

import json
from dataclasses import dataclass, replace

import torch

from workflows import models
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.models.protocol import Architecture
from workflows.runtime import offloading
from workflows.training.memory.dry_run import DryRun, Tally, stack_of

# Both even, because the GAN term reads the critic half-way.
DEPTHS = (2, 4)
_SHARED = ("video", "model", "distributed", "attention")
_KEYS = {"stage1": (*_SHARED, "stage1"), "stage2": (*_SHARED, "stage2", "method", "offload")}
_NO_EFFECT = (".steps", ".lr", ".init_from", ".fps")


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes. All but `checkpoint` are for one rank."""

    peak: int
    resident: int
    """The part of `peak` that stays on the device between updates: weights, optimiser state and the batch."""
    host: int
    """What a rank with a GPU keeps in the computer's own memory: the moving average, and an offloaded teacher."""
    checkpoint: int
    gradients: int = 0
    """Of one role, unsharded. They come on top of `peak` where the ranks sum them only once a step."""


_known: dict[str, MemoryEstimate] = {}


def estimate(config: Config, architecture: Architecture, stage: str) -> MemoryEstimate:
    """`stage` is stage1 or stage2. It is for the largest bucket and condition, and a GPU unless the device is cpu."""
    models.check_split(config, architecture, (config.video, *config.buckets))
    config = replace(config, video=models.largest(config, architecture))
    chosen = {key: value for key, value in settings_of(config, *_KEYS[stage]).items() if not key.endswith(_NO_EFFECT)}
    key = json.dumps([chosen, config.device == "cpu", architecture], sort_keys=True)
    if key not in _known:
        _known[key] = _trace(config, architecture, stage)
    return _known[key]


def _trace(config: Config, architecture: Architecture, stage: str) -> MemoryEstimate:
    family = models.family(config.model.family)
    with torch.device("meta"):
        skeleton = family.new_transformer(architecture)
    stack = stack_of(skeleton)
    depth = len(stack)

    def dry_run(blocks: int) -> Tally:
        del stack[blocks:]
        return DryRun(config, skeleton, family.shapes(architecture, config.video)).run(stage)

    if depth <= sum(DEPTHS):
        deep = shallow = dry_run(depth)
    else:
        deep, shallow = dry_run(DEPTHS[1]), dry_run(DEPTHS[0])

    def at_depth(low: float, high: float) -> int:
        return round(high + (high - low) * (depth - DEPTHS[1]) / (DEPTHS[1] - DEPTHS[0]))

    return MemoryEstimate(
        peak=max(at_depth(shallow.peaks[kind], deep.peaks[kind]) for kind in shallow.peaks.keys() & deep.peaks.keys()),
        resident=at_depth(shallow.resident, deep.resident),
        host=at_depth(shallow.host, deep.host),
        checkpoint=at_depth(shallow.checkpoint, deep.checkpoint),
        gradients=at_depth(shallow.gradients, deep.gradients),
    )


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"


def describe(config: Config, stage: str, footprint: MemoryEstimate) -> str:
    ranks, unit = config.distributed.nproc, "CPU rank" if config.device == "cpu" else "GPU"
    where = f"on each of {ranks} {unit}s" if ranks > 1 else f"on one {unit}"
    host = f", and {size(footprint.host)} of host memory" if footprint.host else ""
    return (
        f"Estimated memory for {stage}: {size(footprint.peak)} {where} "
        f"({size(footprint.resident)} of it weights and optimiser state){host}."
    )


def advice(config: Config) -> str:
    """The settings that would take less memory, from those that leave the result as it is to those that change it."""
    model, unsharded = config.model, config.device != "cpu" and not config.model.lora_rank
    options = {
        "stage1.micro_batch=1 stage2.micro_batch=1": max(config.stage1.micro_batch, config.stage2.micro_batch) > 1,
        "model.activation_checkpointing=true": not model.activation_checkpointing,
        "offload.components=[all]": unsharded and not offloading.offloads_teacher(config),
        "more GPUs, with distributed.nproc": unsharded,
        "a sample split over several, with distributed.sequence_parallel": config.distributed.replicas > 1,
        "model.dtype=bfloat16": model.dtype == "float32",
        "model.lora_rank=64": not model.lora_rank,
        "method.gan_weight=0": config.method.gan_weight > 0,
        "fewer frames or pixels, with video.num_frames, video.height and video.width": True,
    }
    useful = (option for option, helps in options.items() if helps)
    return "Try these, in order:" + "".join(f"\n  {number}. {option}" for number, option in enumerate(useful, 1))
