"""The two training stages: `base/` to `stage1/` and `teacher/`, and `teacher/` to `stage2/`."""

import logging
from functools import partial
from typing import Any

from torch import nn

from workflows import models
from workflows.core import records
from workflows.debug import precision
from workflows.models import weights
from workflows.models.adapters import Lora
from workflows.models.loading import release_memory
from workflows.runtime import sharding
from workflows.runtime.sequence import Split
from workflows.stages import prompt_rows, resume
from workflows.stages.job import Job
from workflows.stages.pipelines import CheckpointWeights, copy_components, write_pipeline
from workflows.stages.validation import Validation
from workflows.training import checkpoints
from workflows.training.batches import Batches, on_device
from workflows.training.cost import FlopCounter
from workflows.training.loop import Loop
from workflows.training.roles import Roles

log = logging.getLogger(__name__)


def pretrain(job: Job) -> dict[str, Any]:
    base, steps = job.run / "base", job.config.stage1.steps
    if not steps:
        job.world.on_main(lambda: _take_as_it_is(job))
        return {"updates": 0}
    updates = Training(job, "stage1", "base").run(negative="")
    release_memory()

    def export() -> None:
        checkpoint = checkpoints.Checkpoint(job.run / "stage1" / f"checkpoint-{steps}", steps, updates)
        with records.atomic_folder(job.run / "teacher") as folder:
            teacher = CheckpointWeights(job, base, checkpoint, "teacher.model", Lora.of(job.config.model))
            write_pipeline(job, base, folder, teacher)

    job.world.on_main(export)
    return {"updates": updates["teacher"]}


def _take_as_it_is(job: Job) -> None:
    with records.atomic_folder(job.run / "teacher") as folder:
        copy_components(job.run / "base", folder, job.family.components)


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
        self.rows = prompt_rows.encode(job) if name == "stage2" and config.data.prompts else job.store
        geometries = [bucket.geometry for bucket in self.rows.buckets.values()]
        models.check_split(config, job.plan.architecture, [config.video, *geometries])
        dataset = job.plan.trained_on(name)
        world.on_main(lambda: resume.begin(config, self.folder, dataset, records.digest(self.start / "transformer")))
        texts = world.on_main(lambda: dict(job.texts(["", config.generation.negative_prompt, job.plan.prompt])))
        self.texts = {text: on_device(condition, world.device) for text, condition in texts.items()}
        shapes = [family.shapes(job.plan.architecture, geometry) for geometry in geometries]
        self.cast = Roles(
            config,
            family,
            shapes,
            empty=partial(weights.empty, family, self.start),
            fill=weights.SafetensorsWeights(self.start).fill,
            attend=job.attend,
            loading=job.loading,
            mesh=sharding.mesh_of(world, config.distributed.shard_size),
            split=Split.of(world, config.distributed.sequence_parallel),
            flop_counter=FlopCounter(config, job.plan.architecture, world),
            watch=self._attach_probe,
        )

    def run(self, negative: str) -> dict[str, int]:
        job, config, stage, name = self.job, self.job.config, self.stage, self.folder.name
        if len(self.rows) < stage.global_batch and job.world.is_main:
            log.warning("%d row(s) for a batch of %d: they repeat within it.", len(self.rows), stage.global_batch)
        normalise, count = job.family.normaliser(self.start), config.stage1.rival_clips
        layout = job.world, self.cast.split.degree, job.plan.shapes.given_frames
        batches = Batches(self.rows, normalise, self.texts[negative], stage, config.seed, name, *layout)
        method, train_states = self.cast.build(name, partial(batches.rivals, count) if count else None)
        validate = Validation(job, self.folder, self.cast.roles, train_states.get("student"), self.texts, self.rows)
        watching = job.tracker, job.world, validate, self.probe, self.cast.flop_counter, name in job.plan.reduce_once
        return Loop(self.folder, stage.steps, method, train_states, batches, config.checkpoint, *watching).run()

    def _attach_probe(self, transformer: nn.Module) -> None:
        if plan := precision.load(self.job.config.debug.config, self.job.config.debug.recipe):
            self.probe = plan.attach(transformer, self.job.run / "debug" / f"{self.folder.name}.jsonl", self.job.world)
