"""Whether a job fits the named GPUs, what it takes, and the mildest change that makes it fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from oracle.judge.result import align
from workflows import models
from workflows.core import gpus, logs
from workflows.core.chain import STAGES, trained_by
from workflows.core.config import printing
from workflows.core.config.compose import settings_of, with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.driver.preflight import disk, machine
from workflows.driver.resolve import ResolvedConfig, resolve
from workflows.driver.results import Planned
from workflows.evaluation import workload
from workflows.methods import expert_rules
from workflows.models import hub, source
from workflows.models.overlay import Overlay
from workflows.models.protocol import Architecture, denoising_components
from workflows.runtime.offloading import offloads_teacher
from workflows.stages import prompts
from workflows.stages.plan import Plan
from workflows.training import cost, night
from workflows.training.memory.estimate import MemoryEstimate, estimate, size

USUAL_GPU = "H100"
LORA_RANK = 64
# More GPUs than one machine has are not proposed.
MOST_GPUS = 8
# The rough count takes this share of the activations, so that it errs on the side of tracing.
CAUTION = 0.95
GATHERED_SHARE = 0.1
Keys = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """The user's, or that with some keys changed."""

    resolved: ResolvedConfig
    architecture: Architecture
    room: float
    changes: Keys

    def changed(self, keys: Keys) -> "Job":
        """Refuses keys that the run would refuse."""
        command = self.resolved.command
        with logs.silenced():
            resolved = resolve(replace(command, values={**command.values, **keys}))
        models.check_split(resolved.config, self.architecture, [resolved.config.video, *resolved.config.buckets])
        return Job(resolved, self.architecture, self.room, self.changes | keys)

    @property
    def trained(self) -> list[str]:
        return trained_by(list(STAGES), self.resolved.config)

    def memory(self, stage: str) -> MemoryEstimate:
        return estimate(self.resolved.config, self.architecture, stage)

    @cached_property
    def savings(self) -> Keys:
        """What the run would tile or offload by itself."""
        fixed = self.resolved.composed.chosen | ({"model.vae_tiling"} if self.resolved.saved else set())
        return night.savings(self.resolved.config, self.architecture, self.room, self.memory("stage2").resident, fixed)

    @property
    def config(self) -> Config:
        return with_settings(self.resolved.config, self.savings)

    def peaks(self, stages: list[str]) -> dict[str, int]:
        found = {stage: self.memory(stage).peak for stage in stages}
        return found | night.Night(self.config, self.architecture).peaks(self.memory("stage2").resident)

    def rough_weights(self) -> float:
        """The bytes of stage 2's weights, gradients and optimisers on one GPU, and of the blocks that it gathers."""
        config, model = self.resolved.config, self.resolved.config.model
        count = night.Night(config, self.architecture).transformer_weights
        experts = len(denoising_components(models.outline(model.family)))
        shards = config.distributed.shard_size or config.distributed.nproc
        frozen = count * (1 if model.base_dtype else getattr(torch, model.dtype).itemsize)
        if model.lora_rank:
            return experts * frozen / shards
        # Two roles train, each with a moment, and one at a time has gradients.
        trained = count * torch.float32.itemsize * (4 * experts + 1)
        gathered = GATHERED_SHARE * count * torch.float32.itemsize if config.distributed.nproc > 1 else 0
        return (trained + (0 if offloads_teacher(config) else experts * frozen)) / shards + gathered

    @property
    def share_of_a_batch(self) -> float:
        """What the activations on one GPU grow with."""
        config = self.resolved.config
        width = getattr(torch, config.model.dtype).itemsize
        return float(config.stage2.micro_batch * width / config.distributed.sequence_parallel)

    def fits(self) -> bool:
        """Stage 2 holds all that stage 1 does, and more, unless its batches are smaller."""
        config = self.resolved.config
        stages = self.trained if config.stage1.micro_batch > config.stage2.micro_batch else ["stage2"]
        return max(self.peaks(stages).values()) <= self.room


