"""The stages in order, what each depends on, and running one with its manifest."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from workflows import records
from workflows.models.loading import release_memory
from workflows.stages import base, distill, evaluate, export, generate, preprocess, pretrain, settings
from workflows.stages.job import Job
from workflows.stages.training import check_data

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    run: Callable[[Job], dict[str, Any]]
    output: str | None
    """What it leaves in the root. None: it keeps a cache of its own, and is never skipped."""
    keys: tuple[str, ...] = ()
    after: str | None = None
    on_all_ranks: bool = False
    is_intact: Callable[[Job], bool] = lambda _: True
    check: Callable[[Job], None] = lambda _: None
    """Refuses what only the stages before it can show, while its own earlier result still stands."""


_SAMPLING = ("video", "generation", "attention", "model.dtype", "model.vae_dtype", "model.vae_tiling")
STAGES = {
    "base": Stage(base.run, "base", settings.MODEL),
    "preprocess": Stage(preprocess.run, None, on_all_ranks=True),
    "pretrain": Stage(pretrain.run, "teacher", settings.KEYS["stage1"], on_all_ranks=True, check=check_data),
    "distill": Stage(distill.run, "stage2", settings.KEYS["stage2"], "pretrain", True, distill.is_intact, check_data),
    "export": Stage(export.run, "student", ("export", *_SAMPLING), "distill"),
    "generate": Stage(generate.run, "generated/video.mp4", _SAMPLING, "export"),
    "evaluate": Stage(evaluate.run, "evaluation", ("evaluation", *_SAMPLING), "export"),
}


def run_stage(job: Job, name: str) -> None:
    stage, world = STAGES[name], job.world
    if stage.on_all_ranks:
        skipped = world.on_main(lambda: _skip_or_reset(job, name))
    else:
        skipped = not world.is_main or _skip_or_reset(job, name)
    if skipped:
        return
    started = _now(job)
    result = stage.run(job)
    release_memory()
    seconds = _now(job) - started
    if world.is_main:
        manifest = {"inputs": _inputs(job, name), "seconds": round(seconds, 3), "result": result}
        records.write_record(job.run.manifest_path(name), manifest)
        if _timing_stages():
            log.info("[%s] execution time: %.3f ms", name, seconds * 1000)


def _inputs(job: Job, name: str) -> dict[str, Any]:
    stage = STAGES[name]
    inputs = settings.chosen(job.config, stage.keys)
    if name != "base":
        inputs["dataset"] = job.plan.dataset
    if name == "evaluate":
        inputs["prompts"] = job.plan.evaluation_prompts
    return inputs | {"after": job.run.result(stage.after) if stage.after else None}


def _skip_or_reset(job: Job, name: str) -> bool:
    """A stage that was asked for by name always runs; training then resumes from its checkpoints if told to."""
    output, manifest = STAGES[name].output, job.run.manifest(name)
    may_skip = name == "base" or (job.config.resume and job.plan.judged)
    unchanged = may_skip and manifest and not settings.changes(manifest["inputs"], _inputs(job, name))
    if unchanged and output and (job.run / output).exists() and STAGES[name].is_intact(job):
        if name != "base":
            log.info("== %s: already finished", name)
        return True
    log.info("== %s", name)
    STAGES[name].check(job)
    job.run.manifest_path(name).unlink(missing_ok=True)
    return False


def _timing_stages() -> bool:
    return os.environ.get("DISTILLGATE_STAGE_LOGGING", "0").lower() not in ("", "0", "false")


def _now(job: Job) -> float:
    if job.world.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
