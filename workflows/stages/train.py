"""The two training stages: `base/` to `stage1/` and `teacher/`, and `teacher/` to `stage2/`."""

import logging
from functools import partial
from typing import Any

from torch import nn

from workflows.core import records
from workflows.debug import precision
from workflows.models.loading import release_memory
from workflows.runtime import sharding
from workflows.stages import resume
from workflows.stages.job import Job
from workflows.stages.pipelines import trained_transformer, write_pipeline
from workflows.stages.validation import Validation
from workflows.training import checkpoints
from workflows.training.batches import Batches, on_device
from workflows.training.loop import Loop
from workflows.training.roles import Cast

log = logging.getLogger(__name__)


def pretrain(job: Job) -> dict[str, Any]:
    base, steps = job.run / "base", job.config.stage1.steps
    updates = Training(job, "stage1", "base").run(negative="")
    release_memory()

    def export() -> None:
        checkpoint = checkpoints.Checkpoint(job.run / "stage1" / f"checkpoint-{steps}", steps, updates)
        with records.atomic_folder(job.run / "teacher") as folder:
            write_pipeline(job, base, folder, trained_transformer(job, base, checkpoint, "teacher.model"))

    job.world.on_main(export)
    return {"updates": updates["teacher"]}


def distill(job: Job) -> dict[str, Any]:
    updates = Training(job, "stage2", "teacher").run(job.config.generation.negative_prompt)
    log.info("The student was updated %d times and the critic %d times.", updates["student"], updates["critic"])
    return {"counts": {f"{phase}_updates": updates.get(phase, 0) for phase in ("student", "critic", "regression")}}


class Training:
    def __init__(self, job: Job, name: str, start: str) -> None:
        """`name` is the stage's folder, and `start` the pipeline that its roles start from."""
        self.job, self.stage, self.folder, self.start = job, getattr(job.config, name), job.run / name, job.run / start
        self.probe: precision.Probe | None = None
        config, family, world = job.config, job.family, job.world
        world.on_main(
            lambda: resume.begin(config, self.folder, job.plan.dataset, records.digest(self.start / "transformer"))
        )
        texts = world.on_main(lambda: job.texts(["", config.generation.negative_prompt, job.plan.prompt]))
        self.texts = {text: on_device(condition, world.device) for text, condition in texts.items()}
        shapes = [family.shapes(job.plan.architecture, bucket.geometry) for bucket in job.store.buckets.values()]
        load, mesh = (
            partial(family.load_transformer, self.start),
            sharding.mesh_of(world, config.distributed.shard_size),
        )
        self.cast = Cast(config, family, shapes, load, job.attend, job.loading, mesh, self._attach_probe)

    def run(self, negative: str) -> dict[str, int]:
        job, config, stage, name = self.job, self.job.config, self.stage, self.folder.name
        if len(job.store) < stage.global_batch and job.world.is_main:
            log.warning("%d clip(s) for a batch of %d: clips repeat within it.", len(job.store), stage.global_batch)
        normalise, count = job.family.normaliser(self.start), config.stage1.rival_clips
        batches = Batches(job.store, normalise, self.texts[negative], stage, config.seed, name, job.world)
        method, trainees = self.cast.build(name, partial(batches.rivals, count) if count else None)
        validate = Validation(job, self.folder, self.cast.roles, trainees.get("student"), self.texts)
        watching = job.tracker, job.world, validate, self.probe
        return Loop(self.folder, stage.steps, method, trainees, batches, config.checkpoint, *watching).run()

    def _attach_probe(self, transformer: nn.Module) -> None:
        if plan := precision.load(self.job.config.debug.config, self.job.config.debug.recipe):
            self.probe = plan.attach(transformer, self.job.run / "debug" / f"{self.folder.name}.jsonl", self.job.world)