def plan(resolved: ResolvedConfig) -> Planned:
    config = resolved.config
    if config.device == "cpu":
        raise Refusal("plan is for GPUs. For a CPU, see `python -m workflows.memory`.")
    gpu = config.cost.gpu or USUAL_GPU
    speed, total = gpus.named(gpu), gpus.memory_of(gpu)
    job = Job(resolved, source.architecture(config), machine.room_in(total), {})
    outline = models.outline(config.model.family)
    expert_rules.check_keys(config, outline)
    expert_rules.check_training(config, outline.boundary(job.architecture))

    peaks = job.peaks(job.trained)
    fits = max(peaks.values()) <= job.room
    fitting = job if fits else _mildest_that_fits(job)
    work = _evaluation(config)
    hours = _hours(job, speed, work)
    stages = [name for name in STAGES if name != "evaluate" or work]
    written = disk.written(
        Plan(config, stages, True, architecture=job.architecture, evaluation=work),
        {stage: job.memory(stage) for stage in job.trained},
    )
    planned = Planned(
        fits=fits,
        gpu=speed.name,
        gpu_memory=total,
        peaks=peaks,
        hours=hours,
        download=_download(job),
        disk=sum(written.values()),
        changes=fitting.changes if fitting else None,
        command=_command(resolved, fitting.changes) if fitting else None,
        text="",
    )
    return replace(planned, text="\n".join(_lines(planned, job, fitting)))


def _mildest_that_fits(job: Job) -> Job | None:
    """Tracing a job takes seconds, so those that are too large by a rough count are passed over."""
    rungs, traced = list(_ladder(job)), job
    for rung in rungs:
        if rung is not rungs[-1] and _rough_peak(rung, traced) > job.room:
            continue
        if rung.fits():
            return _without_float8_if_it_can(job, rung)
        traced = rung
    return None


def _rough_peak(job: Job, traced: Job) -> float:
    """It errs low."""
    now, before = job.resolved.config, traced.resolved.config
    if (now.model.activation_checkpointing, now.method.gan_weight) != (
        before.model.activation_checkpointing,
        before.method.gan_weight,
    ):
        return job.rough_weights()
    activations = (traced.memory("stage2").peak - traced.rough_weights()) / traced.share_of_a_batch
    return job.rough_weights() + CAUTION * activations * job.share_of_a_batch


def _without_float8_if_it_can(job: Job, found: Job) -> Job:
    """More GPUs may have the room. Without it, only the weights grow, so that needs no trace."""
    if not {"distributed.nproc", "model.base_dtype"} <= found.changes.keys():
        return found
    wider = job.changed({key: value for key, value in found.changes.items() if key != "model.base_dtype"})
    peaks = found.peaks(["stage2"])
    training = max(peaks["stage2"], peaks.get("validation", 0)) + wider.rough_weights() - found.rough_weights()
    return wider if training <= job.room else found


def _ladder(job: Job) -> Iterator[Job]:
    """First what leaves the student as it is, then what changes it, and last more GPUs."""
    config = job.resolved.config
    keys: Keys = {}
    ranks = config.distributed.nproc
    for step in _steps(config):
        now = settings_of(config) | keys
        step = {key: value for key, value in step.items() if now[key] != value}
        tried = keys | step
        if tried.get("model.lora_rank") and ranks == 1:  # The teacher is then the shared base, and cannot leave.
            tried.pop("offload.components", None)
        with suppress(Refusal):
            if step:
                yield job.changed(tried)
                keys = tried


def _steps(config: Config) -> Iterator[Keys]:
    ranks, split = config.distributed.nproc, "distributed.sequence_parallel"
    yield {"stage1.micro_batch": 1, "stage2.micro_batch": 1}
    yield {"model.activation_checkpointing": True}
    if config.distributed.shard_size:
        yield {"distributed.shard_size": None}
    if ranks == 1 and not config.model.lora_rank:
        yield {"offload.components": ["all"]}
    yield from ({split: degree} for degree in range(config.distributed.sequence_parallel + 1, ranks + 1))
    yield {"model.dtype": "bfloat16"}
    yield {"method.gan_weight": 0.0}
    yield {"model.lora_rank": config.model.lora_rank or LORA_RANK}
    yield {"model.base_dtype": "float8"}
    for count in (2, 4, MOST_GPUS):
        if count > ranks:
            yield {"distributed.nproc": count}
            yield {split: count}


