"""The memory estimate: dry runs of a shallow model, extrapolated to the depth of the whole one."""

import json
from dataclasses import dataclass, replace

import torch

from workflows import models
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.models.protocol import Architecture
from workflows.runtime import offloading
from workflows.training.memory.dry_run import DryRun, TracedBytes, longest_block_list

DEPTHS = (2, 3)
# Both even, because the GAN term reads the critic half-way.
DEPTHS_WITH_GAN = (2, 4)
# Wan's 5B has a timestep for each token when it is given a frame, and its memory is linear only from the third block.
DEPTHS_WITH_GIVEN_FRAMES = (3, 4)
# The settings that a stage's estimate depends on, which are the key of its cache.
_SHARED = ("video", "model", "distributed", "attention")
_KEYS = {"stage1": (*_SHARED, "stage1"), "stage2": (*_SHARED, "stage2", "method", "offload")}
_NO_EFFECT = (".steps", ".lr", ".init_from", ".transformer", ".transformer_2", ".loras", ".fps")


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


_cache: dict[str, MemoryEstimate] = {}


def estimate(config: Config, architecture: Architecture, stage: str) -> MemoryEstimate:
    """`stage` is stage1 or stage2. It is for the largest bucket and condition, and a GPU unless the device is cpu."""
    models.check_split(config, architecture, (config.video, *config.buckets))
    config = replace(config, video=models.largest(config, architecture))
    chosen = {key: value for key, value in settings_of(config, *_KEYS[stage]).items() if not key.endswith(_NO_EFFECT)}
    key = json.dumps([chosen, config.device == "cpu", architecture], sort_keys=True)
    if key not in _cache:
        _cache[key] = _trace(config, architecture, stage)
    return _cache[key]


def _trace(config: Config, architecture: Architecture, stage: str) -> MemoryEstimate:
    family = models.family(config.model.family)
    with torch.device("meta"):
        skeleton = family.new_transformer(architecture)
    blocks = longest_block_list(skeleton)
    depth = len(blocks)
    shapes = family.shapes(architecture, config.video)
    few, more = DEPTHS_WITH_GIVEN_FRAMES if shapes.given_frames else DEPTHS
    if config.method.gan_weight:
        few, more = DEPTHS_WITH_GAN

    def dry_run(kept: int) -> TracedBytes:
        del blocks[kept:]
        return DryRun(config, stage, skeleton, shapes).run()

    if depth <= few + more:
        deep = shallow = dry_run(depth)
    else:
        deep = dry_run(more)  # First, as each run cuts blocks off the skeleton.
        shallow = dry_run(few)

    def at_depth(low: float, high: float) -> int:
        return round(high + (high - low) * (depth - more) / (more - few))

    return MemoryEstimate(
        peak=max(at_depth(shallow.peaks[kind], deep.peaks[kind]) for kind in shallow.peaks.keys() & deep.peaks.keys()),
        resident=at_depth(shallow.resident, deep.resident),
        host=at_depth(shallow.host, deep.host),
        checkpoint=at_depth(shallow.checkpoint, deep.checkpoint),
        gradients=at_depth(shallow.gradients, deep.gradients),
    )


def size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    return f"{count / 2**20:,.0f} MiB"


def describe(config: Config, stage: str, memory: MemoryEstimate) -> str:
    ranks = config.distributed.nproc
    unit = "CPU rank" if config.device == "cpu" else "GPU"
    where = f"on each of {ranks} {unit}s" if ranks > 1 else f"on one {unit}"
    host = f", and {size(memory.host)} of host memory" if memory.host else ""
    return (
        f"Estimated memory for {stage}: {size(memory.peak)} {where} "
        f"({size(memory.resident)} of it weights and optimiser state){host}."
    )


def advice(config: Config) -> str:
    """The settings that would take less memory, from those that leave the result as it is to those that change it."""
    model = config.model
    trains_every_weight_on_gpu = config.device != "cpu" and not model.lora_rank
    options = []
    if config.stage1.micro_batch > 1 or config.stage2.micro_batch > 1:
        options.append("stage1.micro_batch=1 stage2.micro_batch=1")
    if not model.activation_checkpointing:
        options.append("model.activation_checkpointing=true")
    if trains_every_weight_on_gpu and not offloading.offloads_teacher(config):
        options.append("offload.components=[all]")
    if config.device != "cpu":
        options.append("more GPUs, with distributed.nproc")
    if config.distributed.replicas > 1:
        options.append("a sample split over several, with distributed.sequence_parallel")
    if model.dtype == "float32":
        options.append("model.dtype=bfloat16")
    if not model.lora_rank:
        options.append("model.lora_rank=64")
    elif not model.base_dtype:
        options.append("model.base_dtype=float8")
    if config.method.gan_weight > 0:
        options.append("method.gan_weight=0")
    options.append("fewer frames or pixels, with video.num_frames, video.height and video.width")
    return "Try these, in order:" + "".join(f"\n  {number}. {option}" for number, option in enumerate(options, 1))
