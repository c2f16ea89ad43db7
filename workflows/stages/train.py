"""The two training stages: `base/` to `stage1/` and `teacher/`, and `teacher/` to `stage2/`."""

import logging
from functools import partial
from typing import Any

from torch import nn

from workflows import models
from workflows.core import records
from workflows.core.logs import counted
from workflows.debug import precision
from workflows.models import experts, source
from workflows.models.adapters import Lora
from workflows.models.loading import release_memory
from workflows.runtime import sharding
from workflows.runtime.sequence import Split
from workflows.sampling import checkpoint_weights
from workflows.stages import going_back, prompt_rows, resume
from workflows.stages.job import Job
from workflows.stages.pipelines import copy_components, write_pipeline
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
        log.info("stage1.steps is 0, so the teacher is the base as it is.")
        job.world.on_main(lambda: _take_as_it_is(job))
        return {"updates": 0}
    updates = Training(job, "stage1", "base").run(negative="")
    release_memory()

    def export() -> None:
        checkpoint = checkpoints.Checkpoint(job.run / "stage1" / f"checkpoint-{steps}", steps, updates)
        with records.atomic_folder(job.run / "teacher") as folder:
            teacher = checkpoint_weights.of_each(
                job.family, base, checkpoint, "teacher.model", Lora.of(job.config.model)
            )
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
        self.job = job
        self.stage = getattr(job.config, name)
        self.folder = job.run / name
        self.start = job.run / start
        self.probe: precision.Probe | None = None
        config, family, world = job.config, job.family, job.world
        self.rows = prompt_rows.encode(job) if name == "stage2" and config.data.prompts else job.store
        geometries = [bucket.geometry for bucket in self.rows.buckets.values()]
        models.check_split(config, job.plan.architecture, [config.video, *geometries])
        world.on_main(self._begin)
        needed = ["", config.generation.negative_prompt, job.plan.request.prompt]
        texts = world.on_main(lambda: dict(job.loader.texts(needed, job.plan.pipeline)))
        self.texts = {text: on_device(condition, world.device) for text, condition in texts.items()}
        shapes = [family.shapes(job.plan.architecture, geometry) for geometry in geometries]
        self.roles = Roles(
            config,
            family,
            shapes,
            empty=partial(experts.empty, family, self.start),
            fill=experts.PipelineWeights(family, self.start).fill,
            attend=job.attend,
            loading=job.loading,
            mesh=sharding.mesh_of(world, config.distributed.shard_size),
            split=Split.of(world, config.distributed.sequence_parallel),
            flop_counter=FlopCounter(config, job.plan.architecture, world),
            watch=self._attach_probe,
            boundary=job.plan.boundary,
        )

    def _begin(self) -> None:
        plan, start = self.job.plan, source.digest_of_transformers(self.start)
        if self.folder.name == "stage2" and going_back.is_due(plan):
            going_back.begin(plan, start)
        else:
            resume.begin(plan.config, self.folder, plan.trained_on(self.folder.name), start)

    def run(self, negative: str) -> dict[str, int]:
        """Returns how often each role was updated."""
        job, config, stage = self.job, self.job.config, self.stage
        name = self.folder.name
        if len(self.rows) < stage.global_batch and job.world.is_main:
            rows = counted(len(self.rows), "sample")
            log.warning("The data has %s for a batch of %d, so they repeat within it.", rows, stage.global_batch)
        batches = Batches(
            self.rows,
            job.family.normaliser(self.start),
            self.texts[negative],
            stage,
            config.seed,
            name,
            job.world,
            self.roles.split.degree,
            job.plan.shapes.given_frames,
            job.plan.boundary,
        )
        rivals = partial(batches.rivals, config.stage1.rival_clips) if config.stage1.rival_clips else None
        method, train_states = self.roles.build(name, rivals)
        validation = Validation(job, self.folder, self.roles.roles, train_states, self.texts, self.rows)
        loop = Loop(
            self.folder,
            stage.steps,
            method,
            train_states,
            batches,
            config.checkpoint,
            job.tracker,
            job.world,
            validation,
            self.probe,
            self.roles.flop_counter,
            name in job.plan.reduce_once,
            partial(going_back.origin_in, self.folder),
        )
        return loop.run()

    def _attach_probe(self, transformer: nn.Module) -> None:
        if plan := precision.load(self.job.config.debug.config, self.job.config.debug.recipe):
            self.probe = plan.attach(transformer, self.job.run / "debug" / f"{self.folder.name}.jsonl", self.job.world)