def _evaluation(config: Config) -> workload.Workload | None:
    if not config.evaluation.enabled:
        return None
    listed = prompts.read(config, "evaluation.prompt_file")
    count = min(len(listed), config.evaluation.max_prompts) if listed else config.evaluation.max_prompts
    return workload.estimate(config, [0] * count, students=2 if config.has_adapter else 1)


def _hours(job: Job, speed: gpus.Speed, work: workload.Workload | None) -> dict[str, float]:
    config = job.config
    to_encode = len(prompts.for_training(config)) + (work.prompts if work else 0)
    return night.Night(config, job.architecture).hours(speed, job.trained, work, to_encode)


def _download(job: Job) -> int:
    """As if every weight were published in float32, and none were in the cache."""
    model = job.config.model
    if model.init_from is None or hub.is_folder(model.init_from):
        return 0
    rest = night.Night(job.config, job.architecture)
    transformers = set(denoising_components(models.outline(model.family))) - Overlay.of(model).transformers.keys()
    weights = len(transformers) * rest.transformer_weights + rest.frozen.encoder_weights + rest.frozen.vae_weights
    return weights * torch.float32.itemsize


def _command(resolved: ResolvedConfig, changes: Keys) -> str:
    command = resolved.command
    keys = {**command.values, **changes}
    typed = [each for each in command.overrides if each.lstrip("+").partition("=")[0] not in keys]
    if "scale" not in resolved.composed.given:
        typed.append(f"scale={resolved.config.scale}")
    if command.config_dir:
        typed += ["--config-dir", str(command.config_dir)]
    return printing.command("e2e", keys, *typed)


def _lines(planned: Planned, job: Job, fitting: Job | None) -> Iterator[str]:
    config = job.config
    cards = f"{config.distributed.nproc} x {planned.gpu} ({size(planned.gpu_memory)} each)"
    yield f"{logs.plain(config.model.init_from or 'The small model')}, scale={config.scale}, {config.video}, on {cards}"
    yield ""
    rows = [["", "on each GPU", "time"]]
    for part in dict.fromkeys(["encoding", *job.trained, "validation", "sampling", "decoding", "evaluation"]):
        peak, hours = planned.peaks.get(part), planned.hours.get(part)
        if peak or hours:
            rows.append([part, size(peak) if peak else "", cost.hours_in_words(hours) if hours else ""])
    yield from align(rows)
    yield ""
    yield (
        f"Time: {cost.hours_in_words(sum(planned.hours.values()))}, at an assumed {cost.ASSUMED_UTILISATION:.0%} of "
        "the GPUs' peak, without preprocessing clips."
    )
    yield f"Download: at most {size(planned.download)}." if planned.download else "Download: none."
    yield f"Disk: {size(planned.disk)} in the root, besides the download and the preprocessed data."
    if job.savings and planned.fits:
        yield f"To fit, the run sets {' '.join(printing.overrides(job.savings))} by itself."
    largest = max(planned.peaks, key=planned.peaks.__getitem__)
    needs = f"{largest} takes {size(planned.peaks[largest])}, and with its headroom the GPU has {size(job.room)}"
    yield f"It fits: {needs}." if planned.fits else f"It does not fit: {needs}."
    if not fitting:
        yield (
            f"Nothing fits: not LoRA, float8 or {max(MOST_GPUS, config.distributed.nproc)} such GPUs. "
            "Take a larger GPU, or fewer frames or pixels."
        )
    elif not planned.fits:
        yield f"It fits with {' '.join(printing.overrides(fitting.changes))}:"
        yield str(planned.command)
